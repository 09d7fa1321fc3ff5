//! `keylane bench`, and that its check can fail.

use std::process::Stdio;

use keylane::cli::bench::checker::{Checker, Stamp, Violation};
use serde_json::Value;

use super::*;
use crate::support::keylane;

/// The verdict on these `(id, sequence)` deliveries, of the three events that key 1 was sent.
fn verdict(deliveries: &[(u64, u32)]) -> Result<u64, Violation> {
    let checker = Checker::new(2);
    for &(id, sequence) in deliveries {
        let mut payload = Vec::new();
        Stamp { key: 1, sequence, scheduled: 0 }.write(&mut payload);
        checker.see("1", id, &payload);
    }
    checker.verdict(&[0, 3])
}

#[test]
fn checker_passes_order_and_replays_and_fails_all_else() {
    use Violation::*;
    assert_eq!(verdict(&[(10, 0), (11, 1), (12, 2)]), Ok(0));
    assert_eq!(verdict(&[(10, 0), (11, 1), (10, 0), (11, 1), (12, 2)]), Ok(2));
    assert_eq!(
        verdict(&[(10, 0), (12, 2), (11, 1)]),
        Err(OutOfOrder { key: 1, got: 2, expected: 1 })
    );
    assert_eq!(
        verdict(&[(10, 0), (11, 0), (12, 1), (13, 2)]),
        Err(StoredTwice { key: 1, sequence: 0 })
    );
    assert_eq!(verdict(&[(10, 0), (11, 1)]), Err(Miscounted { key: 1, got: 2, sent: 3 }));
    let checker = Checker::new(2);
    checker.see("1", 10, &[0; 16]);
    assert_eq!(checker.verdict(&[0, 0]), Err(Foreign { key: "1".into() }));
}

#[tokio::test]
async fn bench_measures_each_kind_of_load_and_leaves_no_queue_behind() {
    let setup = Setup::new(&[]).await;
    for flags in [
        "--keys 50 --size 16",
        "--zipf --workers 3 --one-by-one --batch 100",
        "--unique-keys --handler-time 1ms --concurrency 200",
        "--set shards=4 --workers 2",
        "--rate 20000 --set max_events_per_lease=4",
    ] {
        let mut bench = keylane();
        bench.args(["bench", "--json", "--events", "2000", "--server", setup.server.address()]);
        let output = within("the benchmark", bench.args(flags.split(' ')).output()).await.unwrap();
        assert!(output.status.success(), "{flags}: {}", text(&output.stderr));
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let acked = report["acked_by_worker"].as_array().unwrap().iter().filter_map(Value::as_u64);
        assert_eq!(acked.sum::<u64>(), 2000);
        assert!(report["events_per_second"].as_f64().unwrap() > 0.0);
        assert_eq!(report["latency_ms"]["p99"].is_f64(), flags.contains("--rate"));
    }
    assert_eq!(setup.admin.queues().all().await.unwrap().len(), 1);
}

#[tokio::test]
async fn bench_starts_a_server_when_none_is_named() {
    let output = within("the benchmark", keylane().args(["bench", "--events", "500"]).output())
        .await
        .unwrap();
    assert!(text(&output.stdout).contains("in order, none missing"), "{}", text(&output.stderr));
}

#[tokio::test]
async fn bench_fails_when_the_server_loses_events() {
    let setup = Setup::new(&[]).await;
    let mut bench = keylane();
    bench
        .args("bench --events 50 --keys 1 --handler-time 1s --server".split(' '))
        .arg(setup.server.address());
    let bench = bench.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let filled =
        async || setup.admin.queues().all().await.unwrap().into_iter().find(|it| it.pending > 0);
    let queue = eventually("the benchmark's events", filled).await;
    setup.admin.purge_queue(&queue.name).await.unwrap();
    let output = within("the benchmark", bench.wait_with_output()).await.unwrap();
    assert!(!output.status.success() && output.stdout.is_empty());
    assert!(text(&output.stderr).contains("the check failed"), "{}", text(&output.stderr));
}
