//! Connections are reused, bounded and encrypted.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use keylane_core::limits::WEBHOOK_IDLE_CONNECTIONS;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{
    BY_HEADER, Fixture, event, event_for,
    receiver::{Receiver, Reply},
};
use crate::{cli::assert_contains, encryption::Authority, support::eventually};

#[tokio::test]
async fn one_connection_carries_many_requests() {
    let fixture = Fixture::start().await;
    let receiver = Receiver::start(|_| Reply::with(200, "", "thanks")).await;
    fixture.send("q", (0..100).map(|_| event("a", "1"))).await;
    fixture.deliver(&format!("--url {}", receiver.url)).await;
    assert_eq!((receiver.requests().len(), receiver.connections()), (100, 1));
}

#[tokio::test]
async fn a_reused_connection_that_is_closed_costs_no_attempt() {
    let (fixture, seen) = (Fixture::without_retries().await, AtomicUsize::new(0));
    let receiver = Receiver::start(move |_| match seen.fetch_add(1, SeqCst) {
        1 => Reply::Close,
        _ => Reply::status(200),
    })
    .await;
    fixture.push("a:1 a:2").await;
    fixture.deliver(&format!("--url {}", receiver.url)).await;
    let requests = receiver.requests();
    let seen: Vec<_> =
        requests.iter().map(|it| (it.text(), it.header("keylane-attempt"))).collect();
    assert_eq!(seen, [("1", "1"), ("2", "1"), ("2", "1")]);
}

#[tokio::test]
async fn idle_connections_are_bounded_over_all_hosts() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum.or(Some(10_240)), maximum }).unwrap();
    let (fixture, mut receivers) = (Fixture::start().await, Vec::new());
    for _ in 0..WEBHOOK_IDLE_CONNECTIONS + 20 {
        receivers.push(Receiver::accepting().await);
    }
    fixture.send("q", receivers.iter().map(|it| event_for("a", &it.url))).await;
    let _sender = fixture.start_sender(BY_HEADER);
    fixture.until("queue show q", "/pending", 0).await;
    // The idle timeout would close them all, and not only the oldest.
    let is_open = |it: &Receiver| it.open_connections() > 0;
    let settled = || !receivers[..20].iter().any(is_open) && receivers[20..].iter().all(is_open);
    eventually("the oldest to be closed", async || settled().then_some(())).await;
}

#[tokio::test]
async fn https_needs_a_trusted_certificate_for_the_host() {
    let (fixture, authority) = (Fixture::without_retries().await, Authority::new("private"));
    let (trusted, stranger) =
        (Receiver::https(&authority).await, Receiver::https(&Authority::new("other")).await);
    fixture.write("ca.pem", authority.0.pem());
    let misnamed = format!("https://localhost:{}", trusted.port);
    let events = [("a", &trusted.url), ("a", &trusted.url), ("b", &stranger.url), ("c", &misnamed)];
    fixture.send("q", events.map(|(key, url)| event_for(key, url))).await;
    let _sender = fixture.start_sender(&format!("{BY_HEADER} --url-ca ca.pem"));

    assert_contains(&fixture.reason("b").await, &["TLS failed", "UnknownIssuer"]);
    assert_contains(&fixture.reason("c").await, &["TLS failed", "not valid for name"]);
    fixture.until("queue show q", "/pending", 2).await;
    assert_eq!((trusted.requests().len(), trusted.connections()), (2, 2));
    assert!(stranger.requests().is_empty());
}

#[tokio::test]
async fn https_trusts_the_systems_authorities_by_default() {
    let (fixture, authority) = (Fixture::start().await, Authority::new("private"));
    let receiver = Receiver::https(&authority).await;
    fixture.ok("queue create q --set max_attempts=1").await;
    fixture.push("a:1").await;
    fixture.deliver(&format!("--url {}", receiver.url)).await;
    assert_contains(&fixture.reason("a").await, &["UnknownIssuer"]);

    fixture.write("system.pem", authority.0.pem());
    fixture.push("b:1").await;
    let mut command = fixture.command(&format!("work q --url {}", receiver.url));
    let _sender = command.env("SSL_CERT_FILE", "system.pem").spawn().unwrap();
    assert_eq!(receiver.wait_for(1).await[0].header("keylane-key"), "b");
}
