//! Metrics, logs, traces and the web page's views show what is so.

use std::{collections::BTreeSet, convert::Infallible};

use axum::body::Body;
use keylane::{Client, proto::producer_service_client::ProducerServiceClient, server::Http};
use serde_json::Value;
use tokio::{net::TcpListener, sync::mpsc};
use tokio_stream::{StreamExt, wrappers::TcpListenerStream};

use crate::support::{
    Embedded, Process,
    calls::{http_get, pull, push, push_of, with_token},
    within,
};

async fn busy_server() -> Embedded {
    let server = Embedded::start_with(|config| config.http = Http::Auto).await;
    let channel = server.channel().await;
    push(&channel, "q", &["<b>first", "<b>first", "<b>first"]).await.unwrap();
    pull(&channel, "q", "some-worker").await;
    push(&channel, "q", &["second", "third"]).await.unwrap();
    server
}

#[tokio::test]
async fn metrics_follow_the_queue_and_name_no_key_or_worker() {
    let server = busy_server().await;
    let scrape = async || http_get(&server.http_address(), "/metrics", &[]).await.body;
    let metrics = scrape().await;
    for line in [
        "keylane_ready 1",
        r#"keylane_pending_events{queue="q"} 5"#,
        r#"keylane_ready_keys{queue="q"} 2"#,
        r#"keylane_leased_keys{queue="q"} 1"#,
        r#"keylane_held_keys{queue="q"} 0"#,
        r#"keylane_pushed_events_total{queue="q"} 5"#,
        r#"keylane_calls_total{method="Push",code="Ok"} 2"#,
    ] {
        assert!(metrics.lines().any(|other| other == line), "{line} is not in\n{metrics}");
    }
    assert!(!metrics.contains("first") && !metrics.contains("some-worker"));

    Client::connect(server.address()).await.unwrap().admin().delete_queue("q").await.unwrap();
    assert!(!scrape().await.contains("queue=\"q\""));
}

#[tokio::test]
async fn alerts_dashboard_and_manual_agree_with_the_metrics() {
    let server = busy_server().await;
    let names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let series = words.filter(|word| word.starts_with("keylane_"));
        let family = |name: &str| {
            ["_bucket", "_sum", "_count"]
                .iter()
                .find_map(|end| name.strip_suffix(end))
                .unwrap_or(name)
                .into()
        };
        series.map(family).collect()
    };
    let served = names(&http_get(&server.http_address(), "/metrics", &[]).await.body);
    let (alerts, manual) =
        (include_str!("../../deploy/alerts.yml"), include_str!("../../docs/monitoring.md"));
    for file in
        [alerts, include_str!("../../deploy/grafana.json"), include_str!("../../deploy/keda.yaml")]
    {
        assert_eq!(names(file).difference(&served).next(), None);
    }
    assert_eq!(served.difference(&names(manual)).next(), None);
    for alert in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(manual.contains(alert), "{alert} is not in the manual");
    }
}

#[tokio::test]
async fn page_views_hold_keys_and_workers_but_no_payloads() {
    let server = busy_server().await;
    let view = async |path: &str| {
        let response = http_get(&server.http_address(), path, &[]).await;
        assert!(response.head.contains("script-src 'self';") && !response.body.contains("payload"));
        serde_json::from_str::<Value>(&response.body).unwrap()
    };
    assert_eq!(view("/page/queues").await[0]["pending"], 5);
    assert_eq!(view("/page/queue?queue=q").await["workers"][0]["name"], "some-worker");
    assert_eq!(view("/page/keys?queue=q").await["deepest"][0]["key"], "<b>first");
    let key = view("/page/key?queue=q&key=%3Cb%3Efirst").await["key"].take();
    assert_eq!(
        (key["status"].as_str(), key["worker"].as_str()),
        (Some("leased"), Some("some-worker"))
    );
    assert_eq!(http_get(&server.http_address(), "/page/queue?queue=gone", &[]).await.status, 404);
}

#[tokio::test]
async fn unguarded_page_does_not_answer_to_another_sites_name() {
    let server = busy_server().await;
    for (host, status) in
        [("localhost:9420", 200), ("[::1]:9420", 200), ("127.0.0.1", 200), ("site.example", 403)]
    {
        let response =
            http_get(&server.http_address(), "/page/queues", &[&format!("host: {host}")]).await;
        assert_eq!(response.status, status, "{host}");
    }
}

#[tokio::test]
async fn log_has_one_line_for_each_action_whatever_the_key_holds() {
    let key = "a\nERROR forged \x1b[2J\u{202e}";
    for format in ["text", "json"] {
        let server = Process::start_with(&["--log-format", format]).await;
        push(&server.channel().await, "q", &[key]).await.unwrap();
        Client::connect(server.address()).await.unwrap().admin().purge_key("q", key).await.unwrap();

        let log = server.log();
        assert!(!log.contains(['\x1b', '\u{202e}']) && !log.contains("\nERROR"), "{log}");
        let line = log.lines().find(|line| line.contains("purge-key")).expect("the action");
        if format == "json" {
            assert!(log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{log}");
            assert_eq!(serde_json::from_str::<Value>(line).unwrap()["key"], key);
        }
    }
}

#[tokio::test]
async fn span_of_a_call_reaches_the_collector_in_its_callers_trace() {
    let collector = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", collector.local_addr().unwrap());
    let (exports, mut exported) = mpsc::unbounded_channel();
    let collect = tower::service_fn(move |request: http::Request<tonic::body::Body>| {
        let exports = exports.clone();
        async move {
            let path = request.uri().path().to_owned();
            let _ = exports.send((
                path,
                axum::body::to_bytes(Body::new(request.into_body()), usize::MAX).await.unwrap(),
            ));
            Ok::<_, Infallible>(tonic::Status::ok("").into_http::<tonic::body::Body>())
        }
    });
    let incoming = TcpListenerStream::new(collector).fuse();
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(collect, incoming));

    let mut server = Process::start_with(&["--otlp-endpoint", &endpoint]).await;
    let (trace, parent) =
        (0x1122_3344_5566_7788_99aa_bbcc_ddee_ff00_u128, 0xfedc_ba98_7654_3210_u64);
    let mut request = with_token(push_of("q", &["a"]), Some("a-secret"));
    request
        .metadata_mut()
        .insert("traceparent", format!("00-{trace:x}-{parent:x}-01").parse().unwrap());
    ProducerServiceClient::new(server.channel().await).push(request).await.unwrap();
    assert!(server.terminate().await.success());

    let (path, spans) = within("an export", exported.recv()).await.unwrap();
    let holds = |part: &[u8]| spans.windows(part.len()).any(|window| window == part);
    assert_eq!(path, "/opentelemetry.proto.collector.trace.v1.TraceService/Export");
    assert!(
        holds(&trace.to_be_bytes())
            && holds(&parent.to_be_bytes())
            && holds(b"keylane.v1.ProducerService/Push")
    );
    assert!(!holds(b"a-secret") && !holds(b"payload"));
}
