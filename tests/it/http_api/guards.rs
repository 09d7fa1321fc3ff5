//! Who may call: tokens have the rights that they have over gRPC, and without tokens a web page has none.

use keylane::server::Http as HttpPort;
use prost::Message;
use serde_json::json;

use super::{
    LIST_QUEUES, PULL, PUSH, RAW_PUSH,
    client::{Http, JSON, PROTOBUF, VERSIONS},
    unary_methods,
};
use crate::{
    access::{RIGHTS, guarded_server, rpcs},
    support::Embedded,
};

#[tokio::test]
async fn every_rpc_needs_its_right_on_its_queue() {
    let (server, _file) = guarded_server().await;
    let mut http = Http::connect(server.address()).await;
    let unary = unary_methods();
    for rpc in rpcs() {
        let path = format!("/{}/{}", rpc.service, rpc.method);
        if !unary.iter().any(|(other, _)| *other == path) {
            continue;
        }
        let mut status = async |token: &str| {
            let headers = [PROTOBUF, ("authorization", &format!("Bearer {token}"))];
            http.send("POST", &path, &headers, rpc.probe.encode_to_vec()).await.status
        };
        assert_eq!(status("wrong").await, 401, "{path}");
        for right in RIGHTS {
            let (own, opens) = (status(right).await, rpc.opened_by().contains(&right));
            assert!(own != 401 && (own == 403) != opens, "{path} with {right}: {own}");
            if !["ListQueues", "GetCluster"].contains(&&*rpc.method) {
                assert_eq!(status(&format!("{right}-elsewhere")).await, 403, "{path} with {right}");
            }
        }
    }
}

#[tokio::test]
async fn raw_push_and_openapi_need_a_token_and_then_answer_to_any_name() {
    let (server, _file) = guarded_server().await;
    let mut http = Http::connect(server.address()).await;
    http.host = "queue.example".into();
    let path = "/v1/queues/mine/events?key=a";
    let reply = http.post(path, "x").await;
    reply.refused(401, "Bearer TOKEN");
    assert_eq!(reply.headers["www-authenticate"], "Bearer");
    for (token, status) in [("work", 403), ("push-elsewhere", 403), ("push", 200)] {
        let headers =
            [("authorization", &*format!("Bearer {token}")), ("origin", "http://a.example")];
        assert_eq!(http.send("POST", path, &headers, "x").await.status, status, "{token}");
    }
    // A browser would send a remembered login on behalf of any page.
    let login = [("authorization", "Basic OnB1c2g=")];
    http.send("POST", path, &login, "x").await.refused(401, "Bearer TOKEN");
    http.send("GET", "/openapi.json", &[], "").await.refused(401, "token");
    http.send("GET", "/openapi.json", &[("authorization", "Bearer work")], "").await.ok();
}

#[tokio::test]
async fn web_page_cannot_use_a_server_without_tokens() {
    let server = Embedded::start_with(|config| config.http_hosts = vec!["q.example".into()]).await;
    let push = json!({ "queue": "q", "events": [{ "key": "a" }] }).to_string();
    for version in VERSIONS {
        let mut http = Http::connect_as(version, server.address()).await;
        for from_page in [
            ("origin", "https://site.example"),
            ("origin", "null"),
            ("origin", "http://127.0.0.1:1"),
            ("origin", &format!("http://{}.example", server.address())),
            ("referer", "https://site.example/form"),
            ("sec-fetch-site", "cross-site"),
            ("sec-fetch-site", "same-site"),
        ] {
            for (method, path) in
                [("POST", RAW_PUSH), ("POST", PUSH), ("POST", PULL), ("OPTIONS", PUSH)]
            {
                let reply = http.send(method, path, &[JSON, from_page], push.clone()).await;
                reply.refused(403, "web pages");
                assert!(!reply.headers.contains_key("access-control-allow-origin"));
            }
        }
        // A site that has pointed its own name at the server.
        http.host = "site.example:7420".into();
        for path in [RAW_PUSH, PUSH, PULL] {
            let headers = [JSON, ("origin", "http://site.example:7420")];
            http.send("POST", path, &headers, push.clone()).await.refused(403, "--http-hosts");
        }
        // A form can send a gRPC message, but not with gRPC's content type.
        http.host = "q.example".into();
        http.send("POST", PUSH, &[("content-type", "text/plain")], "\0\0\0\0\0")
            .await
            .refused(415, "");

        let own = [JSON, ("origin", "http://q.example"), ("sec-fetch-site", "same-origin")];
        assert_eq!(http.send("POST", LIST_QUEUES, &own, "{}").await.ok(), json!({}));
    }
}

#[tokio::test]
async fn calls_between_nodes_are_not_served() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    for method in ["ReplicationService/Hello", "ShardService/Call"] {
        for content_type in [JSON, PROTOBUF, ("content-type", "application/grpc")] {
            let path = format!("/keylane.replication.v1.{method}");
            http.send("POST", &path, &[content_type], "").await.refused(404, "no such path");
        }
    }
}

#[tokio::test]
async fn metrics_port_takes_no_calls() {
    let server = Embedded::start_with(|config| config.http = HttpPort::Auto).await;
    for path in [RAW_PUSH, PUSH, PULL] {
        let mut http = Http::connect(&server.http_address()).await;
        assert_eq!(http.post(path, "").await.status, 404, "{path}");
    }
    assert_eq!(Http::connect(server.address()).await.call(LIST_QUEUES, "").await, json!({}));
}
