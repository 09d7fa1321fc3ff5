//! Tenants: their turns, weights, limits and throttles.

use std::time::Duration;

use keylane_core::balancer::{DelayScope, KeyStatus, Limit};
use keylane_core::ledger::{NotStored, TenantSetting, Time};
use keylane_core::shard::{Command, PullRequest};

use super::rig::*;
use super::timed_workers::{TimedWorker, finish_time, work};
use crate::sim::timer_model::check_windows;

/// Handles `leases` runs of at most `run` events, one after another. Returns the events of each of `tenants`.
fn shares<const N: usize>(
    rig: &mut Rig,
    leases: usize,
    run: u32,
    tenants: [&str; N],
) -> [usize; N] {
    let mut shares = [0; N];
    for _ in 0..leases {
        let lease = rig.pull_as("", 1, run).pop().unwrap();
        let tenant = keylane_core::routing::tenant(&lease.key);
        shares[tenants.iter().position(|it| *it == tenant).unwrap()] += lease.ids.len();
        rig.settle(lease.ack_all());
    }
    shares
}

/// Handles everything at once for `span`, and returns when each event was sent.
fn send_times(rig: &mut Rig, span: Duration) -> Vec<Duration> {
    let (end, mut times) = (rig.now + span, Vec::new());
    while rig.now < end {
        let mut answer = rig.begin_pull(PullRequest { max_keys: 100, wait: secs(1), ..pull("") });
        while answer.is_empty() {
            rig.pass(rig.shard.next_wake().unwrap().since(rig.now));
        }
        for lease in leases(answer) {
            times.extend(lease.ids.iter().map(|_| rig.now.since(Time::ZERO)));
            rig.settle(lease.ack_all());
        }
    }
    times
}

#[test]
fn single_event_is_among_the_next_few_beside_a_tenant_with_100_000_ready_keys() {
    let mut rig = Rig::new("");
    rig.checked = false;
    rig.push_tenant("big", 100_000, 1);
    rig.pull_as("", 50, 1);
    rig.push("{small}a:1 plain:1");
    let next: Vec<_> = rig.pull_as("", 3, 1).into_iter().map(|lease| lease.key).collect();
    assert!(next.contains(&"{small}a".into()) && next.contains(&"plain".into()), "{next:?}");
}

#[test]
fn tenants_keys_take_turns_and_its_idle_share_goes_to_the_others() {
    let mut rig = Rig::new("");
    rig.push("{a}1:1 {a}2:1 {a}3:1 {a}4:1 {b}1:1 {b}2:1");
    rig.restart();
    assert_eq!(rig.take_all(), "{a}1: 1 | {b}1: 1 | {a}2: 1 | {b}2: 1 | {a}3: 1 | {a}4: 1");
}

#[test]
fn weights_decide_the_shares_of_events_whatever_the_shape_of_the_keys() {
    for (light, heavy) in [
        ((3000, 1), (3000, 1)),
        ((5, 1000), (3000, 1)),
        ((3000, 1), (5, 3000)),
        ((1, 9000), (9, 1000)),
    ] {
        let mut rig = Rig::new("");
        rig.checked = false;
        rig.set_tenant("heavy", "weight=3");
        rig.restart();
        rig.push_tenant("light", light.0, light.1);
        rig.push_tenant("heavy", heavy.0, heavy.1);
        let [light, heavy] = shares(&mut rig, 1000, 7, ["light", "heavy"]);
        assert!((heavy as f64 / light as f64 - 3.0).abs() < 0.15, "{light} and {heavy}");
    }
}

#[test]
fn many_keys_get_no_more_than_one_plain_key() {
    let mut rig = Rig::new("");
    rig.checked = false;
    rig.push_tenant("big", 5000, 1);
    rig.push_many("plain", 5000);
    let [big, plain] = shares(&mut rig, 1000, 10, ["big", "plain"]);
    assert!(big.abs_diff(plain) <= 20, "{big} and {plain}");
}

#[test]
fn small_tenant_overtakes_an_inbox_that_a_big_one_has_filled() {
    let mut rig = Rig::new("");
    rig.push_tenant("big", 300, 1);
    let mut worker = rig.join("w", 2, 100);
    let mut inbox = std::collections::VecDeque::new();
    for step in 0..40 {
        if step == 30 {
            assert!(inbox.len() > 20, "the worker prefetches");
            rig.push("small:1");
        }
        rig.pass(ms(1));
        inbox.extend(worker.take());
        rig.report(&worker, inbox.pop_front().unwrap().ack_all());
    }
    let first: Vec<_> = inbox.iter().filter(|it| it.keep_running).map(|it| &it.key).collect();
    assert_eq!(first, ["small"]);
}

#[test]
fn concurrency_counts_a_tenants_leased_keys_and_its_plain_key() {
    let mut rig = Rig::new("concurrency_per_tenant=2");
    rig.push("a:1");
    let plain = rig.pull_one();
    rig.push("{a}1:1 {a}2:1 {b}1:1 {b}2:1 {b}3:1");
    rig.set_tenant("b", "concurrency=off");
    assert_eq!(show(&rig.pull()), "{a}1: 1 | {b}1: 1 | {b}2: 1 | {b}3: 1");
    rig.restart();
    assert_eq!(
        (show(&rig.pull()), rig.status("{a}2")),
        ("".into(), KeyStatus::Limited(Limit::TenantConcurrency))
    );
    rig.settle(plain.ack_all());
    assert_eq!(show(&rig.pull()), "{a}2: 1");
}

#[test]
fn rates_hold_in_every_window_and_are_used_also_after_an_idle_hour() {
    for setting in ["rate_per_tenant", "rate_per_queue"] {
        for rate in [0.5, 7.0, 25.0, 1000.0] {
            let mut rig = Rig::new(&format!("{setting}={rate}"));
            rig.checked = rate < 100.0;
            rig.pass(secs(3600));
            let span = Duration::from_secs_f64(200.0 / f64::min(rate, 100.0));
            rig.push_tenant("a", 10, (rate * span.as_secs_f64()) as usize / 5);
            let mut times = send_times(&mut rig, span / 2);
            rig.restart();
            times.extend(send_times(&mut rig, span / 2));
            check_windows(rate, &times).unwrap();
            assert!(
                times.len() as f64 > 0.97 * rate * span.as_secs_f64(),
                "{setting}={rate}: {}",
                times.len()
            );
        }
    }
}

#[test]
fn rate_holds_for_a_tenant_whose_keys_come_and_go_and_is_then_forgotten() {
    for key in ["{a}1", "a"] {
        let mut rig = Rig::new("rate_per_tenant=1");
        rig.push(&format!("{key}:1"));
        assert_eq!(rig.take_all(), format!("{key}: 1"));
        rig.push("{a}2:1 {b}1:1");
        assert_eq!(rig.take_all(), "{b}1: 1");
        assert_eq!(rig.status("{a}2"), KeyStatus::Limited(Limit::TenantRate));
        rig.pass(ms(1020));
        assert_eq!(rig.take_all(), "{a}2: 1");
        rig.pass(ms(1020));
        assert_eq!(rig.queue().lanes().tenants().count(), 0);
    }
}

#[test]
fn slow_read_does_not_let_sends_bunch_up() {
    for setting in ["rate_per_tenant=10", "rate_per_queue=10"] {
        let mut rig = Rig::new(setting);
        rig.push_tenant("a", 20, 1);
        rig.restart();
        rig.reads_stalled = true;
        let mut worker = rig.join("w", 20, 100);
        rig.pass(secs(1));
        rig.reads_stalled = false;
        rig.run();
        assert_eq!(worker.take().len(), 1);
    }
}

#[test]
fn limited_keys_are_not_sent_ahead_of_free_handlers() {
    let mut rig = Rig::new("rate_per_queue=100000");
    rig.push_tenant("a", 200, 1);
    let mut worker = rig.join("w", 2, 1000);
    let mut held = worker.take();
    while let Some(lease) = held.pop() {
        rig.pass(ms(1));
        rig.report(&worker, lease.ack_all());
        held.extend(worker.take());
        assert!(held.len() <= 2);
    }
    assert_eq!(rig.pending(), 0);
}

#[test]
fn paused_tenant_gives_back_its_leases_and_holds_up_nobody() {
    let mut rig = Rig::new("");
    rig.push("{a}1:1");
    let mut worker = rig.join("w", 1, 10);
    let lease = worker.take_one();
    rig.push("{a}2:1 a:1 b:1");
    rig.pause_tenant("a", true);
    rig.pass(ms(30));
    assert_eq!(worker.read().recalled, [lease.token]);
    rig.drain(&worker, lease.release(ms(0)));
    rig.restart();
    rig.pass(secs(5));
    assert_eq!(
        (rig.take_all(), rig.status("a")),
        ("b: 1".into(), KeyStatus::Limited(Limit::TenantPaused))
    );
    rig.pause_tenant("a", false);
    assert_eq!(rig.pull().len(), 3);
}

#[test]
fn throttle_stops_a_tenant_or_the_queue_through_a_restart_and_uses_no_attempt() {
    for (scope, limit, meanwhile) in [
        (DelayScope::Tenant, Limit::TenantThrottled, "b: 1"),
        (DelayScope::Queue, Limit::QueueThrottled, ""),
    ] {
        let mut rig = Rig::new("");
        rig.push("{a}1:1");
        let lease = rig.pull_one();
        rig.push("{a}2:1 b:1");
        rig.settle(lease.throttle(scope, secs(60)));
        assert_eq!(rig.take_all(), meanwhile);
        rig.restart();
        rig.pass(secs(59));
        assert_eq!((rig.take_all(), rig.status("{a}2")), ("".into(), KeyStatus::Limited(limit)));
        rig.pass(secs(1));
        let leases = rig.pull();
        assert!(leases.len() >= 2 && leases.iter().all(|lease| lease.attempt == 1));
        rig.pass(secs(3));
        assert!(rig.queue().throttles().is_empty());
    }
}

#[test]
fn resume_ends_a_throttle() {
    for (scope, resume) in [
        (DelayScope::Tenant, Command::Tenant("a".into(), vec![TenantSetting::Paused(false)])),
        (DelayScope::Queue, Command::Pause(false)),
    ] {
        let mut rig = Rig::new("");
        rig.push("{a}1:1 {a}2:1");
        let lease = rig.pull_one();
        rig.settle(lease.throttle(scope, secs(60)));
        rig.command(resume).unwrap();
        rig.restart();
        assert_eq!(rig.take_all(), "{a}1: 1 | {a}2: 1");
    }
}

#[test]
fn full_tenant_is_refused_and_the_others_are_not() {
    let mut rig = Rig::new("max_pending_per_tenant=2");
    rig.set_tenant("c", "max_pending=1");
    rig.push("a:1 {a}1:1 c:1");
    rig.restart();
    let receipt = rig.try_push(&["{a}2:1", "{b}1:1", "c:2"].map(event), None).unwrap();
    assert_eq!(receipt.not_stored, [(0, NotStored::TenantFull), (2, NotStored::TenantFull)]);
    rig.take_all();
    rig.push("{a}2:1");
    rig.take_all();
    rig.set_tenant("c", "max_pending=default");
    assert_eq!((rig.queue().lanes().count(), rig.queue().lanes().tenants().count()), (0, 0));
}

#[test]
fn invalid_tenant_setting_is_refused_with_its_cause() {
    for (setting, cause) in [
        ("weight=0", "from 1 to 1000"),
        ("concurrency=0", "at least 1"),
        ("rate=fast", "events per second"),
        ("wieght=2", "did you mean weight?"),
    ] {
        let refusal = TenantSetting::parse_all(&parse(setting)).unwrap_err();
        assert!(refusal.message.contains(cause), "{refusal}");
    }
}

#[test]
fn weights_hold_for_workers_that_prefetch_and_a_small_tenant_does_not_wait_for_their_inboxes() {
    for keys in [40, 4000] {
        let mut rig = Rig::new("");
        rig.checked = false;
        rig.set_tenant("heavy", "weight=3");
        rig.push_tenant("light", keys, 20_000 / keys);
        rig.push_tenant("heavy", keys, 20_000 / keys);
        let mut workers = ["a", "b"].map(|name| TimedWorker::join(&mut rig, name, 4, ms(2)));
        let mut pushed = Vec::new();
        for step in 0..4000 {
            if step % 100 == 50 {
                rig.push(&format!("small{step}:1"));
                pushed.push((format!("small{step}"), rig.now));
            }
            work(&mut rig, &mut workers);
        }
        let finished = || workers.iter().flat_map(|worker| &worker.finished);
        let [light, heavy] = ["{light}", "{heavy}"]
            .map(|it| finished().filter(|(key, ..)| key.starts_with(it)).count());
        assert!((heavy as f64 / light as f64 - 3.0).abs() < 0.15, "{light} and {heavy}");
        assert!(light + heavy > 15_700, "{light} and {heavy}");
        let waits: Vec<_> =
            pushed.iter().map(|(key, at)| finish_time(&workers, key).unwrap().since(*at)).collect();
        assert!(waits.iter().all(|wait| *wait <= ms(6)), "{waits:?}");
    }
}
