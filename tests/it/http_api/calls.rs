//! The RPCs do over HTTP what they do over gRPC.

use std::{collections::BTreeMap, fs, sync::Arc};

use base64::prelude::*;
use keylane::{proto as pb, server::Http as HttpPort};
use prost::Message;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_rustls::{
    TlsConnector,
    rustls::{ClientConfig, RootCertStore},
};

use super::{
    ACK, CREATE_QUEUE, GET_QUEUE, PULL, PUSH, RAW_PUSH,
    client::{Http, JSON, PROTOBUF, VERSIONS},
    unary_methods,
};
use crate::{
    encryption::Authority,
    support::{
        Embedded, Process,
        calls::{http_get, pull, push_of},
        eventually,
    },
};

pub fn acks_of(pulled: &Value) -> Value {
    let ack = |lease: &Value| {
        let last = lease["events"].as_array().unwrap().last().unwrap();
        json!({ "key": lease["key"], "token": lease["token"], "through_id": last["id"] })
    };
    let acks: Vec<_> = pulled["leases"].as_array().unwrap().iter().map(ack).collect();
    json!({ "queue": "q", "acks": acks })
}

#[tokio::test]
async fn event_is_pushed_pulled_and_acked_in_json() {
    for version in VERSIONS {
        let server = Embedded::start().await;
        let mut http = Http::connect_as(version, server.address()).await;
        let key = "\"}]\\ é\n";
        let event = json!({
            "key": key, "payload": "AP8=", "type": "t", "headers": { "a": "b" }, "dedupId": "1",
        });
        let pushed = http.call(PUSH, json!({ "events": [event, event], "queue": "q" })).await;
        assert_eq!(pushed, json!({ "results": [{ "id": "1" }, { "id": "1", "duplicate": true }] }));

        let pulled = http.call(PULL, json!({ "queue": "q", "wait": "30s" })).await;
        let mut lease = pulled["leases"][0].clone();
        assert_eq!((&lease["key"], &lease["ttl"]), (&json!(key), &json!("30s")));
        let time = lease["events"][0].as_object_mut().unwrap().remove("pushTime").unwrap();
        humantime::parse_rfc3339(time.as_str().unwrap()).unwrap();
        let expected = json!([{
            "id": "1", "payload": "AP8=", "type": "t", "headers": { "a": "b" }, "attempt": 1, "dedupId": "1",
        }]);
        assert_eq!(lease["events"], expected);

        assert_eq!(http.call(ACK, acks_of(&pulled)).await, json!({}));
        assert_eq!(http.call(ACK, acks_of(&pulled)).await, json!({ "stale": [0] }));
        assert_eq!(http.call(PULL, json!({ "queue": "q" })).await, json!({}));
    }
}

#[tokio::test]
async fn page_has_both_its_entries_and_its_token() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    http.call(PUSH, json!({ "queue": "q", "events": vec![json!({ "key": "a" }); 3] })).await;
    let peek = "/keylane.v1.AdminService/Peek";
    let first = http.call(peek, json!({ "queue": "q", "pageSize": 2 })).await;
    assert_eq!(first["events"].as_array().unwrap().len(), 2);
    let rest = http.call(peek, json!({ "queue": "q", "pageToken": first["nextPageToken"] })).await;
    assert_eq!(rest["events"][0]["id"], "3");
}

#[tokio::test]
async fn protobuf_is_answered_in_protobuf() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    let reply = http.send("POST", PUSH, &[PROTOBUF], push_of("q", &["a"]).encode_to_vec()).await;
    assert_eq!(reply.headers["content-type"], "application/proto");
    assert_eq!(pb::PushResponse::decode(reply.body).unwrap().results[0].id, 1);

    let request = pb::PullRequest { queue: "q".into(), ..Default::default() };
    let reply = http.send("POST", PULL, &[PROTOBUF], request.encode_to_vec()).await;
    assert_eq!(
        pb::PullResponse::decode(reply.body).unwrap().leases[0].events[0].payload,
        "payload"
    );
    http.send("POST", PUSH, &[PROTOBUF], "{}").await.refused(400, "protobuf");
}

#[tokio::test]
async fn every_unary_rpc_is_served() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    let methods = unary_methods();
    assert!(methods.len() > 35);
    for (path, method) in methods {
        let event = json!({ "key": "a", "deadReason": "why" });
        http.call(PUSH, json!({ "queue": "q", "events": [event, { "key": "a" }] })).await;
        let mut request = json!({ "queue": "q", "key": "a" });
        let fields = request.as_object_mut().unwrap();
        fields.retain(|name, _| method.input().get_field_by_name(name).is_some());
        let reply = http.post(&path, request).await;
        assert!(reply.status < 500 && reply.json()["code"] != "unimplemented", "{path}: {reply:?}");
    }
}

#[tokio::test]
async fn error_has_the_details_that_grpc_gives() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    let error = http.post(GET_QUEUE, json!({ "queue": "q" })).await.refused(404, "\"q\"");
    let detail = &error["details"][0];
    assert_eq!(
        (&error["code"], &detail["type"]),
        (&json!("not_found"), &json!("google.rpc.ErrorInfo"))
    );
    let encoded = BASE64_STANDARD_NO_PAD.decode(detail["value"].as_str().unwrap()).unwrap();
    assert_eq!(tonic_types::pb::ErrorInfo::decode(&encoded[..]).unwrap().reason, "QUEUE_NOT_FOUND");
    assert_eq!(detail["debug"]["reason"], "QUEUE_NOT_FOUND");

    http.call(CREATE_QUEUE, json!({ "queue": "q" })).await;
    let error = http.post(CREATE_QUEUE, json!({ "queue": "q" })).await.refused(409, "\"q\"");
    assert_eq!(error["code"], "already_exists");
}

#[tokio::test]
async fn pull_ends_at_the_callers_timeout_and_takes_no_later_event() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    http.call(CREATE_QUEUE, json!({ "queue": "q", "settings": { "lease_timeout": "1h" } })).await;
    let (headers, body) = ([JSON, ("connect-timeout-ms", "20")], r#"{"queue":"q","wait":"300s"}"#);
    let error = http.send("POST", PULL, &headers, body).await.refused(504, "connect-timeout-ms");
    assert_eq!(error["code"], "deadline_exceeded");
    http.call(RAW_PUSH, "x").await;
    assert_eq!(pull(&server.channel().await, "q", "").await.events[0].attempt, 1);
}

#[tokio::test]
async fn calls_are_counted_with_those_of_grpc() {
    let server = Embedded::start_with(|config| config.http = HttpPort::Auto).await;
    let mut http = Http::connect(server.address()).await;
    http.call(RAW_PUSH, "x").await;
    http.call(PUSH, json!({ "queue": "q", "events": [{}] })).await;
    http.post(PUSH, "{").await.refused(400, "JSON");
    http.post("/keylane.v1.ProducerService/Stranger", "{}").await.refused(404, "no such call");
    let metrics = http_get(&server.http_address(), "/metrics", &[]).await.body;
    for line in [
        r#"keylane_calls_total{method="Push",code="Ok"} 2"#,
        r#"keylane_calls_total{method="Push",code="InvalidArgument"} 1"#,
    ] {
        assert!(metrics.lines().any(|other| other == line), "{line} is not in\n{metrics}");
    }
    assert!(!metrics.contains("Stranger"));
}

#[tokio::test]
async fn tls_offers_both_versions() {
    let (authority, files) = (Authority::new("ours"), TempDir::new().unwrap());
    let paths = ["cert.pem", "key.pem"].map(|name| files.path().join(name));
    let (cert, key) = authority.issue();
    fs::write(&paths[0], cert).unwrap();
    fs::write(&paths[1], key).unwrap();
    let server =
        Embedded::start_with(|config| [config.tls_cert, config.tls_key] = paths.map(Some)).await;

    for (version, protocol) in VERSIONS.into_iter().zip(["http/1.1", "h2"]) {
        let mut roots = RootCertStore::empty();
        roots.add(authority.0.der().clone()).unwrap();
        #[allow(deprecated, reason = "only one provider is built")]
        let mut config =
            ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        let socket = TcpStream::connect(server.address()).await.unwrap();
        let connector = TlsConnector::from(Arc::new(config));
        let socket = connector.connect("queue.example".try_into().unwrap(), socket).await.unwrap();
        assert_eq!(socket.get_ref().1.alpn_protocol(), Some(protocol.as_bytes()));
        Http::over(socket, version, "queue.example").await.call(RAW_PUSH, "x").await;
    }
}

#[tokio::test]
async fn any_node_serves_a_queue_with_several_shards() {
    let mut nodes = [(); 3].map(|()| Process::reserve());
    let seeds = nodes.each_ref().map(Process::address).join(",");
    let mut clients = Vec::new();
    for node in &mut nodes {
        node.args = vec!["--cluster".into(), seeds.clone()];
        node.restart().await;
        clients.push(Http::connect(node.address()).await);
    }
    // A call may be unavailable during an election. Its effect is the same if it is repeated.
    let mut call = async |node: usize, path: &str, id: &str, body: String| {
        let (http, headers) = (&mut clients[node % 3], [JSON, ("idempotency-key", id)]);
        eventually("an answer", async || {
            let reply = http.send("POST", path, &headers, body.clone()).await;
            (reply.status != 503).then_some(reply)
        })
        .await
    };
    let queue = json!({ "queue": "q", "settings": { "shards": "3", "lease_timeout": "5s" } });
    assert!([200, 409].contains(&call(0, CREATE_QUEUE, "", queue.to_string()).await.status));
    for node in 0..3 {
        let shown = call(node, GET_QUEUE, "", json!({ "queue": "q" }).to_string()).await.ok();
        assert_eq!(shown["queue"]["settings"]["shards"], "3");
    }

    let mut pushed = BTreeMap::<_, Vec<_>>::new();
    for number in 0..40 {
        let (key, payload) = (format!("k{}", number % 10), number.to_string());
        let path = format!("/v1/queues/q/events?key={key}");
        call(number, &path, &payload, payload.clone()).await.ok();
        pushed.entry(key).or_default().push(json!(BASE64_STANDARD.encode(payload)));
    }
    let (mut pulled, mut node) = (BTreeMap::<_, Vec<_>>::new(), 0);
    while pulled.values().flatten().count() < 40 {
        node += 1;
        assert!(node < 100, "{pulled:?}");
        let request = json!({ "queue": "q", "maxKeys": 3, "wait": "1s" });
        let reply = call(node, PULL, "", request.to_string()).await.ok();
        let Some(leases) = reply["leases"].as_array() else { continue };
        for lease in leases {
            let lane = pulled.entry(lease["key"].as_str().unwrap().to_owned()).or_default();
            for event in lease["events"].as_array().unwrap() {
                if !lane.contains(&event["payload"]) {
                    lane.push(event["payload"].clone());
                }
            }
        }
        call(node + 1, ACK, "", acks_of(&reply).to_string()).await.ok();
    }
    assert_eq!(pulled, pushed);
}
