//! How tenants share the workers, and how closely limits are kept.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::site::{Crew, Site, Waits, ms, processor_time, sized};

const RUN: Duration = Duration::from_secs(4);
const HANDLERS: usize = 16;

/// The wait of a small tenant beside a big one, which has a busy key for each handler or 100,000 of them.
pub async fn noisy_tenant() {
    for shards in ["1", "8"] {
        for keys in [HANDLERS, 100_000] {
            let (site, mut crew, waits) = (Site::start().await, Crew::default(), Waits::new());
            site.create("q", &[("shards", shards)]).await;
            site.push("q", (0..200_000).map(|n| sized(format!("{{big}}{}", n % keys), 128))).await;
            site.hire(&mut crew, "q", HANDLERS, ms(1), waits.recorder());
            site.until("q", |it| it.pending < 195_000).await;
            site.push_steadily("q", 200, RUN, |n| waits.stamped(format!("{{small}}{n}"))).await;
            println!("  {shards} shards, beside {keys} busy keys: {}", waits.report());
            crew.stop().await;
        }
    }
}

/// The shares of two busy tenants with the weights 1 and 3. With eight shards, they are on different ones.
pub async fn weights() {
    for (shards, keys) in [("1", 100), ("1", 1000), ("1", 100_000), ("8", 100), ("8", 100_000)] {
        let (site, mut crew) = (Site::start().await, Crew::default());
        site.create("q", &[("shards", shards)]).await;
        site.client.admin().update_tenant("q", "b", &[("weight", "3")]).await.unwrap();
        let key = |n: usize| format!("{{{}}}{}", ["a", "b"][n % 2], n / 2 % keys);
        site.push("q", (0..400_000).map(|n| sized(key(n), 128))).await;
        let counts = Arc::new([0, 0].map(AtomicU64::new));
        for _ in 0..2 {
            let counts = counts.clone();
            site.hire(&mut crew, "q", HANDLERS / 2, ms(1), move |event, _| {
                counts[usize::from(event.key().starts_with("{b}"))].fetch_add(1, Relaxed);
                Ok(())
            });
        }
        tokio::time::sleep(RUN).await;
        let [light, heavy] = [0, 1].map(|at| counts[at].load(Relaxed) as f64);
        println!(
            "  {shards} shards, {keys} keys each: 1 to {:.3}, at {:.0} events/s",
            heavy / light,
            (light + heavy) / RUN.as_secs_f64()
        );
        crew.stop().await;
    }
}

/// When handlers start under a rate limit, with four workers. Nine in ten events belong to one tenant, and so to one
/// shard.
pub async fn rate_limits() {
    for (setting, shards) in
        [("rate_per_tenant", "1"), ("rate_per_queue", "1"), ("rate_per_queue", "8")]
    {
        for rate in [10, 200, 10_000] {
            let (site, mut crew) = (Site::start().await, Crew::default());
            site.create("q", &[("shards", shards), (setting, &rate.to_string())]).await;
            let key = |n: usize| match n % 10 {
                0 if setting == "rate_per_queue" => n.to_string(),
                _ => format!("{{hot}}{}", n % 100),
            };
            site.push("q", (0..8 * rate).map(|n| sized(key(n), 128))).await;
            let (epoch, starts) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
            for _ in 0..4 {
                let starts = starts.clone();
                site.hire(&mut crew, "q", 4, Duration::ZERO, move |_, _| {
                    starts.lock().push(epoch.elapsed().as_secs_f64());
                    Ok(())
                });
            }
            tokio::time::sleep(RUN).await;
            crew.stop().await;
            let (mut starts, rate) = (std::mem::take(&mut *starts.lock()), rate as f64);
            starts.sort_by(f64::total_cmp);
            let (mut lowest, mut burst) = (f64::MAX, 0.0f64);
            for (earlier, time) in starts.iter().enumerate() {
                lowest = lowest.min(earlier as f64 - rate * time);
                burst = burst.max(earlier as f64 - rate * time - lowest + 1.0);
            }
            // The first tenth is left out, because it begins with the burst.
            let steady = &starts[starts.len() / 10..];
            let used = (steady.len() - 1) as f64 / (steady[steady.len() - 1] - steady[0]) / rate;
            println!(
                "  {setting}={rate}, {shards} shards: {:.1}% used, largest burst {burst:.2} of {} allowed",
                100.0 * used,
                (rate / 10.0).max(1.0)
            );
        }
    }
}

/// The server's processor time for an event, with a million keys in ten tenants and in a million.
pub async fn many_tenants() {
    for tenants in [10, 1_000_000, 10, 1_000_000] {
        let site = Site::start().await;
        let key = |n: usize| format!("{{{:06}}}{:06}", n % tenants, n % 1_000_000);
        site.push("q", (0..4_000_000).map(|n| sized(key(n), 128))).await;
        let rate = site.drain("q").await;
        let time = processor_time(&site.server) / 4_000_000;
        println!(
            "  {tenants} tenants: {time:.2?} to push and deliver an event, drained at {rate:.0}/s, peak {} MiB",
            site.memory("VmHWM")
        );
    }
}
