//! The Prometheus metrics.
//!
//! Queues are asked for their figures at each scrape, so deliveries cost nothing extra, and a deleted queue's series
//! disappear with it. No label holds a worker or anything else that is unbounded, and only the largest tenants have
//! series.

use std::sync::atomic::Ordering::Relaxed;

use metrics::{counter, describe_counter, describe_gauge, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;

use super::Shared;
use crate::{
    history::History,
    proto::{Queue, QueueCounters, Tenant},
    raft::Leader,
    wire::field::seconds,
};

/// A name, its help text, and how to read it.
type Figure<T, V> = (&'static str, &'static str, fn(&T) -> V);

#[rustfmt::skip]
const GAUGES: &[Figure<Queue, f64>] = &[
    ("keylane_pending_events", "Unfinished events, leased ones included.", |q| q.pending as f64),
    ("keylane_in_flight_events", "Events that SQS consumers have received and not deleted.", |q| q.in_flight as f64),
    ("keylane_delayed_events", "Events that are not due yet.", |q| q.delayed as f64),
    ("keylane_timers", "Timers that have not fired.", |q| q.timers as f64),
    ("keylane_schedules", "Schedules.", |q| q.schedules as f64),
    ("keylane_tenants", "Tenants that the server keeps track of.", |q| q.tenants as f64),
    ("keylane_outbox_events", "Emitted and fanned-out events that have not reached their queues.", |q| q.outbox as f64),
    ("keylane_outbox_oldest_age_seconds", "How long the oldest of those has waited.", |q| q.targets.iter().map(|it| seconds(it.oldest_age)).fold(0., f64::max)),
    ("keylane_stored_bytes", "The size of unfinished events, timers, dead letters and the outbox.", |q| q.bytes as f64),
    ("keylane_dead_letters", "Dead letters.", |q| q.dead as f64),
    ("keylane_pending_keys", "Keys with unfinished events.", |q| q.keys as f64),
    ("keylane_ready_keys", "Keys that wait only for a worker. None while paused.", |q| q.ready_keys as f64),
    ("keylane_leased_keys", "Keys that a worker holds.", |q| q.leased_keys as f64),
    ("keylane_held_keys", "Keys that have stopped at an event.", |q| q.held_keys as f64),
    ("keylane_held_events", "The unfinished events of held keys.", |q| q.held_events as f64),
    ("keylane_workers", "Connected workers.", |q| q.workers.into()),
    ("keylane_unavailable_shards", "Shards that did not answer, and are missing from these figures.", |q| q.unavailable_shards.into()),
    ("keylane_growth_remaining_ratio", "While the queue gets more shards, the share of the move that is left. Otherwise 0.", |q| q.growth.as_ref().map_or(0.0, |it| f64::from(100 - it.percent.min(99)) / 100.0)),
    ("keylane_paused", "1 while deliveries are paused.", |q| q.paused.into()),
    ("keylane_oldest_age_seconds", "How long the oldest unfinished event or timer has been due.", |q| seconds(q.oldest_age)),
];

#[rustfmt::skip]
const COUNTERS: &[Figure<QueueCounters, u64>] = &[
    ("keylane_pushed_events_total", "Events stored.", |c| c.pushed),
    ("keylane_duplicate_events_total", "Events dropped as duplicates.", |c| c.duplicates),
    ("keylane_refused_events_total", "Events refused.", |c| c.refused),
    ("keylane_delivered_events_total", "Events sent to workers, repeats included.", |c| c.delivered),
    ("keylane_acked_events_total", "Events finished.", |c| c.acked),
    ("keylane_nacked_events_total", "Failed attempts.", |c| c.nacked),
    ("keylane_dead_lettered_events_total", "Events sent to the dead letters.", |c| c.dead_lettered),
    ("keylane_fired_events_total", "Events that timers and schedules added to their lanes.", |c| c.fired),
    ("keylane_superseded_events_total", "Events that keep=latest removed.", |c| c.superseded),
    ("keylane_throttles_total", "Times that a handler throttled its tenant or queue.", |c| c.throttles),
    ("keylane_emitted_events_total", "Events that acks and fan_out put in the outbox.", |c| c.emitted),
    ("keylane_forwarded_events_total", "Events that left the outbox for their queues.", |c| c.forwarded),
    ("keylane_leases_total", "Leases granted.", |c| c.leases),
    ("keylane_lost_leases_total", "Leases that expired or whose worker died.", |c| c.lost),
    ("keylane_moves_total", "Leases that went to another worker than the key's own.", |c| c.moves),
    ("keylane_sweep_wakes_total", "Lanes found standing without cause. Any is a bug.", |c| c.sweep_wakes),
];

#[rustfmt::skip]
const TENANT_GAUGES: &[Figure<Tenant, f64>] = &[
    ("keylane_tenant_pending_events", "A large tenant's unfinished events.", |t| t.pending as f64),
    ("keylane_tenant_leased_keys", "Its keys that count toward its concurrency.", |t| t.leased_keys as f64),
    ("keylane_tenant_oldest_age_seconds", "How long its oldest unfinished event has been due.", |t| seconds(t.oldest_age)),
    ("keylane_tenant_delivery_rate", "Events per second that it was sent lately.", |t| t.delivery_rate()),
    ("keylane_tenant_limited", "1 while it is paused, throttled or at a limit of its own.", |t| (t.limit != 0).into()),
];

/// Each of `tenants` comes with the name of its queue.
pub(super) fn render(server: &Shared, queues: &[Queue], tenants: &[(String, Tenant)]) -> String {
    let now = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&now, || {
        record_server(server);
        for &(name, help, read) in GAUGES {
            describe_gauge!(name, help);
            queues.iter().for_each(|q| gauge!(name, "queue" => q.name.clone()).set(read(q)));
        }
        for &(name, help, read) in TENANT_GAUGES {
            describe_gauge!(name, help);
            for (queue, tenant) in tenants {
                gauge!(name, "queue" => queue.clone(), "tenant" => label(&tenant.name))
                    .set(read(tenant));
            }
        }
        for &(name, help, read) in COUNTERS {
            describe_counter!(name, help);
            for queue in queues {
                let value = read(&queue.counters.unwrap_or_default());
                counter!(name, "queue" => queue.name.clone()).absolute(value);
            }
        }
    });
    now.handle().render() + &server.calls.render()
}

/// Percent-encodes what a label cannot hold unambiguously.
fn label(name: &str) -> String {
    let mut label = String::new();
    for character in name.chars() {
        match character {
            '%' | '\\' | '"' | '\0'..='\x1f' | '\x7f' => {
                label += &format!("%{:02X}", u32::from(character))
            }
            _ => label.push(character),
        }
    }
    label
}

fn record_server(server: &Shared) {
    let (node, pool) = (server.status.borrow().clone(), server.broker.shards().pool_statuses());
    let (slots, replies) = (&server.slots, &server.replies.budget);
    let led = || pool.iter().filter(|it| it.leader == Leader::Here);
    let disk_full = pool.iter().chain([&node]).any(|it| it.disk_full);
    let gauges = [
        (
            "keylane_ready",
            "1 while the server can serve a new client.",
            server.accepts_clients().into(),
        ),
        ("keylane_disk_full", "1 while pushes are refused for disk space.", disk_full.into()),
        ("keylane_leader", "1 while this node leads.", (node.leader == Leader::Here).into()),
        ("keylane_term", "Rises with each election.", node.term as usize),
        ("keylane_members", "The cluster's voters and learners.", node.members),
        ("keylane_members_in_sync", "On the leader, the voters that are in sync.", node.in_sync),
        ("keylane_shards_held", "Shards of the pool that it has a replica of.", pool.len()),
        ("keylane_shards_led", "Shards of the pool that it leads.", led().count()),
        (
            "keylane_shards_out_of_sync",
            "Of those, the ones with a replica that is not in sync.",
            led().filter(|it| it.in_sync < it.members).count(),
        ),
        (
            "keylane_quiet_replicas",
            "Replicas on this node whose shard is idle, and shares the node's heartbeat.",
            pool.iter().chain([&node]).filter(|it| it.quiet).count(),
        ),
        (
            "keylane_rolled_back_replicas",
            "Replicas on this node that were rolled back to an old copy, and have not caught up.",
            pool.iter().chain([&node]).filter(|it| it.rolled_back).count(),
        ),
        (
            "keylane_diverged_replicas",
            "Replicas on other nodes that have confirmed changes which the cluster has lost.",
            pool.iter().chain([&node]).map(|it| it.diverged).sum(),
        ),
        ("keylane_connections", "Open connections to the APIs.", slots.open()),
        ("keylane_busy_connections", "Of those, the ones that push or work.", slots.busy()),
        ("keylane_max_connections", "The most that may push or work.", slots.limit),
        ("keylane_unread_bytes", "Replies that clients have not read.", replies.used()),
        ("keylane_max_unread_bytes", "Beyond this, nothing is leased.", replies.limit()),
    ];
    for (name, help, value) in gauges {
        describe_gauge!(name, help);
        gauge!(name).set(value as f64);
    }
    let counters = &slots.counters;
    describe_counter!("keylane_connections_refused_total", "Refusals at --max-connections.");
    counter!("keylane_connections_refused_total").absolute(counters.refused.load(Relaxed));
    describe_counter!("keylane_connections_closed_total", "Connections closed to make room.");
    for (reason, count) in [("idle", &counters.closed_idle), ("unread", &counters.closed_unread)] {
        counter!("keylane_connections_closed_total", "reason" => reason)
            .absolute(count.load(Relaxed));
    }
    describe_gauge!("keylane_build_info", "Always 1.");
    gauge!("keylane_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
    describe_counter!("keylane_history_dropped_total", "History entries that were not kept.");
    counter!("keylane_history_dropped_total")
        .absolute(server.history.as_ref().map_or(0, History::dropped));
}
