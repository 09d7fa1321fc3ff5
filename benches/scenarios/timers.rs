//! What timers cost while they wait, and how punctually they fire.

use std::time::{Duration, SystemTime};

use keylane::Timer;

use crate::site::{Crew, Site, Waits, ms, processor_time, sized};

const IDLE: Duration = Duration::from_secs(10);

/// Ten million timers wait for days, while others fire at 500 a second. A key and a name have 16 bytes together.
pub async fn pending_timers() {
    const TIMERS: u64 = 10_000_000;
    let (site, mut crew, waits) =
        (Site::start_with(&["--cache-size", "16MiB"]).await, Crew::default(), Waits::new());
    site.create("q", &[]).await;
    site.hire(&mut crew, "q", 16, Duration::ZERO, waits.recorder());
    let idle = async || {
        let before = processor_time(&site.server);
        tokio::time::sleep(IDLE).await;
        100.0 * (processor_time(&site.server) - before).as_secs_f64() / IDLE.as_secs_f64()
    };
    let (idle_before, before) = (idle().await, site.memory("VmRSS"));
    let mut random = fastrand::Rng::with_seed(1);
    let timer = |n| {
        let timer =
            Timer::after(Duration::from_secs(random.u64(86_400..3 * 86_400))).name("remind");
        sized(format!("{n:010}"), 32).timer(timer)
    };
    site.push("q", (0..TIMERS).map(timer)).await;
    // The last checkpoint is written, and the allocator returns what it has freed.
    idle().await;
    let (idle, bytes) = (idle().await, (site.memory("VmRSS") - before) << 20);
    println!("  {} bytes each, with its key and name", bytes / TIMERS);
    println!("  while they wait: {idle:.1}% of a core, and {idle_before:.1}% without them");

    let wait = ms(1000);
    let timer =
        |n| waits.stamped_for(wait, n).timer(Timer::at(SystemTime::now() + wait).name("soon"));
    site.push_steadily("q", 500, 8 * wait, timer).await;
    site.until("q", |it| it.timers == TIMERS && it.pending == 0).await;
    println!("  from the due time to the handler: {}", waits.report());
    crew.stop().await;
}

/// The wait of other keys while a million timers are due at once.
pub async fn timer_flood() {
    let (site, mut crew, waits) = (Site::start().await, Crew::default(), Waits::new());
    let due = SystemTime::now() + Duration::from_secs(10);
    site.push("q", (0..1_000_000).map(|n| sized(n, 128).timer(Timer::at(due)))).await;
    site.hire(&mut crew, "q", 16, Duration::ZERO, waits.recorder());
    let others = |n| waits.stamped(format!("other{n}"));
    site.push_steadily("q", 500, due.duration_since(SystemTime::now()).unwrap(), others).await;
    println!("  before: {}", waits.report());
    while site.queue("q").await.timers > 0 {
        site.push_steadily("q", 500, ms(500), others).await;
    }
    println!("  while they fire, which takes {:.1?}: {}", due.elapsed().unwrap(), waits.report());
    crew.stop().await;
}
