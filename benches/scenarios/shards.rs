//! What shards cost, busy and idle, and what a crowd of clients or of queues does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use keylane::Client;
use tokio::task::JoinSet;

use crate::site::{Crew, Site, median, ms, processor_time, sized};
use crate::support::{Process, keylane};

fn count(process: &Process, what: &str) -> usize {
    std::fs::read_dir(format!("/proc/{}/{what}", process.pid())).unwrap().count()
}

/// `keylane bench` against a server of its own, five times for each count, in turns.
pub async fn shard_rate() {
    const EVENTS: u32 = 2_000_000;
    let counts = [1, 4, 16];
    let mut runs = vec![(Vec::new(), Vec::new()); counts.len()];
    for _ in 0..5 {
        for (shards, (rates, costs)) in counts.iter().zip(&mut runs) {
            let site = Site::start().await;
            site.create("pool", &[("shards", &shards.to_string())]).await;
            let before = processor_time(&site.server);
            let mut bench = keylane();
            bench.args(["bench", "--json", "--server", site.server.address()]);
            bench.args(["--events", &EVENTS.to_string(), "--set", &format!("shards={shards}")]);
            let output = bench.output().await.unwrap();
            assert!(output.status.success(), "{output:?}");
            let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
            rates.push(report["events_per_second"].as_f64().unwrap());
            costs.push(
                (processor_time(&site.server) - before).as_secs_f64() * 1e6 / f64::from(EVENTS),
            );
        }
    }
    let medians: Vec<_> =
        runs.into_iter().map(|(rates, costs)| (median(rates), median(costs))).collect();
    for (shards, (rate, cost)) in counts.iter().zip(&medians) {
        let (speed, dearness) = (rate / medians[0].0, cost / medians[0].1);
        println!(
            "  {shards} shards: {rate:.0} events/s ({speed:.2}), {cost:.2} µs of the server each ({dearness:.2})"
        );
    }
}

pub async fn idle_shards() {
    for shards in ["1", "64"] {
        let site = Site::start().await;
        site.create("idle", &[("shards", shards)]).await;
        site.push("idle", (0..1000).map(|key| sized(key, 128))).await;
        site.drain("idle").await;
        tokio::time::sleep(ms(8000)).await;
        let (before, start) = (processor_time(&site.server), Instant::now());
        tokio::time::sleep(ms(8000)).await;
        let share = (processor_time(&site.server) - before).div_duration_f64(start.elapsed());
        println!(
            "  {shards} shards: {:.2}% of a core, {} MiB, {} threads, {} files",
            100.0 * share,
            site.memory("VmRSS"),
            count(&site.server, "task"),
            count(&site.server, "fd"),
        );
    }
}

pub async fn many_queues() {
    let server = Process::start_with(&["--log-level", "warn", "--shard-pool", "4"]).await;
    let site = Site { client: Client::connect(server.address()).await.unwrap(), server };
    for queues in [0..10, 10..10_000] {
        let (end, channel) = (queues.end, site.server.channel().await);
        let push = async |queue| {
            crate::support::calls::push(&channel, &format!("q{queue}"), &["a"]).await.unwrap()
        };
        stream::iter(queues).for_each_concurrent(32, push).await;
        let (threads, files) = (count(&site.server, "task"), count(&site.server, "fd"));
        println!("  {end} queues: {threads} threads, {files} files, {} MiB", site.memory("VmRSS"));
    }
}

/// Each worker can handle ten events a second, and each producer waits for every confirmation.
pub async fn crowd() {
    const CLIENTS: usize = 1000;
    const SPAN: Duration = Duration::from_secs(15);
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    for shards in ["1", "8"] {
        let (site, mut crew) = (Site::start().await, Crew::default());
        site.create("crowd", &[("shards", shards)]).await;
        let before = site.memory("VmRSS");
        let handled: Vec<Arc<AtomicU64>> = (0..CLIENTS).map(|_| Arc::default()).collect();
        for count in handled.clone() {
            site.hire(&mut crew, "crowd", 1, ms(100), move |_, _| {
                Ok(_ = count.fetch_add(1, Relaxed))
            });
        }
        site.until("crowd", |queue| queue.workers as usize == CLIENTS).await;
        let each = (site.memory("VmRSS") - before) * 1024 / CLIENTS as u64;

        let (mut producers, start) = (JoinSet::new(), Instant::now());
        for _ in 0..CLIENTS {
            let producer = site.client.producer("crowd").build();
            producers.spawn(async move {
                let mut pushed = 0;
                while start.elapsed() < SPAN {
                    let event = sized(fastrand::u32(..100_000), 128);
                    producer.send(event).await.unwrap().await.unwrap();
                    pushed += 1;
                    tokio::time::sleep(ms(fastrand::u64(40..80))).await;
                }
                pushed
            });
        }
        let pushed = producers.join_all().await;
        let handled: Vec<_> = handled.iter().map(|count| count.load(Relaxed)).collect();
        println!(
            "  {shards} shards: {each} KiB for each idle worker, {} MiB in all",
            site.memory("VmRSS")
        );
        for (who, mut counts) in [("producers", pushed), ("workers", handled)] {
            counts.sort_unstable();
            let [least, middle, most] = [0, CLIENTS / 2, CLIENTS - 1].map(|at| counts[at]);
            println!("    {CLIENTS} {who}: from {least} to {most} events each, median {middle}");
        }
        crew.stop().await;
    }
}
