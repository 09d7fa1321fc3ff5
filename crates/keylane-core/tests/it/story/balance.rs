//! How keys are shared among workers: load, affinity and fairness. The handlers take simulated time.

use keylane_core::balancer::{Hello, KeyStatus};
use keylane_core::shard::{NewEvent, PullRequest};

use super::rig::*;
use super::timed_workers::*;

/// A rig that does not check the invariants, which would be too slow with this many steps.
fn large(settings: &str) -> Rig {
    let mut rig = Rig::new(settings);
    rig.checked = false;
    rig
}

fn timed_workers<const N: usize>(
    rig: &mut Rig,
    concurrency: u32,
    handler_ms: [u64; N],
) -> [TimedWorker; N] {
    std::array::from_fn(|n| {
        TimedWorker::join(rig, &format!("w{n}"), concurrency, ms(handler_ms[n]))
    })
}

fn spread(rig: &mut Rig, keys: usize, events: usize) {
    rig.push(&(0..events).map(|n| format!("k{}:{n} ", n % keys)).collect::<String>());
}

#[test]
fn shares_and_inboxes_follow_each_workers_pace() {
    let mut rig = large("");
    spread(&mut rig, 500, 10_000);
    let mut timed_workers = timed_workers(&mut rig, 2, [2, 2, 20]);
    (0..2000).for_each(|_| work(&mut rig, &mut timed_workers));
    let [first, second, slow] = timed_workers.each_ref().map(|hand| hand.finished.len() as f64);
    assert!(
        (first / second - 1.0).abs() < 0.05 && (first / slow - 10.0).abs() < 1.0,
        "{first} {second} {slow}"
    );
    let inboxes = timed_workers.each_ref().map(TimedWorker::inbox);
    assert!((80..=120).contains(&inboxes[0]) && (8..=12).contains(&inboxes[2]), "{inboxes:?}");
}

#[test]
fn at_half_load_keys_stay_with_their_worker_and_shares_are_even() {
    let mut rig = large("");
    let mut timed_workers = timed_workers(&mut rig, 1, [1; 4]);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        rig.push(&format!("k{}:x k{}:x", random.u32(..200), random.u32(..200)));
        work(&mut rig, &mut timed_workers);
    }
    let counters = rig.counters();
    assert!(counters.moves * 100 < counters.leases, "{counters:?}");
    let shares = timed_workers.each_ref().map(|hand| hand.finished.len());
    assert!(shares.iter().max().unwrap() * 10 < shares.iter().min().unwrap() * 12, "{shares:?}");
}

#[test]
fn assignment_is_dropped_when_its_key_has_been_idle() {
    let mut rig = Rig::new("affinity_idle=5s");
    let mut timed_workers = timed_workers(&mut rig, 1, [1]);
    rig.push("a:1");
    (0..3).for_each(|_| work(&mut rig, &mut timed_workers));
    rig.pass(secs(4));
    assert_eq!(rig.owner("a").as_deref(), Some("w0"));
    rig.pass(secs(2));
    assert_eq!((rig.owner("a"), rig.queue().lanes().count()), (None, 0));
}

#[test]
fn assignments_choose_among_open_pulls_and_never_make_a_key_wait() {
    let mut rig = Rig::new("on_overflow=defer");
    rig.push("a:1");
    let lease = rig.pull_as("owner", 1, 1).remove(0);
    rig.settle(lease.ack(1));
    let [other, owner] =
        ["other", "owner"].map(|name| rig.begin_pull(PullRequest { wait: secs(9), ..pull(name) }));
    rig.push("a:2");
    rig.settle(leases(owner)[0].ack(1));
    rig.push("a:3");
    rig.settle(leases(other)[0].ack(1));
    rig.push("a:4");
    rig.pull_one();
    assert_eq!(rig.owner("a"), None);
}

#[test]
fn worker_that_hangs_delays_only_the_key_that_it_has_started() {
    let mut rig = large("");
    let mut timed_workers = timed_workers(&mut rig, 1, [1, 1]);
    spread(&mut rig, 40, 400);
    (0..300).for_each(|_| work(&mut rig, &mut timed_workers));
    timed_workers[0].handler_time = secs(20);
    spread(&mut rig, 40, 40);
    (0..200).for_each(|_| work(&mut rig, &mut timed_workers));
    assert_eq!((rig.pending(), rig.counters().lost), (1, 0));
}

#[test]
fn lease_that_is_asked_back_and_not_given_stays_until_it_expires() {
    let mut rig = Rig::new("lease_timeout=2s");
    let mut deaf = rig.join("deaf", 1, 10);
    rig.push("warm-up:1");
    let warm_up = deaf.take_one();
    rig.report(&deaf, warm_up.ack(1));
    rig.push("a:1 b:1");
    let mut idle = rig.join("idle", 2, 10);
    rig.pass(secs(1));
    assert!(!deaf.read().recalled.is_empty() && idle.take().is_empty());
    rig.pass(ms(1100));
    assert_eq!(show(&idle.take()), "a: 1 | b: 1");
}

#[test]
fn waiting_behind_a_slow_handler_does_not_count_against_handler_timeout() {
    let mut rig = large("handler_timeout=1s max_attempts=1");
    let mut timed_workers = timed_workers(&mut rig, 1, [1]);
    spread(&mut rig, 5, 50);
    (0..100).for_each(|_| work(&mut rig, &mut timed_workers));
    timed_workers[0].handler_time = ms(400);
    spread(&mut rig, 5, 5);
    (0..2100).for_each(|_| work(&mut rig, &mut timed_workers));
    assert_eq!((rig.pending(), rig.counters().nacked), (0, 0));
}

#[test]
fn key_behind_a_deep_lane_that_cannot_move_is_delivered_at_once() {
    for status in [KeyStatus::Held, KeyStatus::Delayed, KeyStatus::Leased] {
        let mut rig = large("");
        let delay = secs(u64::from(status == KeyStatus::Delayed) * 60);
        rig.try_push(&[NewEvent { delay, ..event("a:first") }], None).unwrap();
        if status != KeyStatus::Delayed {
            let lease = rig.pull_one();
            rig.settle(if status == KeyStatus::Held { lease.give_up() } else { lease.renew() });
        }
        // The benchmarks do this with a million.
        rig.push_many("a", 50_000);
        rig.push("b:1");
        assert_eq!((show(&rig.pull()).as_str(), rig.status("a")), ("b: 1", status));
    }
}

#[test]
fn key_with_nearly_all_the_load_does_not_slow_the_others() {
    for concurrency in [1, 4] {
        let mut rig = large("");
        let mut timed_workers = timed_workers(&mut rig, concurrency, [1]);
        for round in 0..20 {
            rig.push_many("hot", 99);
            let (key, pushed) = (format!("cold{round}"), rig.now);
            rig.push(&format!("{key}:1"));
            (0..50).for_each(|_| work(&mut rig, &mut timed_workers));
            let waited = finish_time(&timed_workers, &key).map(|at| at.since(pushed));
            assert!(
                waited.is_some_and(|waited| waited <= ms(5)),
                "{key} waited {waited:?} with {concurrency} handlers"
            );
        }
    }
}

#[test]
fn skewed_keys_finish_close_to_the_ideal_schedule() {
    fn run<const N: usize>(concurrency: u32, exponent: f64) {
        let mut rig = large("");
        let depths: Vec<_> = (1..=300)
            .map(|rank| (400.0 / f64::from(rank).powf(exponent)).ceil() as usize)
            .collect();
        let mut events: Vec<_> = depths
            .iter()
            .enumerate()
            .flat_map(|(key, depth)| vec![format!("k{key}:x "); *depth])
            .collect();
        fastrand::Rng::with_seed(2).shuffle(&mut events);
        rig.push(&format!("bad:fails {}", events.concat()));
        let (start, mut timed_workers) = (rig.now, timed_workers(&mut rig, concurrency, [10; N]));
        while rig.pending() > 1 {
            work(&mut rig, &mut timed_workers);
        }
        let ideal = 10 * depths[0].max(events.len() / (N * concurrency as usize));
        let took = rig.now.since(start).as_millis() as usize;
        assert!(
            took * 95 <= ideal * 100,
            "{N} workers of {concurrency}, exponent {exponent}: {took} ms, ideal {ideal} ms"
        );
    }
    run::<4>(8, 1.0);
    run::<2>(3, 1.0);
    run::<8>(1, 1.0);
    run::<4>(4, 0.7);
}

#[test]
fn urgent_events_pass_a_backlog_within_twice_the_inbox_target() {
    let mut rig = large("priority.urgent=9");
    spread(&mut rig, 2000, 20_000);
    let mut timed_workers = timed_workers(&mut rig, 2, [2, 2]);
    for round in 0..10 {
        let (key, pushed) = (format!("urgent{round}"), rig.now);
        rig.push(&format!("{key}:1:urgent"));
        (0..200).for_each(|_| work(&mut rig, &mut timed_workers));
        assert!(finish_time(&timed_workers, &key).is_some_and(|at| at.since(pushed) <= ms(200)));
    }
}

/// Whether a key that is pushed while the hot ones are being handled is finished within `inbox_target`.
fn cold_key_is_served(rig: &mut Rig, timed_workers: &mut [TimedWorker]) -> bool {
    (0..300).for_each(|_| work(rig, timed_workers));
    rig.push("cold:1");
    (0..100).for_each(|_| work(rig, timed_workers));
    finish_time(timed_workers, "cold").is_some()
}

#[test]
fn deep_lane_leaves_credit_for_the_free_handlers() {
    let mut rig = large("");
    rig.push_many("hot", 1000);
    let hello = Hello {
        name: "w".into(),
        concurrency: 4,
        max_inbox: 8,
        min_priority: 0,
        ..Hello::default()
    };
    let mut timed_workers = [TimedWorker::join_with(&mut rig, hello, ms(1))];
    assert!(cold_key_is_served(&mut rig, &mut timed_workers));
}

#[test]
fn deep_lane_starts_with_all_the_credit_that_is_spare() {
    let mut rig = large("");
    rig.push_many("hot", 2000);
    let (mut worker, mut longest) = (rig.join("w", 2, 6), 0);
    for _ in 0..200 {
        rig.pass(ms(1));
        let runs = worker.take();
        let starts = runs.iter().filter(|run| run.keep_running && run.follows.is_none());
        longest = starts.map(|run| run.ids.len()).fold(longest, usize::max);
        rig.at_once(|rig| runs.iter().for_each(|run| rig.report(&worker, run.ack_all())));
    }
    assert_eq!(longest, 6 - 2);
}

#[test]
fn deep_lanes_get_half_of_only_the_handlers_that_take_any_key() {
    let mut rig = large("");
    rig.push_many("hot", 1000);
    rig.push_many("hotter", 1000);
    let hello = Hello {
        name: "urgent".into(),
        concurrency: 8,
        max_inbox: 8,
        min_priority: 9,
        ..Hello::default()
    };
    let mut timed_workers = [
        TimedWorker::join(&mut rig, "w", 2, ms(1)),
        TimedWorker::join_with(&mut rig, hello, ms(1)),
    ];
    assert!(cold_key_is_served(&mut rig, &mut timed_workers));
}

#[test]
fn deep_lane_does_not_keep_an_inbox_from_draining_for_a_suspect() {
    let mut rig = large("lease_timeout=1s retry_min=0s");
    rig.push("suspect:1");
    for _ in 0..2 {
        rig.pull_one();
        rig.pass(ms(1100));
    }
    let lease = rig.pull_one();
    rig.settle(lease.release(ms(150)));
    rig.push_many("hot", 1000);
    let mut timed_workers = timed_workers(&mut rig, 4, [1]);
    assert!(
        cold_key_is_served(&mut rig, &mut timed_workers)
            && finish_time(&timed_workers, "suspect").is_some()
    );
}

#[test]
fn deep_lane_keeps_its_handler_although_its_worker_had_other_keys_first() {
    let mut rig = large("");
    spread(&mut rig, 1000, 2000);
    let mut timed_workers = timed_workers(&mut rig, 1, [10; 4]);
    (0..300).for_each(|_| work(&mut rig, &mut timed_workers));
    rig.push_many("deep", 1000);
    (0..300).for_each(|_| work(&mut rig, &mut timed_workers));
    let finished = |timed_workers: &[TimedWorker]| {
        timed_workers.iter().flat_map(|it| &it.finished).filter(|it| it.0 == "deep").count()
    };
    let before = finished(&timed_workers);
    // Each record takes a few milliseconds to become durable, so a lease that ends leaves a gap.
    for step in 0..2000 {
        rig.disk_stalled = step % 4 != 0;
        rig.run();
        work(&mut rig, &mut timed_workers);
    }
    assert!(finished(&timed_workers) - before >= 198, "{}", finished(&timed_workers) - before);
}
