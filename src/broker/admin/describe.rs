//! Converts the core's queues, keys and workers to the messages of `admin.proto`. This runs on the shard's thread.

use std::cmp::Reverse;

use keylane_core::balancer::{
    Balancer, Census, Counters, KeyReport, KeyStatus, Limit, Worker, WorkerStatus,
};
use keylane_core::ledger::{Lane, Queue, Time};
use keylane_core::limits::LISTED_TARGETS;
use keylane_core::routing;

use crate::proto;
use crate::wire::field::{timestamp, wire_duration};

pub fn queue(queue: &Queue, balancer: &Balancer, now: Time) -> proto::Queue {
    let (totals, (held_keys, held_events)) = (queue.lanes().totals(), balancer.held(queue));
    let Census { oldest, in_flight, delayed } = balancer.census(queue, now);
    let Counters {
        pushed,
        duplicates,
        refused,
        delivered,
        acked,
        nacked,
        lost,
        dead_lettered,
        leases,
        moves,
        sweep_wakes,
        fired,
        superseded,
        throttles,
        emitted,
        forwarded,
    } = balancer.counters;
    let counters = proto::QueueCounters {
        pushed,
        duplicates,
        refused,
        delivered,
        acked,
        nacked,
        lost,
        dead_lettered,
        leases,
        moves,
        sweep_wakes,
        fired,
        superseded,
        throttles,
        emitted,
        forwarded,
        since: Some(timestamp(balancer.since)),
    };
    proto::Queue {
        name: queue.name().to_owned(),
        settings: queue.settings().list().into_iter().collect(),
        paused: queue.is_paused(),
        pending: queue.unfinished_events(),
        bytes: queue.stored_bytes(),
        dead: queue.dead().count(),
        keys: totals.keys,
        ready_keys: balancer.ready_keys(queue),
        leased_keys: balancer.leased_keys(),
        held_keys,
        held_events,
        workers: balancer.workers().filter(|worker| !worker.name.is_empty()).count() as u32,
        oldest_age: Some(wire_duration(now.since(oldest.unwrap_or(now)))),
        counters: Some(counters),
        unavailable_shards: 0,
        in_flight,
        delayed,
        timers: queue.timers().count(),
        schedules: queue.schedules().count() as u64,
        tenants: queue.lanes().tenants().count() as u64,
        outbox: queue.outbox().size().events,
        targets: targets(queue, balancer, now),
        growth: queue.split().map(|split| {
            let report = balancer.split_report(queue, split.count, now);
            let (percent, waits_for) =
                ((100.0 * report.progress) as u32, report.waits_for.unwrap_or_default());
            proto::Growth { percent, waits_for, ..Default::default() }
        }),
    }
}

fn targets(queue: &Queue, balancer: &Balancer, now: Time) -> Vec<proto::OutboxTarget> {
    let mut backlogs: Vec<_> = queue.outbox().targets().iter().collect();
    backlogs.sort_by_key(|(_, backlog)| Reverse(backlog.size().events));
    backlogs.truncate(LISTED_TARGETS);
    backlogs.sort_by_key(|(name, _)| *name);
    let targets = backlogs.into_iter().map(|(name, backlog)| proto::OutboxTarget {
        queue: name.to_string(),
        events: backlog.size().events,
        bytes: backlog.size().bytes,
        oldest_age: backlog.iter().next().map(|oldest| wire_duration(now.since(oldest.slot.due()))),
        last_error: balancer.target_error(name).unwrap_or_default(),
    });
    targets.collect()
}

/// Leaves out the key's state.
pub fn key(queue: &Queue, lane: &Lane, report: &KeyReport<'_>, now: Time) -> proto::Key {
    let first = lane.events(queue.settings().order).next().map(|(_, slot)| slot);
    let banned = now < lane.banned_until();
    proto::Key {
        key: lane.key().as_str().to_owned(),
        status: key_status(report.status).into(),
        pending: lane.depth() as u64,
        bytes: lane.bytes(),
        first_id: first.map_or(0, |slot| queue.external_id(slot.id())),
        age: first.map(|slot| wire_duration(now.since(slot.due()))),
        failures: lane.retry_state().map_or(0, |retries| retries.failures),
        last_failure: report
            .damage
            .or(lane.retry_state().map(|retries| retries.reason.as_str()))
            .unwrap_or_default()
            .to_owned(),
        worker: report
            .lease
            .as_ref()
            .map(|lease| lease.worker)
            .or(report.owner)
            .map(|it| it.name.clone())
            .unwrap_or_default(),
        lease: report.lease.as_ref().map(|lease| proto::KeyLease {
            token: queue.external_token(lease.token.0),
            events: lease.events,
            age: Some(wire_duration(lease.age)),
            expires_in: Some(wire_duration(lease.expires_in)),
        }),
        wait: report.until.map(|until| wire_duration(until.since(now))),
        priority: lane.top_priority().into(),
        banned,
        ban_left: lane
            .banned_until()
            .finite()
            .filter(|_| banned)
            .map(|until| wire_duration(until.since(now))),
        state: bytes::Bytes::new(),
        tenant: routing::tenant(lane.key().as_str()).to_owned(),
        limit: match report.status {
            KeyStatus::Limited(reached) => limit(reached).into(),
            _ => 0,
        },
    }
}

pub fn key_status(status: KeyStatus) -> proto::KeyStatus {
    match status {
        KeyStatus::Empty => proto::KeyStatus::Empty,
        KeyStatus::Ready => proto::KeyStatus::Ready,
        KeyStatus::Leased => proto::KeyStatus::Leased,
        KeyStatus::Backoff => proto::KeyStatus::Backoff,
        KeyStatus::Delayed => proto::KeyStatus::Delayed,
        KeyStatus::Held => proto::KeyStatus::Held,
        KeyStatus::RateLimited => proto::KeyStatus::RateLimited,
        KeyStatus::Paused => proto::KeyStatus::Paused,
        KeyStatus::NoWorker => proto::KeyStatus::NoWorker,
        KeyStatus::Deferred => proto::KeyStatus::Deferred,
        KeyStatus::Handover => proto::KeyStatus::Handover,
        KeyStatus::Suspect => proto::KeyStatus::Suspect,
        KeyStatus::InFlight => proto::KeyStatus::InFlight,
        KeyStatus::Debounced => proto::KeyStatus::Debounced,
        KeyStatus::Limited(_) => proto::KeyStatus::Limited,
        KeyStatus::OutboxFull => proto::KeyStatus::OutboxFull,
        KeyStatus::Moving => proto::KeyStatus::Moving,
    }
}

pub fn limit(limit: Limit) -> proto::Limit {
    match limit {
        Limit::TenantPaused => proto::Limit::TenantPaused,
        Limit::TenantThrottled => proto::Limit::TenantThrottled,
        Limit::TenantRate => proto::Limit::TenantRate,
        Limit::TenantConcurrency => proto::Limit::TenantConcurrency,
        Limit::QueueThrottled => proto::Limit::QueueThrottled,
        Limit::QueueRate => proto::Limit::QueueRate,
        Limit::QueueConcurrency => proto::Limit::QueueConcurrency,
    }
}

pub fn worker(queue: &Queue, worker: &Worker, now: Time) -> proto::Worker {
    let status = match worker.status {
        WorkerStatus::Active => proto::WorkerStatus::Active,
        WorkerStatus::Draining => proto::WorkerStatus::Draining,
        WorkerStatus::Silent => proto::WorkerStatus::Silent,
        WorkerStatus::Gone => proto::WorkerStatus::Gone,
    };
    proto::Worker {
        name: worker.name.clone(),
        status: status.into(),
        streaming: worker.streaming,
        concurrency: worker.handlers(),
        min_priority: worker.min_priority.into(),
        inbox: worker.inbox,
        inbox_capacity: worker.capacity(queue.settings().inbox_target),
        leased_keys: worker.leases,
        assigned_keys: worker.assigned,
        acked: worker.acked,
        pace: worker.rate(),
        age: Some(wire_duration(now.since(worker.joined))),
    }
}
