//! What growing a queue costs: how long it takes, how long keys pause, and how much memory it needs.
//!
//! `KEYLANE_EVENTS` sets the size of the backlog.

use std::time::{Duration, Instant};

use keylane::Event;

use crate::site::{Crew, Site, Waits, ms, sized};

const QUEUE: &str = "q";
/// The keys that are served, and their events per second.
const LIVE_KEYS: u32 = 1000;
const RATE: u32 = 5000;

/// A backlog that no worker takes grows from 1 to 4 to 16 shards, beside keys that are served.
pub async fn growth() {
    let events = std::env::var("KEYLANE_EVENTS").map_or(10_000_000, |it| it.parse().unwrap());
    for keys in [10_000, events] {
        println!("  {events} events of {keys} keys");
        measure(events, keys).await;
    }
}

async fn measure(events: u64, keys: u64) {
    let (site, mut crew, waits) = (Site::start().await, Crew::default(), Waits::new());
    site.create(QUEUE, &[]).await;
    let late = |at| sized(format!("b{}", at % keys), 128).delay(Duration::from_secs(3600));
    site.push(QUEUE, (0..events).map(late)).await;
    // By then the bodies have left the cache.
    tokio::time::sleep(Duration::from_secs(35)).await;
    site.hire(&mut crew, QUEUE, 16, Duration::ZERO, waits.recorder());

    let stamped = |at| -> Event { waits.stamped(at % LIVE_KEYS) };
    let load = site.push_steadily(QUEUE, RATE, Duration::MAX, stamped);
    let steps = async {
        tokio::time::sleep(Duration::from_secs(5)).await;
        let before = site.memory("VmRSS");
        println!("    1 shard: {before} MiB, waits {}", waits.report());
        for shards in ["4", "16"] {
            let (start, mut peak) = (Instant::now(), 0);
            site.client.admin().update_queue(QUEUE, &[("shards", shards)]).await.unwrap();
            while site.queue(QUEUE).await.growth.is_some() {
                peak = site.memory("VmRSS").max(peak);
                tokio::time::sleep(ms(100)).await;
            }
            let time = start.elapsed();
            tokio::time::sleep(Duration::from_secs(3)).await;
            let ratio = peak as f64 / before as f64;
            println!(
                "    to {shards} in {time:.1?}: at most {peak} MiB ({ratio:.2}), waits {}",
                waits.report()
            );
        }
    };
    tokio::select! {
        () = load => unreachable!("it never ends"),
        () = steps => {}
    }
    site.until(QUEUE, |queue| queue.pending == events).await;
    crew.stop().await;
}
