//! A wrong request is told what to send instead.

use serde_json::{Value, json};

use super::{
    LIST_QUEUES, PUSH, RAW_PUSH,
    client::{Http, JSON, VERSIONS},
};
use crate::support::Embedded;

#[tokio::test]
async fn wrong_method_path_or_header_is_explained() {
    let server = Embedded::start().await;
    let form = ("content-type", "application/x-www-form-urlencoded");
    let web = ("content-type", "application/grpc-web");
    let later_version = ("connect-protocol-version", "2");
    let (brotli, timeout) = (("content-encoding", "br"), ("connect-timeout-ms", "5s"));
    for version in VERSIONS {
        let mut http = Http::connect_as(version, server.address()).await;
        for (method, path, headers, status, words) in [
            ("POST", PUSH, &[form][..], 415, "use --json"),
            ("POST", PUSH, &[], 415, "application/json"),
            ("POST", PUSH, &[web], 415, "gRPC-Web is not served"),
            ("GET", LIST_QUEUES, &[], 405, "only POST"),
            ("PUT", RAW_PUSH, &[], 405, "only POST"),
            ("POST", RAW_PUSH, &[brotli], 501, "with gzip, or uncompressed"),
            ("POST", PUSH, &[JSON, later_version], 400, "version must be 1"),
            ("POST", PUSH, &[JSON, timeout], 400, "must be a number"),
            ("GET", "/metrics", &[], 404, "--http port"),
            ("POST", "/v1/queue/q", &[], 404, "/v1/queues/QUEUE/events?key=KEY"),
            ("POST", "/keylane.v1.WorkerService/pull", &[JSON], 404, "[Pull, Ack,"),
            ("POST", "/keylane.v1.WorkerService/Work", &[JSON], 404, "only gRPC"),
        ] {
            http.send(method, path, headers, "").await.refused(status, words);
        }
        let head = http.send("HEAD", PUSH, &[], "").await;
        assert!(head.headers["allow"] == "POST" && head.body.is_empty());
        let generated = [
            ("content-type", "Application/JSON; charset=utf-8"),
            ("connect-protocol-version", "1"),
        ];
        assert_eq!(http.send("POST", LIST_QUEUES, &generated, "{}").await.ok(), json!({}));
    }
}

#[tokio::test]
async fn connect_stream_is_refused_in_its_last_message() {
    let server = Embedded::start().await;
    let stream = [("content-type", "application/connect+proto")];
    for version in VERSIONS {
        let mut http = Http::connect_as(version, server.address()).await;
        let reply = http.send("POST", "/keylane.v1.WorkerService/Work", &stream, vec![0; 5]).await;
        assert!(reply.status == 200 && reply.headers["content-type"] == stream[0].1, "{reply:?}");
        let (prefix, message) = reply.body.split_at(5);
        assert_eq!((prefix[0], &prefix[1..]), (2, &(message.len() as u32).to_be_bytes()[..]));
        let error = &serde_json::from_slice::<Value>(message).unwrap()["error"];
        assert_eq!(error["code"], "unimplemented");
        assert!(error["message"].as_str().unwrap().contains("use gRPC"), "{error}");
    }
}

#[tokio::test]
async fn wrong_json_is_explained_and_stores_nothing() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    for (event, place, remedy) in [
        (r#"{"payload": "hello, world"}"#, "events[1].payload: invalid base64", "in base64"),
        (r#"{"payload": {"total": 42}}"#, "events[1].payload", "in base64"),
        (r#"{"data": "x"}"#, "'data'", "[key, payload, type,"),
        (r#"{"key": 7}"#, "events[1].key", "send a string"),
        (r#"{"delay": "5m"}"#, "events[1].delay", "\"90s\""),
        (r#"{"headers": {"a": 1}}"#, "events[1].headers.a", "send a string"),
        (r#"{"headers": []}"#, "events[1].headers", "names and their values"),
        (r#"{"position": {"offset": -1}}"#, "events[1].position.offset", "a whole number"),
        (r#"{key: "a"}"#, "line 1 column", "check its quotes"),
    ] {
        let request = format!(r#"{{"queue": "q", "events": [{{"key": "a"}}, {event}]}}"#);
        let reply = http.post(PUSH, request).await;
        reply.refused(400, place);
        reply.refused(400, remedy);
    }
    for (request, words) in [
        (r#"{"queue": "q", "events": {"key": "a"}}"#, "send a list"),
        (r#"{"queue": "q", "event": []}"#, "[queue, events,"),
        (r#"{"queue": "q", "events": [{}], "acks": "all"}"#, "ACKS_QUORUM, ACKS_ALL"),
        (r#"{"queue": "q", "events": [{}]} {}"#, "trailing characters"),
        (r#"{"queue": "q", "events": null}"#, "no events"),
        ("[]", "the request: "),
    ] {
        assert_eq!(http.post(PUSH, request).await.refused(400, words)["code"], "invalid_argument");
    }
    assert_eq!(http.call(LIST_QUEUES, "{}").await, json!({}));
}

#[tokio::test]
async fn error_quotes_only_a_little_of_the_request() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    let long = "é".repeat(100_000);
    for request in [json!({ &long: 1 }), json!({ "events": long }), json!({ "acks": long })] {
        let reply = http.post(PUSH, request).await;
        reply.refused(400, "send");
        assert!(reply.body.len() < 2000, "{}", reply.body.len());
    }
}
