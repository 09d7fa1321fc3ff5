//! `--url-header` reaches a receiver on loopback only when it is told to. The unit tests of the
//! classifier cover all other addresses.

use super::{BY_HEADER, Fixture, event_for, receiver::Receiver};
use crate::cli::assert_contains;

const HOSTS: [&str; 4] = ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "[::ffff:7f00:1]"];

#[tokio::test]
async fn loopback_is_refused_until_its_network_is_allowed() {
    let (fixture, receiver) = (Fixture::start().await, Receiver::accepting().await);
    fixture.ok("queue create q --set max_attempts=1").await;
    let url = |host| format!("http://{host}:{}", receiver.port);
    fixture.send("q", (0..HOSTS.len()).map(|n| event_for(n.to_string(), &url(HOSTS[n])))).await;

    for flags in ["--url-header url", "--url-header url --allow-network 127.0.0.2/31"] {
        fixture.deliver(flags).await;
        for n in 0..HOSTS.len() {
            let reason = fixture.reason(&n.to_string()).await;
            assert_contains(&reason, &["is not a public address", "--allow-network"]);
        }
        assert_eq!(receiver.connections(), 0);
        fixture.ok("key resume q --all").await;
    }
    fixture.deliver(BY_HEADER).await;
    assert_eq!(receiver.requests().len(), HOSTS.len());
}

#[tokio::test]
async fn proxies_in_the_environment_are_not_used() {
    let fixture = Fixture::start().await;
    let (receiver, proxy) = (Receiver::accepting().await, Receiver::accepting().await);
    fixture.send("q", [event_for("a", &receiver.url)]).await;
    let mut command = fixture.command(&format!("work q {BY_HEADER}"));
    for name in ["http_proxy", "HTTP_PROXY", "https_proxy", "all_proxy", "ALL_PROXY"] {
        command.env(name, &proxy.url);
    }
    let _sender = command.env_remove("no_proxy").env_remove("NO_PROXY").spawn().unwrap();
    receiver.wait_for(1).await;
    assert_eq!(proxy.connections(), 0);
}
