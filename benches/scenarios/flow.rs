//! Who gets what, and who waits.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use keylane::Failure;
use parking_lot::Mutex;

use crate::site::{Crew, Site, Waits, ms, sized};

const RUN: Duration = Duration::from_secs(4);

/// Three equal workers and one ten times slower, all busy.
pub async fn shares() {
    let (site, mut crew) = (Site::start().await, Crew::default());
    site.push("q", (0..200_000).map(|n| sized(n % 10_000, 128))).await;
    // A timer adds a millisecond to each.
    let counts = [1, 1, 1, 19].map(|time| {
        let count = Arc::new(AtomicU64::new(0));
        let counted = count.clone();
        site.hire(&mut crew, "q", 8, ms(time), move |_, _| {
            counted.fetch_add(1, Relaxed);
            Ok(())
        });
        count
    });
    tokio::time::sleep(RUN).await;
    crew.stop().await;
    let first = counts[0].load(Relaxed) as f64;
    println!(
        "  shares, next to the first worker's: {:.3?}",
        counts.map(|count| count.load(Relaxed) as f64 / first)
    );
}

/// Four workers at half of what they can do.
pub async fn affinity() {
    let (site, mut crew) = (Site::start().await, Crew::default());
    site.push("q", (0..20_000).map(|n| sized(n % 1000, 128))).await;
    (0..4).for_each(|_| site.hire(&mut crew, "q", 4, ms(1), |_, _| Ok(())));
    let start = Instant::now();
    site.until("q", |it| it.pending == 0).await;
    let (rate, before) =
        (10_000.0 / start.elapsed().as_secs_f64(), site.queue("q").await.counters.unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    site.push_steadily("q", rate as u32, RUN, |_| sized(random.u32(..1000), 128)).await;
    let after = site.queue("q").await.counters.unwrap();
    let kept = 1.0 - (after.moves - before.moves) as f64 / (after.leases - before.leases) as f64;
    println!(
        "  at {rate:.0} events/s, {:.2}% of leases went to the key's last worker",
        100.0 * kept
    );
    crew.stop().await;
}

/// The latency of quiet keys: alone, behind a million events that cannot move, and beside one busy key.
pub async fn nobody_waits() {
    let (site, mut crew, waits) = (Site::start().await, Crew::default(), Waits::new());
    site.create("q", &[]).await;
    let record = waits.recorder();
    site.hire(&mut crew, "q", 16, Duration::ZERO, move |event, time| match event.key() {
        "held" => Err(Failure::give_up("it always fails")),
        _ => record(event, time),
    });
    let quiet = async |what: &str| {
        site.push_steadily("q", 500, RUN, |n| waits.stamped(n)).await;
        println!("  {what}: {}", waits.report());
    };
    quiet("an idle queue").await;
    site.push("q", (0..1_000_000).map(|_| sized("held", 128))).await;
    site.push("q", (0..1_000_000).map(|_| sized("delayed", 128).delay(Duration::from_secs(3600))))
        .await;
    quiet("behind a held and a delayed lane of a million each").await;
    tokio::join!(
        quiet("beside a key with 99% of the load"),
        site.push_steadily("q", 49_500, RUN, |_| sized("hot", 128))
    );
    crew.stop().await;
}

/// Urgent events pass a backlog of a million, and a flood of them leaves the backlog its share.
pub async fn urgent() {
    let (site, mut crew, waits) = (Site::start().await, Crew::default(), Waits::new());
    site.create("q", &[("priority.urgent", "9")]).await;
    site.push("q", (0..1_000_000).map(|n| sized(n % 10_000, 128))).await;
    let handled = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
    for _ in 0..2 {
        let (record, handled) = (waits.recorder(), handled.clone());
        site.hire(&mut crew, "q", 16, ms(1), move |event, time| {
            handled[usize::from(event.event_type() == "urgent")].fetch_add(1, Relaxed);
            record(event, time)
        });
    }
    site.push_steadily("q", 500, RUN, |n| {
        waits.stamped(format!("urgent-{n}")).event_type("urgent")
    })
    .await;
    println!("  with inbox_target at 100ms, urgent events waited {}", waits.report());
    site.push(
        "q",
        (0..200_000).map(|n| sized(format!("flood-{}", n % 10_000), 128).event_type("urgent")),
    )
    .await;
    tokio::time::sleep(ms(500)).await;
    handled.iter().for_each(|count| count.store(0, Relaxed));
    tokio::time::sleep(RUN).await;
    let [low, high] = handled.each_ref().map(|count| count.load(Relaxed) as f64);
    println!(
        "  in a flood of them, with low_priority_share at 10%, the others got {:.1}%",
        100.0 * low / (low + high)
    );
    crew.stop().await;
}

/// Zipf keys, 10 ms handlers, and one event that always fails, against the best that any schedule could do.
pub async fn skewed() {
    for (workers, concurrency, events) in [(4, 8, 6000), (2, 3, 4000), (8, 1, 5000)] {
        let (site, mut crew) = (Site::start().await, Crew::default());
        let sum = |sum: &mut f64, rank| Some(std::mem::replace(sum, *sum + 1.0 / f64::from(rank)));
        let starts: Vec<f64> = (1..=1001).scan(0.0, sum).collect();
        let mut random = fastrand::Rng::with_seed(1);
        let keys = (0..events)
            .map(|_| random.f64() * starts[1000])
            .map(|pick| starts.partition_point(|it| *it <= pick));
        site.push("q", [sized("bad", 128)].into_iter().chain(keys.map(|key| sized(key, 128))))
            .await;

        let (work, start) =
            (Arc::new(Mutex::new(HashMap::<String, Duration>::new())), Instant::now());
        for _ in 0..workers {
            let work = work.clone();
            site.hire(&mut crew, "q", concurrency, ms(9), move |event, time| {
                *work.lock().entry(event.key().to_owned()).or_default() += time;
                if event.key() == "bad" { Err(Failure::new("it always fails")) } else { Ok(()) }
            });
        }
        site.until("q", |it| it.pending == 1).await;
        let took = start.elapsed();
        crew.stop().await;
        let work = work.lock();
        let (longest, spread) = (
            *work.values().max().unwrap(),
            work.values().sum::<Duration>() / (workers * concurrency) as u32,
        );
        let part = 100.0 * longest.max(spread).div_duration_f64(took);
        println!(
            "  {workers} workers of {concurrency}: {part:.1}% of the ideal ({took:.2?}; longest lane {longest:.2?}, work over handlers {spread:.2?})"
        );
    }
}

/// A queue with default settings on a server that uses nothing else, against one beside a queue that uses
/// everything, and one that has everything set and does not use it.
pub async fn plain() {
    const EVERYTHING: &[(&str, &str)] = &[
        ("priority.alarm", "9"),
        ("order", "priority"),
        ("on_overflow", "ban"),
        ("on_exhausted", "skip"),
        ("event_ttl.reading", "1h"),
        ("state_ttl", "1h"),
    ];
    let mut rates = [const { Vec::new() }; 3];
    for (_, case) in (0..7).flat_map(|round| (0..3).map(move |case| (round, (case + round) % 3))) {
        let (site, mut crew) = (Site::start().await, Crew::default());
        site.create("q", if case == 2 { EVERYTHING } else { &[] }).await;
        if case == 1 {
            site.create("other", EVERYTHING).await;
            let fancy = |n: u32| {
                sized(n, 128)
                    .event_type(["alarm", "reading"][n as usize % 2])
                    .dedup_id("x")
                    .delay(ms(n.into()))
            };
            site.push("other", (0..10_000).map(fancy)).await;
        }
        site.hire(&mut crew, "q", 16, Duration::ZERO, |_, _| Ok(()));
        let start = Instant::now();
        site.push("q", (0..1_000_000).map(|n| sized(n % 10_000, 128))).await;
        site.until("q", |it| it.pending == 0).await;
        rates[case].push(1e6 / start.elapsed().as_secs_f64());
        crew.stop().await;
    }
    let [alone, beside, set] =
        rates.map(|mut rates| *rates.select_nth_unstable_by(3, f64::total_cmp).1);
    println!(
        "  medians of 7: {alone:.0} events/s alone; {:.2} of that beside the other; {:.2} with everything set",
        beside / alone,
        set / alone
    );
}
