//! The server's side of the console, on both ports. `tests/console/` drives the page itself in a browser.

use keylane::server::Http as HttpPort;
use serde_json::json;

use super::{
    ACK, GET_QUEUE, PULL, PUSH, RAW_PUSH,
    client::{Http, JSON, Reply},
    unary_methods,
};
use crate::{access::guarded_server, support::Embedded};

const PUSH_TEST_EVENT: &str = "/keylane.v1.ConsoleService/PushTestEvent";
/// "secret!!!", in base64.
const SECRET: &str = "c2VjcmV0ISEh";

async fn get(address: &str, path: &str, headers: &[(&str, &str)]) -> Reply {
    Http::connect(address).await.send("GET", path, headers, "").await
}

#[tokio::test]
async fn both_ports_serve_one_page_that_no_site_can_frame() {
    let server = Embedded::start_with(|config| config.http = HttpPort::Auto).await;
    for path in ["/", "/page/main.js", "/page/style.css"] {
        // A link on another site may lead to the page.
        let from_link = [("sec-fetch-site", "cross-site"), ("user-agent", "Mozilla/5.0")];
        let acting = get(server.address(), path, &from_link).await;
        let reading = get(&server.http_address(), path, &from_link).await;
        assert_eq!(acting.body, reading.body);
        for reply in [acting, reading] {
            assert_eq!(reply.status, 200, "{path}");
            let policy = reply.headers["content-security-policy"].to_str().unwrap();
            assert!(policy.contains("script-src 'self';"));
            assert!(policy.contains("frame-ancestors 'none'"));
        }
    }
    let mut http = Http::connect(server.address()).await;
    http.host = "site.example".into();
    http.send("GET", "/", &[], "").await.refused(403, "--http-hosts");
}

#[tokio::test]
async fn session_needs_a_token_that_may_read_and_names_its_rights() {
    let (server, _file) = guarded_server().await;
    assert_eq!(get(server.address(), "/", &[]).await.status, 200);
    get(server.address(), "/page/session", &[]).await.refused(401, "token");
    let session = async |token: &str| {
        let authorization = format!("Bearer {token}");
        get(server.address(), "/page/session", &[("authorization", &authorization)]).await
    };
    session("push").await.refused(403, "read right");
    assert_eq!(session("read").await.ok()["admin"], json!([]));
    assert_eq!(session("admin").await.ok()["admin"], json!(["mine*"]));
}

#[tokio::test]
async fn metrics_port_runs_no_change_and_returns_no_payload_or_state() {
    let server = Embedded::start_with(|config| config.http = HttpPort::Auto).await;
    let mut http = Http::connect(server.address()).await;
    let event = json!({ "key": "a", "payload": SECRET, "headers": { "h": SECRET } });
    http.call(PUSH, json!({ "queue": "q", "events": [event, event] })).await;
    let lease = http.call(PULL, json!({ "queue": "q" })).await["leases"][0].take();
    let (token, first) = (&lease["token"], &lease["events"][0]["id"]);
    let ack = json!({ "key": "a", "token": token, "throughId": first, "state": SECRET });
    http.call(ACK, json!({ "queue": "q", "acks": [ack] })).await;
    let schedule = json!({ "name": "s", "cron": "0 0 1 1 *", "key": "a", "payload": SECRET });
    let create = json!({ "queue": "q", "schedule": schedule });
    http.call("/keylane.v1.AdminService/CreateSchedule", create).await;

    let mut redacted = Vec::new();
    for (path, method) in unary_methods() {
        let fields = [("queue", "q"), ("key", "a"), ("tenant", "a")].into_iter();
        let fields = fields.filter(|(name, _)| method.input().get_field_by_name(name).is_some());
        let request = serde_json::Value::from_iter(fields).to_string();
        let query = request.replace('{', "%7B").replace('}', "%7D").replace('"', "%22");
        let name = method.name();
        let route = format!("/page/read/{name}?request={query}");
        let reply = get(&server.http_address(), &route, &[]).await;
        if reply.status == 404 {
            continue;
        }
        assert!(["Get", "List", "Locate"].iter().any(|verb| name.starts_with(verb)), "{name}");
        assert!(!reply.ok().to_string().contains(SECRET), "{name}");
        if http.call(&path, request).await.to_string().contains(SECRET) {
            redacted.push(name.to_owned());
        }
    }
    assert_eq!(redacted, ["GetKey", "ListSchedules"]);
    assert_eq!(http.call(GET_QUEUE, json!({ "queue": "q" })).await["queue"]["pending"], "1");
}

#[tokio::test]
async fn test_event_is_stored_and_recorded_unless_it_is_refused() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    http.post(RAW_PUSH, "").await.ok();
    http.call("/keylane.v1.AdminService/BanKey", json!({ "queue": "q", "key": "banned" })).await;
    let refused = json!({ "queue": "q", "key": "banned" }).to_string();
    http.send("POST", PUSH_TEST_EVENT, &[JSON], refused).await.refused(400, "banned");

    let event = json!({ "queue": "q", "key": "b", "payload": SECRET, "type": "trial" });
    let id = http.call(PUSH_TEST_EVENT, event).await["id"].take();
    let of_key = json!({ "queue": "q", "key": "b" });
    let stored = http.call("/keylane.v1.AdminService/Peek", of_key).await["events"][0].take();
    assert_eq!([&stored["id"], &stored["payload"]], [&id, &json!(SECRET)]);
    assert_eq!(stored["type"], "trial");

    let history =
        http.call("/keylane.v1.HistoryService/ListHistory", json!({ "queue": "q" })).await;
    let entries = history["entries"].as_array().unwrap().iter();
    let pushes: Vec<_> = entries.filter(|entry| entry["kind"] == "push-test-event").collect();
    assert_eq!(pushes.len(), 1, "{history}");
    assert_eq!(pushes[0]["key"], "b");
    assert_eq!(pushes[0]["actor"], "127.0.0.1");
}
