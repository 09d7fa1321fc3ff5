//! What each kind of response does to its event, and that it delays no other key.

use std::time::SystemTime;

use rustix::process::Signal;

use super::{
    BY_HEADER, Fixture, event, event_for,
    receiver::{Receiver, Reply},
};
use crate::{
    cli::{assert_contains, finish, signal},
    support::eventually,
};

#[tokio::test]
async fn only_2xx_acks_and_key_show_has_the_status() {
    let (fixture, elsewhere) = (Fixture::without_retries().await, Receiver::accepting().await);
    let location = format!("location: {}\r\n", elsewhere.url);
    let receiver =
        Receiver::start(move |it| Reply::with(it.text().parse().unwrap(), &location, "")).await;
    let failing = ["101", "301", "302", "307", "308", "400", "404", "429", "500", "999"];
    let statuses = failing.iter().chain(&["200", "202", "204", "299"]);
    fixture.send("q", statuses.map(|&status| event(status, status))).await;
    let _sender = fixture.start_sender(&format!("--url {}", receiver.url));

    for status in failing {
        let reason = fixture.reason(status).await;
        assert!(reason.starts_with(&format!("POST to {}: status {status}", receiver.url)));
        assert_eq!(fixture.json(&format!("key show q {status}")).await["status"], "backoff");
    }
    fixture.until("queue show q", "/pending", failing.len()).await;
    assert_contains(&fixture.ok("key show q 307").await, &["redirects are not followed"]);
    assert_eq!(elsewhere.connections(), 0);
}

#[tokio::test]
async fn a_receiver_that_is_gone_is_not_tried_again() {
    let (fixture, receiver) =
        (Fixture::start().await, Receiver::start(|_| Reply::status(410)).await);
    fixture.push("a:1").await;
    fixture.push("a:2").await;
    fixture.deliver(&format!("--url {}", receiver.url)).await;
    let key = fixture.json("key show q a").await;
    assert_contains(key["explanation"].as_str().unwrap(), &["until an operator acts"]);
    assert_contains(&fixture.reason("a").await, &["410 Gone"]);
    assert_eq!(receiver.requests().len(), 1);
}

#[tokio::test]
async fn an_overload_holds_back_the_other_keys_of_its_url_or_tenant_without_using_attempts() {
    for (status, by_header) in [(429, true), (429, false), (502, true), (504, false)] {
        let fixture = Fixture::without_retries().await;
        let receiver = Receiver::start(move |request| match request.header("keylane-key") {
            "other" => Reply::status(200),
            _ => Reply::with(status, "retry-after: 600\r\n", ""),
        })
        .await;
        let to = |key, customer| event_for(key, &format!("{}/?{customer}", receiver.url));
        let by_url = format!("--url {}", receiver.url);
        let _sender = fixture.start_sender(if by_header { BY_HEADER } else { &by_url });
        fixture.send("q", [to("{acme}1", "acme")]).await;
        fixture.reason("{acme}1").await;

        let second = if by_header { "second" } else { "{acme}2" };
        fixture.send("q", [to(second, "acme"), to("other", "other")]).await;
        fixture.until(&format!("key show q {second}"), "/status", "delayed").await;
        fixture.until("queue show q", "/pending", 2).await;
        assert_eq!(fixture.json(&format!("key show q {second}")).await["failures"], 0);
        assert_eq!(receiver.requests().len(), 2);
    }
}

#[tokio::test]
async fn retry_after_replaces_the_backoff_in_both_its_forms() {
    let fixture = Fixture::without_retries().await;
    let receiver = Receiver::start(|request| match request.header("keylane-attempt") {
        "1" => Reply::with(429, "retry-after: 1\r\n", ""),
        "2" => Reply::with(
            503,
            "date: Sun, 06 Nov 1994 12:00:00 GMT\r\nretry-after: Sun, 06 Nov 1994 12:00:01 GMT\r\n",
            "",
        ),
        _ => Reply::status(200),
    })
    .await;
    fixture.push("a:1").await;
    fixture.deliver(&format!("--url {}", receiver.url)).await;
    let requests = receiver.requests();
    let times: Vec<u64> =
        requests.iter().map(|it| it.header("webhook-timestamp").parse().unwrap()).collect();
    assert!(times.len() == 3 && times[0] < times[1] && times[1] < times[2], "{times:?}");
    assert!(times[2].abs_diff(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()) < 300);
}

#[tokio::test]
async fn an_endpoint_that_misbehaves_delays_only_its_own_keys() {
    let fixture = Fixture::without_retries().await;
    let receiver = Receiver::start(|request| match request.path() {
        "/slow" => Reply::Stall(""),
        "/busy" => Reply::with(429, "retry-after: 999999\r\n", ""),
        "/moved" => Reply::with(302, "location: /good\r\n", ""),
        "/endless" => Reply::Endless("HTTP/1.1 500 X\r\n\r\n", "more"),
        _ => Reply::status(200),
    })
    .await;
    let to =
        |path: &str, n: usize| event_for(format!("{path}{n}"), &format!("{}/{path}", receiver.url));
    let count = |path| receiver.requests().iter().filter(|it| it.path() == path).count();
    // More slow keys than handlers, and no timeout to free them.
    fixture.send("q", (0..100).map(|n| to("slow", n))).await;
    let _sender = fixture.start_sender(&format!("{BY_HEADER} --concurrency 16 --timeout 10m"));
    receiver.wait_for(2).await;
    fixture.send("q", ["busy", "busy", "moved", "endless"].map(|path| to(path, 0))).await;
    fixture.send("q", (0..50).map(|n| to("good", n % 10))).await;

    assert_contains(&fixture.reason("busy0").await, &["429 Too Many Requests, retry after 1h"]);
    assert_contains(&fixture.reason("moved0").await, &["status 302"]);
    assert_contains(&fixture.reason("endless0").await, &["status 500"]);
    fixture.until("queue show q", "/pending", 104).await;
    assert_eq!([count("/good"), count("/slow"), count("/busy")], [50, 2, 1]);
    assert_eq!(fixture.json("key show q slow99").await["failures"], 0);
}

#[tokio::test]
async fn a_host_that_hangs_on_every_path_delays_no_other() {
    let fixture = Fixture::start().await;
    let (slow, good) = (Receiver::start(|_| Reply::Stall("")).await, Receiver::accepting().await);
    let to_slow = |n| event_for(format!("slow{n}"), &format!("{}/{n}", slow.url));
    fixture.send("q", (0..100).map(to_slow)).await;
    let _sender = fixture.start_sender(&format!("{BY_HEADER} --concurrency 16 --timeout 10m"));
    slow.wait_for(8).await;
    fixture.send("q", (0..50).map(|n| event_for(format!("good{n}"), &good.url))).await;
    good.wait_for(50).await;
    assert_eq!(slow.requests().len(), 8);
}

#[tokio::test]
async fn a_response_that_never_comes_times_out_and_its_connection_is_closed() {
    let fixture = Fixture::without_retries().await;
    let receiver = Receiver::start(|request| match request.text() {
        "silent" => Reply::Stall(""),
        "partial" => Reply::Stall("HTTP/1.1 200 OK\r\n"),
        _ => Reply::Endless("", "HTTP/1.1 102 Processing\r\n\r\n"),
    })
    .await;
    let keys = ["silent", "partial", "interim"];
    fixture.send("q", keys.map(|key| event(key, key))).await;
    let _sender = fixture.start_sender(&format!("--url {} --timeout 1s", receiver.url));
    for key in keys {
        assert_contains(&fixture.reason(key).await, &["no response in 1s"]);
    }
    eventually("closing", async || (receiver.open_connections() == 0).then_some(())).await;
}

#[tokio::test]
async fn endless_headers_fail_and_an_endless_body_does_not_delay_an_ack() {
    let fixture = Fixture::without_retries().await;
    let receiver = Receiver::start(|request| match request.text() {
        "many" => Reply::Endless("HTTP/1.1 200 OK\r\n", "a: b\r\n"),
        "long" => Reply::Endless("HTTP/1.1 200 OK\r\na: ", "b"),
        "garbage" => Reply::Raw("\x1b[2J\r\n\r\n".into()),
        "closed" => Reply::Close,
        "huge" => Reply::Endless("HTTP/1.1 200 OK\r\ncontent-length: 999999999999\r\n\r\n", "b"),
        "stalled" => Reply::Stall("HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\n"),
        _ => Reply::Endless("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n", "1\r\nb\r\n"),
    })
    .await;
    let failing = ["many", "long", "garbage", "closed"];
    let keys = failing.iter().chain(&["huge", "stalled", "chunked"]);
    fixture.send("q", keys.map(|&key| event(key, key))).await;
    let _sender = fixture.start_sender(&format!("--url {} --timeout 10m", receiver.url));
    for key in failing {
        assert_contains(&fixture.reason(key).await, &["no valid response"]);
    }
    fixture.until("queue show q", "/pending", failing.len()).await;
    eventually("closing", async || (receiver.open_connections() == 0).then_some(())).await;
}

#[tokio::test]
async fn no_reason_or_log_has_the_credentials_of_a_url() {
    let fixture = Fixture::without_retries().await;
    let receiver = Receiver::start(|it| {
        let path = it.path();
        Reply::Raw(format!(
            "HTTP/1.1 301 {path}\r\nlocation: {path}\r\ncontent-length: {}\r\n\r\n{path}",
            path.len()
        ))
    })
    .await;
    let url = format!("http://s3cret:s3cret@127.0.0.1:{}/s3cret?s3cret", receiver.port);
    let bad = url.replace("http", "ftp");
    fixture.send("q", [event_for("a", &url), event_for("bad", &bad), event("none", "")]).await;
    let sender = fixture.start_sender(BY_HEADER);

    let origin = &receiver.url;
    assert_eq!(
        fixture.reason("a").await,
        format!("POST to {origin}: status 301 Moved Permanently, and redirects are not followed")
    );
    for (key, expected) in [("bad", "must start with http://"), ("none", "no header \"url\"")] {
        let reason = fixture.reason(key).await;
        assert!(reason.contains(expected) && !reason.contains("s3cret"), "{reason}");
        assert_eq!(fixture.json(&format!("key show q {key}")).await["status"], "held");
    }
    signal(&sender, Signal::TERM);
    let finished = finish(sender).await;
    assert!(
        finished.err.contains("status 301") && !finished.err.contains("s3cret"),
        "{finished:?}"
    );
    finished.ok();
}

#[tokio::test]
async fn a_body_is_in_the_reason_on_request_as_short_plain_text() {
    let fixture = Fixture::without_retries().await;
    let body = format!("no\x1b[2J\nsuch account{}", "x".repeat(10_000));
    let receiver = Receiver::start(move |_| Reply::with(404, "", &body)).await;
    fixture.push("a:1").await;
    let _sender = fixture.start_sender(&format!("--url {} --response-in-reason", receiver.url));
    let reason = fixture.reason("a").await;
    assert_contains(&reason, &[r"status 404 Not Found: no\u{1b}[2J\nsuch account"]);
    assert!(reason.len() < 300, "{reason}");
}
