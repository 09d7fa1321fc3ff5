//! What a request holds, and in which order requests arrive.

use std::collections::HashSet;

use keylane::Event;

use super::{
    BY_HEADER, Fixture, event, event_for,
    receiver::{Receiver, Reply},
};

#[tokio::test]
async fn each_key_is_delivered_in_order_and_a_retry_keeps_its_id() {
    let fixture = Fixture::start().await;
    let receiver = Receiver::start(|request| {
        let fails = request.text() == "3" && request.header("keylane-attempt") == "1";
        Reply::status(if fails { 500 } else { 200 })
    })
    .await;
    fixture.send("q", (0..100).map(|n| event(format!("k{}", n % 20), &(n / 20).to_string()))).await;
    fixture.deliver(&format!("--url {}", receiver.url)).await;

    let requests = receiver.requests();
    for key in (0..20).map(|n| format!("k{n}")) {
        let of_key: Vec<_> = requests.iter().filter(|it| it.header("keylane-key") == key).collect();
        assert_eq!(of_key.iter().map(|it| it.text()).collect::<String>(), "012334");
        assert_eq!(of_key[3].header("webhook-id"), of_key[4].header("webhook-id"));
        assert_eq!(of_key[4].header("keylane-attempt"), "2");
    }
    let ids: HashSet<_> = requests.iter().map(|it| it.header("webhook-id")).collect();
    assert_eq!(ids.len(), 100);
    assert!(ids.iter().all(|id| id.starts_with("msg_") && !id.contains('.')));
    assert_eq!(fixture.json("queue show q").await["pending"], 0);
}

#[tokio::test]
async fn an_id_outlasts_restarts_and_is_not_used_by_another_queue() {
    let mut fixture = Fixture::start().await;
    let receiver = Receiver::start(|_| Reply::status(500)).await;
    let flags = format!("--url {} --until-empty", receiver.url);
    let fill_and_send = async |fixture: &Fixture, queue: &str| {
        fixture.ok(&format!("queue create {queue} --set max_attempts=1")).await;
        fixture.send(queue, [event("a", "1")]).await;
        fixture.ok(&format!("work {queue} {flags}")).await;
    };
    fill_and_send(&fixture, "q").await;
    fixture.server.restart().await;
    fixture.ok("key resume q a").await;
    fixture.ok(&format!("work q {flags}")).await;
    fill_and_send(&fixture, "other").await;
    fixture.ok("queue delete q --yes").await;
    fill_and_send(&fixture, "q").await;

    let requests = receiver.requests();
    let ids: Vec<_> = requests.iter().map(|it| it.header("webhook-id")).collect();
    assert_eq!((ids.len(), ids[0]), (4, ids[1]));
    assert_eq!(ids.iter().collect::<HashSet<_>>().len(), 3);
}

#[tokio::test]
async fn a_request_has_the_payload_and_only_the_documented_headers() {
    let (fixture, receiver) = (Fixture::start().await, Receiver::accepting().await);
    let payload: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    let mut sent = Event::new("é /%\r\nx: y", payload.clone()).event_type("order.paid\n");
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    for (name, value) in [
        ("Content-Type", "image/png"),
        ("traceparent", trace),
        ("tracestate", "a=b"),
        ("cookie", "private"),
        ("host", "other"),
        ("webhook-signature", "forged"),
    ] {
        sent = sent.header(name, value);
    }
    fixture.send("q", [sent]).await;
    let id = fixture.json("peek q").await[0]["id"].to_string();
    let host = format!("127.0.0.1:{}", receiver.port);
    fixture.deliver(&format!("--url http://user:p%40ss@{host}/in?a=1")).await;

    let mut request = receiver.requests().remove(0);
    assert_eq!(request.line, "POST /in?a=1 HTTP/1.1");
    assert!(request.body == payload);
    for name in ["webhook-id", "webhook-timestamp", "user-agent"] {
        request.headers.remove(name).unwrap();
    }
    let expected = [
        ("host", host.as_str()),
        ("authorization", "Basic dXNlcjpwQHNz"),
        ("content-length", "1048576"),
        ("content-type", "image/png"),
        ("keylane-key", "%C3%A9%20%2F%25%0D%0Ax%3A%20y"),
        ("keylane-type", "order.paid%0A"),
        ("keylane-id", &id),
        ("keylane-attempt", "1"),
        ("traceparent", trace),
        ("tracestate", "a=b"),
    ];
    assert_eq!(request.headers, expected.map(|(name, value)| (name.into(), value.into())).into());
}

#[tokio::test]
async fn without_a_valid_content_type_the_payload_decides_it() {
    let (fixture, receiver) = (Fixture::start().await, Receiver::accepting().await);
    let injected = event("a", "{}").header("content-type", "a/b\r\nx-injected: 1");
    let injected = injected.header("traceparent", "\nx-injected: 1");
    fixture.send("q", [injected, event("a", "{"), event("a", "")]).await;
    fixture.deliver(&format!("--url {}", receiver.url)).await;
    let requests = receiver.requests();
    let types: Vec<_> = requests.iter().map(|it| it.header("content-type")).collect();
    assert_eq!(types, ["application/json", "application/octet-stream", "application/octet-stream"]);
    assert!(!format!("{requests:?}").contains("injected"));
}

#[tokio::test]
async fn each_event_goes_to_the_url_in_its_header() {
    let fixture = Fixture::start().await;
    let (first, second) = (Receiver::accepting().await, Receiver::accepting().await);
    let traced = event_for("a", &format!("{}/a", first.url)).header("traceparent", "00");
    let other_case = event("b", "{}").header("URL", format!("{}/b", second.url));
    fixture.send("q", [traced.header("tracestate", "a=b"), other_case]).await;
    fixture.deliver(BY_HEADER).await;
    let ([a], [b]) = (&first.requests()[..], &second.requests()[..]) else { panic!() };
    assert_eq!((a.path(), b.path(), a.header("traceparent")), ("/a", "/b", "00"));
    assert!(!a.headers.contains_key("tracestate") && !a.headers.contains_key("url"));
}

#[tokio::test]
async fn bad_flags_are_refused_before_any_event_is_taken() {
    let (fixture, receiver) = (Fixture::start().await, Receiver::accepting().await);
    fixture.push("a:1").await;
    fixture.write("plain", "s3cret");
    let url = format!("--url {}", receiver.url);
    for (flags, expected) in [
        (format!("--url 127.0.0.1:{}/s3cret", receiver.port), "--url is not valid"),
        (format!("{url} --secret-file plain"), "line 1 must start with whsec_"),
        (format!("{url} --secret-file whsec_s3cret"), "not the secret itself"),
        (format!("{url} --secret-file missing"), "--secret-file missing"),
        (format!("{url} --url-ca plain"), "no certificate"),
        (format!("{url} --timeout 0s"), "more than 0"),
        (format!("{url} --url-header url"), "cannot be used with"),
        (format!("{url} --allow-network 127.0.0.1"), "cannot be used with"),
        (format!("{url} -- true"), "cannot be used with"),
        ("--url-header url --allow-network all".into(), "such as"),
        ("--secret-file plain".into(), "--url"),
        ("--timeout 1s -- true".into(), "--timeout"),
    ] {
        let finished = fixture.run(&format!("work q --until-empty {flags}")).await;
        assert_eq!(finished.status, Some(2), "{flags}: {finished:?}");
        assert!(
            finished.err.contains(expected) && !finished.err.contains("s3cret"),
            "{finished:?}"
        );
    }
    assert_eq!(fixture.pending("a").await, ["1"]);
}
