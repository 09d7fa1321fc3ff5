//! Merges the figures that a queue's partitions report about the queue, its workers and its keys.

use std::collections::BTreeMap;

use dashmap::DashMap;

use keylane_core::limits::LISTED_TARGETS;

use crate::proto::{Key, OutboxTarget, Queue, QueueCounters, Worker};

/// The counters of each queue that has several partitions.
///
/// A partition's counters restart at 0 when its shard gets a new leader. A plain sum would then fall, and monitoring
/// would read that as a reset followed by a burst. So the earlier counts are remembered here.
#[derive(Default)]
pub struct Totals(DashMap<String, QueueTotals>);

#[derive(Default)]
struct QueueTotals {
    generation: u64,
    /// The latest counters from each shard.
    last: BTreeMap<u32, QueueCounters>,
    /// What the partitions had counted before their counters restarted.
    earlier: QueueCounters,
}

impl Totals {
    pub fn retain(&self, wanted: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| wanted(name));
    }

    /// `partitions` are those that answered, each with its shard, out of `count`. Returns `None` if none did.
    pub fn queue(
        &self,
        generation: u64,
        count: u32,
        partitions: Vec<(u32, Queue)>,
    ) -> Option<Queue> {
        let counters = (count > 1).then(|| self.counters(generation, &partitions)).flatten();
        let unavailable_shards = count.saturating_sub(partitions.len() as u32);
        let whole = partitions.into_iter().map(|(_, partition)| partition).reduce(
            |mut all, partition| {
                // A pause that reached only some partitions shows as not done, so that the operator repeats it.
                all.paused &= partition.paused;
                all.pending += partition.pending;
                all.bytes += partition.bytes;
                all.dead += partition.dead;
                all.keys += partition.keys;
                all.ready_keys += partition.ready_keys;
                all.leased_keys += partition.leased_keys;
                all.held_keys += partition.held_keys;
                all.held_events += partition.held_events;
                all.in_flight += partition.in_flight;
                all.delayed += partition.delayed;
                all.timers += partition.timers;
                all.schedules += partition.schedules;
                all.tenants += partition.tenants;
                all.outbox += partition.outbox;
                all.targets = targets(all.targets, partition.targets);
                all.workers = all.workers.max(partition.workers);
                all.oldest_age = std::cmp::max_by_key(all.oldest_age, partition.oldest_age, |it| {
                    comparable(*it)
                });
                all
            },
        )?;
        Some(Queue { counters: counters.or(whole.counters), unavailable_shards, ..whole })
    }

    fn counters(&self, generation: u64, partitions: &[(u32, Queue)]) -> Option<QueueCounters> {
        let mut totals = self.0.entry(partitions.first()?.1.name.clone()).or_default();
        if totals.generation != generation {
            *totals = QueueTotals { generation, ..QueueTotals::default() };
        }
        for (shard, partition) in partitions {
            let now = partition.counters.unwrap_or_default();
            let before = totals.last.get(shard).copied().unwrap_or_default();
            // Responses can arrive out of order, so lower counts do not prove a restart. Only a later `since` does.
            if comparable(now.since.map(as_span)) > comparable(before.since.map(as_span)) {
                totals.earlier = combine(totals.earlier, before, u64::saturating_add);
                totals.last.insert(*shard, now);
            } else if now.since == before.since {
                totals.last.insert(*shard, combine(before, now, u64::max));
            }
        }
        Some(
            totals
                .last
                .values()
                .fold(totals.earlier, |all, it| combine(all, *it, u64::saturating_add)),
        )
    }
}

/// Merges what a key's former partition and its new one have of it.
pub(super) fn key(older: Key, newer: Key) -> Key {
    let (pending, bytes) = (older.pending + newer.pending, older.bytes + newer.bytes);
    let (state, banned, ban_left) = (older.state.clone(), newer.banned, newer.ban_left);
    Key { pending, bytes, state, banned, ban_left, ..if older.pending > 0 { older } else { newer } }
}

fn targets(mut all: Vec<OutboxTarget>, more: Vec<OutboxTarget>) -> Vec<OutboxTarget> {
    for target in more {
        let Some(same) = all.iter_mut().find(|it| it.queue == target.queue) else {
            all.push(target);
            continue;
        };
        same.events += target.events;
        same.bytes += target.bytes;
        same.oldest_age =
            std::cmp::max_by_key(same.oldest_age, target.oldest_age, |it| comparable(*it));
        if same.last_error.is_empty() {
            same.last_error = target.last_error;
        }
    }
    all.sort_by_key(|target| std::cmp::Reverse(target.events));
    all.truncate(LISTED_TARGETS);
    all.sort_by(|a, b| a.queue.cmp(&b.queue));
    all
}

fn as_span(time: prost_types::Timestamp) -> prost_types::Duration {
    prost_types::Duration { seconds: time.seconds, nanos: time.nanos }
}

/// The generated `Duration` is not `Ord`.
pub(super) fn comparable(span: Option<prost_types::Duration>) -> Option<(i64, i32)> {
    span.map(|span| (span.seconds, span.nanos))
}

fn combine(a: QueueCounters, b: QueueCounters, with: fn(u64, u64) -> u64) -> QueueCounters {
    QueueCounters {
        pushed: with(a.pushed, b.pushed),
        duplicates: with(a.duplicates, b.duplicates),
        refused: with(a.refused, b.refused),
        delivered: with(a.delivered, b.delivered),
        acked: with(a.acked, b.acked),
        nacked: with(a.nacked, b.nacked),
        lost: with(a.lost, b.lost),
        dead_lettered: with(a.dead_lettered, b.dead_lettered),
        leases: with(a.leases, b.leases),
        moves: with(a.moves, b.moves),
        sweep_wakes: with(a.sweep_wakes, b.sweep_wakes),
        fired: with(a.fired, b.fired),
        superseded: with(a.superseded, b.superseded),
        throttles: with(a.throttles, b.throttles),
        emitted: with(a.emitted, b.emitted),
        forwarded: with(a.forwarded, b.forwarded),
        since: a.since.or(b.since),
    }
}

/// Merges the partitions' lists by name. Workers that share a name are matched by age.
pub(super) fn workers(partitions: Vec<Vec<Worker>>) -> Vec<Worker> {
    let mut all = BTreeMap::<(String, usize), Worker>::new();
    for mut workers in partitions {
        workers.sort_by_key(|it| (it.name.clone(), std::cmp::Reverse(comparable(it.age))));
        for same_name in workers.chunk_by(|a, b| a.name == b.name) {
            for (rank, partition) in same_name.iter().enumerate() {
                let add = |all: &mut Worker| {
                    all.status = all.status.max(partition.status);
                    all.inbox += partition.inbox;
                    all.inbox_capacity = match all.streaming {
                        true => all.inbox_capacity.saturating_add(partition.inbox_capacity),
                        false => all.inbox_capacity,
                    };
                    all.leased_keys += partition.leased_keys;
                    all.assigned_keys += partition.assigned_keys;
                    all.acked += partition.acked;
                    all.pace += partition.pace;
                    all.age = std::cmp::max_by_key(all.age, partition.age, |it| comparable(*it));
                };
                all.entry((partition.name.clone(), rank))
                    .and_modify(add)
                    .or_insert_with(|| partition.clone());
            }
        }
    }
    all.into_values().collect()
}
