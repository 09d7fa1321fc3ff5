//! The Prometheus metrics, and the layer that counts and traces calls.
//!
//! Queues are asked for their figures at each scrape, so deliveries pay nothing for them and a
//! deleted queue's series end with it. No label holds a key, a worker or anything else unbounded.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use keylane_core::reply_budget::ReplyBudget;
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use prost::Message;
use tonic::Code;
use tracing::{Instrument, field};

use super::slots::Slots;
use crate::{
    proto::{self, Queue, QueueCounters},
    wire::field::seconds,
};

const BUCKETS: [f64; 12] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 10.];

/// The target of the span that each call has. It is at the debug level.
pub const CALL_SPANS: &str = "keylane::call";

/// A name, its help text, and how to read it.
type Figure<T, V> = (&'static str, &'static str, fn(&T) -> V);

#[rustfmt::skip]
const GAUGES: &[Figure<Queue, f64>] = &[
    ("keylane_pending_events", "Unfinished events, leased ones included.", |q| q.pending as f64),
    ("keylane_stored_bytes", "The size of unfinished events and dead letters.", |q| q.bytes as f64),
    ("keylane_dead_letters", "Dead letters.", |q| q.dead as f64),
    ("keylane_pending_keys", "Keys with unfinished events.", |q| q.keys as f64),
    ("keylane_ready_keys", "Keys that wait only for a worker. None while paused.", |q| q.ready_keys as f64),
    ("keylane_leased_keys", "Keys that a worker holds.", |q| q.leased_keys as f64),
    ("keylane_held_keys", "Keys that have stopped at an event.", |q| q.held_keys as f64),
    ("keylane_held_events", "The unfinished events of held keys.", |q| q.held_events as f64),
    ("keylane_workers", "Connected workers.", |q| q.workers.into()),
    ("keylane_unavailable_shards", "Shards that did not answer, and are missing from these figures.", |q| q.unavailable_shards.into()),
    ("keylane_paused", "1 while deliveries are paused.", |q| q.paused.into()),
    ("keylane_oldest_age_seconds", "How long the oldest unfinished event has been due.", |q| seconds(q.oldest_age)),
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
    ("keylane_leases_total", "Leases granted.", |c| c.leases),
    ("keylane_lost_leases_total", "Leases that expired or whose worker died.", |c| c.lost),
    ("keylane_moves_total", "Leases that went to another worker than the key's own.", |c| c.moves),
    ("keylane_sweep_wakes_total", "Lanes found standing without cause. Any is a bug.", |c| c.sweep_wakes),
];

/// How the server itself stands.
pub(super) struct Vitals {
    pub ready: bool,
    pub node: crate::raft::Status,
    /// The replicas of the pool's shards that it holds.
    pub pool: Vec<crate::raft::Status>,
    pub slots: Arc<Slots>,
    pub replies: ReplyBudget,
    pub history_dropped: u64,
}

/// Each server has a recorder of its own, and leaves the process's global one to whoever embeds it.
pub(super) struct Metrics {
    calls: PrometheusRecorder,
    /// The paths of the protocol's methods. Any other is a stranger's text, and is no label.
    paths: HashSet<String>,
}

impl Metrics {
    pub fn new() -> Self {
        let builder = PrometheusBuilder::new().set_buckets(&BUCKETS).expect("there are buckets");
        let calls = builder.build_recorder();
        metrics::with_local_recorder(&calls, || {
            describe_counter!("keylane_calls_total", "Calls answered, and streams opened.");
            describe_histogram!(
                "keylane_call_duration_seconds",
                "Time until a call's answer began."
            );
        });
        let protocol = prost_types::FileDescriptorSet::decode(proto::DESCRIPTORS);
        let mut paths = HashSet::new();
        for file in protocol.expect("the build wrote it").file {
            for service in &file.service {
                let path = |method| format!("/{}.{}/{method}", file.package(), service.name());
                paths.extend(service.method.iter().map(|method| path(method.name())));
            }
        }
        Self { calls, paths }
    }

    /// Folds recent samples into their buckets. Until then, each takes memory.
    pub fn sweep(&self) {
        self.calls.handle().run_upkeep();
    }

    pub fn render(&self, vitals: &Vitals, queues: &[Queue]) -> String {
        let now = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&now, || {
            record_vitals(vitals);
            for &(name, help, read) in GAUGES {
                describe_gauge!(name, help);
                queues.iter().for_each(|q| gauge!(name, "queue" => q.name.clone()).set(read(q)));
            }
            for &(name, help, read) in COUNTERS {
                describe_counter!(name, help);
                for queue in queues {
                    let value = read(&queue.counters.unwrap_or_default());
                    counter!(name, "queue" => queue.name.clone()).absolute(value);
                }
            }
        });
        now.handle().render() + &self.calls.handle().render()
    }
}

fn record_vitals(vitals: &Vitals) {
    let led = || vitals.pool.iter().filter(|it| it.leader == crate::raft::Leader::Here);
    let disk_full = vitals.pool.iter().chain([&vitals.node]).any(|it| it.disk_full);
    let gauges = [
        ("keylane_ready", "1 while the server can serve a new client.", vitals.ready.into()),
        ("keylane_disk_full", "1 while pushes are refused for disk space.", disk_full.into()),
        (
            "keylane_leader",
            "1 while this node leads.",
            (vitals.node.leader == crate::raft::Leader::Here).into(),
        ),
        ("keylane_term", "Rises with each election.", vitals.node.term as usize),
        ("keylane_members", "The cluster's voters and learners.", vitals.node.members),
        (
            "keylane_members_in_sync",
            "On the leader, the voters that are in sync.",
            vitals.node.in_sync,
        ),
        ("keylane_shards_held", "Shards of the pool that it has a replica of.", vitals.pool.len()),
        ("keylane_shards_led", "Shards of the pool that it leads.", led().count()),
        (
            "keylane_shards_out_of_sync",
            "Of those, the ones with a replica that is not in sync.",
            led().filter(|it| it.in_sync < it.members).count(),
        ),
        ("keylane_connections", "Open gRPC connections.", vitals.slots.open()),
        ("keylane_busy_connections", "Of those, the ones that push or work.", vitals.slots.busy()),
        ("keylane_max_connections", "The most that may push or work.", vitals.slots.limit),
        ("keylane_unread_bytes", "Replies that clients have not read.", vitals.replies.used()),
        ("keylane_max_unread_bytes", "Beyond this, nothing is leased.", vitals.replies.limit()),
    ];
    for (name, help, value) in gauges {
        describe_gauge!(name, help);
        gauge!(name).set(value as f64);
    }
    let counters = &vitals.slots.counters;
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
    counter!("keylane_history_dropped_total").absolute(vitals.history_dropped);
}

pub(super) async fn layer(
    State(metrics): State<Arc<Metrics>>,
    request: Request,
    next: Next,
) -> Response {
    let Some(path) = metrics.paths.get(request.uri().path()) else {
        return next.run(request).await;
    };
    let span = tracing::debug_span!(
        target: CALL_SPANS,
        "call",
        otel.name = &path[1..],
        otel.kind = "server",
        rpc.system = "grpc",
        rpc.grpc.status_code = field::Empty,
    );
    super::trace::adopt_parent(&span, request.headers());
    let start = Instant::now();
    let response = next.run(request).instrument(span.clone()).await;
    // A refusal is in the headers. Whatever else a call ends with comes later, in the trailers.
    let status = response.headers().get("grpc-status");
    let code = status.map_or(Code::Ok, |status| Code::from_bytes(status.as_bytes()));
    span.record("rpc.grpc.status_code", code as i32);

    let method = path.rsplit('/').next().unwrap_or_default().to_owned();
    metrics::with_local_recorder(&metrics.calls, || {
        histogram!("keylane_call_duration_seconds", "method" => method.clone())
            .record(start.elapsed());
        counter!("keylane_calls_total", "method" => method, "code" => format!("{code:?}"))
            .increment(1);
    });
    response
}
