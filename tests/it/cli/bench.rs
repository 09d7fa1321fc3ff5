//! `keylane bench` measures each kind of load, and fails if events are lost.

use keylane::Client;

use super::{Fixture, assert_contains, finish};
use crate::support::{eventually, keylane, within};

#[tokio::test]
async fn bench_measures_each_kind_of_load_and_leaves_no_queue_behind() {
    let fixture = Fixture::start().await;
    for flags in [
        "--keys 50 --size 16",
        "--zipf --workers 3 --one-by-one --batch 100",
        "--unique-keys --handler-time 1ms --concurrency 200",
        "--set shards=4 --workers 2",
        "--headers 3 --dedup",
        "--headers 64 --set shards=2",
        "--wait --producers 70 --keys 100 --workers 5 --dedup",
        "--wait --producers 70 --unique-keys",
        "--rate 20000 --set max_events_per_lease=4",
    ] {
        let report = fixture.json(&format!("bench --events 2000 {flags}")).await;
        let acked = report["acked_by_worker"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(serde_json::Value::as_u64);
        assert_eq!(acked.sum::<u64>(), 2000);
        assert!(report["events_per_second"].as_f64().unwrap() > 0.0);
        assert_eq!(report["latency_ms"]["p99"].is_f64(), flags.contains("--rate"));
    }
    assert_eq!(fixture.json("queue list").await, serde_json::json!([]));
}

#[tokio::test]
async fn bench_refuses_a_load_that_it_cannot_make() {
    let fixture = Fixture::start().await;
    for (flags, remedy) in [
        ("--headers 65", "0..=64"),
        ("--producers 2", "--wait"),
        ("--wait --producers 4001", "1..=4000"),
        ("--wait --producers 3 --keys 2", "use more keys"),
    ] {
        let finished = finish(fixture.command(&format!("bench {flags}")).spawn().unwrap()).await;
        assert_eq!(finished.status, Some(2), "{finished:?}");
        assert_contains(&finished.err, &[remedy]);
    }
}

#[tokio::test]
async fn bench_puts_headers_and_a_dedup_id_on_its_events() {
    let fixture = Fixture::start().await;
    let admin = Client::connect(fixture.server.address()).await.unwrap().admin();
    let flags = "--events 1 --keys 1 --handler-time 1h --headers 3 --dedup";
    let _bench = fixture.command(&format!("bench {flags}")).spawn().unwrap();
    let filled = async || admin.queues().all().await.unwrap().into_iter().find(|it| it.pending > 0);
    let queue = eventually("the benchmark's event", filled).await;
    let event = fixture.json(&format!("peek {}", queue.name)).await[0].take();
    let headers = event["headers"].as_object().unwrap();
    assert_eq!((headers.len(), headers["traceparent"].as_str().unwrap().len()), (3, 55));
    assert_eq!(event["dedup_id"].as_str().unwrap().len(), 32);
}

#[tokio::test]
async fn bench_starts_a_server_when_none_is_named() {
    let mut bench = keylane();
    let output = within("the benchmark", bench.args(["bench", "--events", "500"]).output()).await;
    let output = output.unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_contains(&String::from_utf8_lossy(&output.stdout), &["in order, none missing"]);
}

#[tokio::test]
async fn bench_fails_when_the_server_loses_events() {
    let fixture = Fixture::start().await;
    let admin = Client::connect(fixture.server.address()).await.unwrap().admin();
    let bench = fixture.command("bench --events 50 --keys 1 --handler-time 1s").spawn().unwrap();
    let filled = async || admin.queues().all().await.unwrap().into_iter().find(|it| it.pending > 0);
    let queue = eventually("the benchmark's events", filled).await;
    admin.purge_queue(&queue.name).await.unwrap();
    let finished = finish(bench).await;
    assert!(finished.status == Some(1) && finished.out.is_empty(), "{finished:?}");
    assert_contains(&finished.err, &["the check failed"]);
}
