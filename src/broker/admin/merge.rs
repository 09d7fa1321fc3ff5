//! Puts together what a queue's parts say of it and of its workers.

use std::collections::BTreeMap;

use dashmap::DashMap;

use crate::proto::{Queue, QueueCounters, Worker};

/// Each part counts from when its leader began. Adding up what each has gained keeps a queue's totals from
/// falling when one of them begins again, which monitoring would take for a burst.
#[derive(Default)]
pub struct Totals(DashMap<String, Tally>);

#[derive(Default)]
struct Tally {
    generation: u64,
    /// By shard.
    last: BTreeMap<u32, QueueCounters>,
    /// What parts had counted before they began again.
    earlier: QueueCounters,
}

impl Totals {
    pub fn retain(&self, wanted: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| wanted(name));
    }

    /// `parts` are those that answered, with their shards, out of `count`. `None` if none did.
    pub fn queue(&self, generation: u64, count: u32, parts: Vec<(u32, Queue)>) -> Option<Queue> {
        let counters = (count > 1).then(|| self.counters(generation, &parts)).flatten();
        let unavailable_shards = count.saturating_sub(parts.len() as u32);
        let whole = parts.into_iter().map(|(_, part)| part).reduce(|mut all, part| {
            // After a change that reached only some, it shows as not done, so that it is repeated.
            all.paused &= part.paused;
            all.pending += part.pending;
            all.bytes += part.bytes;
            all.dead += part.dead;
            all.keys += part.keys;
            all.ready_keys += part.ready_keys;
            all.leased_keys += part.leased_keys;
            all.held_keys += part.held_keys;
            all.held_events += part.held_events;
            all.workers = all.workers.max(part.workers);
            all.oldest_age =
                std::cmp::max_by_key(all.oldest_age, part.oldest_age, |it| comparable(*it));
            all
        })?;
        Some(Queue { counters: counters.or(whole.counters), unavailable_shards, ..whole })
    }

    fn counters(&self, generation: u64, parts: &[(u32, Queue)]) -> Option<QueueCounters> {
        let mut tally = self.0.entry(parts.first()?.1.name.clone()).or_default();
        if tally.generation != generation {
            *tally = Tally { generation, ..Tally::default() };
        }
        for (shard, part) in parts {
            let now = part.counters.unwrap_or_default();
            let before = tally.last.get(shard).copied().unwrap_or_default();
            // Answers can overtake each other, so only a later start shows that it began again.
            if comparable(now.since.map(as_span)) > comparable(before.since.map(as_span)) {
                tally.earlier = combine(tally.earlier, before, u64::saturating_add);
                tally.last.insert(*shard, now);
            } else if now.since == before.since {
                tally.last.insert(*shard, combine(before, now, u64::max));
            }
        }
        Some(
            tally
                .last
                .values()
                .fold(tally.earlier, |all, it| combine(all, *it, u64::saturating_add)),
        )
    }
}

fn as_span(time: prost_types::Timestamp) -> prost_types::Duration {
    prost_types::Duration { seconds: time.seconds, nanos: time.nanos }
}

/// Something to compare by.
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
        since: a.since.or(b.since),
    }
}

/// By name. Streams that share a name are matched up by age.
pub(super) fn workers(parts: Vec<Vec<Worker>>) -> Vec<Worker> {
    let mut all = BTreeMap::<(String, usize), Worker>::new();
    for mut workers in parts {
        workers.sort_by_key(|it| (it.name.clone(), std::cmp::Reverse(comparable(it.age))));
        for namesakes in workers.chunk_by(|a, b| a.name == b.name) {
            for (rank, part) in namesakes.iter().enumerate() {
                let add = |all: &mut Worker| {
                    all.status = all.status.max(part.status);
                    all.inbox += part.inbox;
                    all.inbox_capacity = match all.streaming {
                        true => all.inbox_capacity.saturating_add(part.inbox_capacity),
                        false => all.inbox_capacity,
                    };
                    all.leased_keys += part.leased_keys;
                    all.assigned_keys += part.assigned_keys;
                    all.acked += part.acked;
                    all.pace += part.pace;
                    all.age = std::cmp::max_by_key(all.age, part.age, |it| comparable(*it));
                };
                all.entry((part.name.clone(), rank))
                    .and_modify(add)
                    .or_insert_with(|| part.clone());
            }
        }
    }
    all.into_values().collect()
}
