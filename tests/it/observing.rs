//! Metrics, logs and traces show what is so.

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
async fn page_without_tokens_does_not_answer_to_another_sites_name() {
    // The second has the flags of the compose file and its image.
    for flags in ["", "--insecure --http 0.0.0.0:0"] {
        let flags = format!("{flags} --http-hosts Queue.example,b.example");
        let server = Process::start_with(&flags.split_whitespace().collect::<Vec<_>>()).await;
        let address = server.http_address().replace("0.0.0.0", "127.0.0.1");
        let own = ["localhost:9420", "[::1]:9420", "10.1.2.3", "server:9420", "queue.EXAMPLE:80"];
        let own = own.into_iter().chain(["keylane.shop.svc", "keylane.shop.svc.cluster.local"]);
        let others = ["site.example", "localhost.example", "127.0.0.1.example", "a.queue.example"];
        for (host, status) in own.map(|it| (it, 200)).chain(others.map(|it| (it, 403))) {
            let host = format!("host: {host}");
            for path in ["/", "/page/read/ListQueues?request=%7B%7D", "/metrics"] {
                assert_eq!(http_get(&address, path, &[&host]).await.status, status, "{host}");
            }
            assert_eq!(http_get(&address, "/readyz", &[&host]).await.status, 200);
        }
    }
}

#[tokio::test]
async fn paused_queue_gives_the_keda_rule_nothing_to_scale_on() {
    let server = Embedded::start_with(|config| config.http = Http::Auto).await;
    let admin = Client::connect(server.address()).await.unwrap().admin();
    let rule = include_str!("../../deploy/keda.yaml");
    let query = rule.lines().find_map(|line| line.trim().strip_prefix("query: sum("));
    let series: Vec<_> = query.unwrap().trim_end_matches(')').split(" + ").collect();
    let evaluate = async || {
        let metrics = http_get(&server.http_address(), "/metrics", &[]).await.body;
        let value = |name| metrics.lines().find_map(|line| line.strip_prefix(name)).expect(name);
        series.iter().map(|name| value(name).trim().parse::<u64>().unwrap()).sum::<u64>()
    };
    for shards in ["1", "3"] {
        admin.create_queue("orders", &[("shards", shards)]).await.unwrap();
        push(&server.channel().await, "orders", &["a", "b", "c"]).await.unwrap();
        assert_eq!(evaluate().await, 3);
        admin.pause_queue("orders").await.unwrap();
        push(&server.channel().await, "orders", &["d"]).await.unwrap();
        assert_eq!(evaluate().await, 0);
        admin.resume_queue("orders").await.unwrap();
        assert_eq!(evaluate().await, 4);
        admin.delete_queue("orders").await.unwrap();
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
