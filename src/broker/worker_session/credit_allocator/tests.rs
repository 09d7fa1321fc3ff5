//! Runs the allocator against partitions that respond late and in any order. The worker's credit must never
//! be exceeded, and no partition may starve.

use std::{collections::VecDeque, time::Duration};

use keylane_core::{
    balancer::{Allowance, CreditRequest},
    ledger::Time,
};

use super::CreditAllocator;

/// A simulated partition, in which each event has its own lease.
#[derive(Clone, Default)]
struct Partition {
    backlog: u32,
    inbox: u32,
    allowance: Allowance,
    waiting: bool,
    /// An allowance, acks, and a round to confirm.
    incoming: VecDeque<(Option<Allowance>, u32, u64)>,
    /// Events, whether keys wait, and a confirmed round.
    outgoing: VecDeque<(u32, bool, u64)>,
    handled: u32,
}

impl Partition {
    fn step(&mut self, excess: u32) {
        let (allowance, acks, round) = self.incoming.pop_front().unwrap_or_default();
        (self.allowance, self.inbox) = (allowance.unwrap_or(self.allowance), self.inbox - acks);
        let Allowance { handlers, prefetch, credit, .. } = self.allowance;
        let sent = handlers
            .max(prefetch)
            .min(credit + excess)
            .saturating_sub(self.inbox)
            .min(self.backlog);
        (self.inbox, self.backlog) = (self.inbox + sent, self.backlog - sent);
        let changed = std::mem::replace(&mut self.waiting, self.backlog > 0) != self.waiting;
        if sent > 0 || round > 0 || changed {
            self.outgoing.push_back((sent, self.waiting, round));
        }
    }
}

/// Each partition exceeds its credit by `excess`. Returns the most events that the worker held, minus its credit.
fn simulate(seed: u64, excess: u32) -> i64 {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (count, concurrency) = (rng.usize(2..=16), rng.u32(1..=8));
    let credit = concurrency + [0, 3, 200][rng.usize(..3)];
    let tick = Duration::from_micros([10, 1000][rng.usize(..2)]);
    let mut allocator = CreditAllocator::new(count, concurrency, credit, rng.usize(..));
    let (mut partitions, mut inbox, mut most) =
        (vec![Partition::default(); count], VecDeque::new(), 0);
    let busy: Vec<_> = (0..count).filter(|index| *index == 0 || rng.bool()).collect();
    (0..count).for_each(|index| _ = allocator.open(index));
    busy.iter().for_each(|index| partitions[*index].backlog = 1_000_000);
    for round in 1..30_000 {
        allocator.advance(Time::ZERO + tick * round as u32);
        let (index, mut acks) = (rng.usize(..count), vec![0; count]);
        match rng.u8(..20) {
            0 => partitions[index].backlog += u32::from(rng.u8(..20) == 0),
            1..10 => partitions[index].step(excess),
            10..19 => {
                while let Some((events, waiting, confirmed)) =
                    partitions[index].outgoing.pop_front()
                {
                    inbox.extend((0..events).map(|_| index));
                    allocator.on_sent(index, events, events);
                    allocator.on_confirmed(index, confirmed);
                    allocator.on_request(
                        index,
                        CreditRequest {
                            waiting,
                            inbox_target: Duration::from_millis(100),
                            ..CreditRequest::default()
                        },
                    );
                }
                most = most.max(inbox.len());
            }
            _ => {
                for index in inbox.drain(..inbox.len().min(concurrency as usize)) {
                    (acks[index], partitions[index].handled) =
                        (acks[index] + 1, partitions[index].handled + 1);
                    allocator.on_freed(index, 1, 1, 1);
                }
            }
        }
        let changes = allocator.allocate(round, true, round % 500 == 0);
        for ((partition, change), acks) in partitions.iter_mut().zip(changes).zip(acks) {
            let confirm = if acks > 0 || change.is_some_and(|(_, is_reduced)| is_reduced) {
                round
            } else {
                0
            };
            let allowance = change.map(|(allowance, _)| allowance);
            // A shard handles all requests that have arrived in one step, so merge most of them.
            match partition.incoming.back_mut().filter(|_| rng.u8(..20) > 0) {
                Some(last) => *last = (allowance.or(last.0), last.1 + acks, last.2.max(confirm)),
                None if allowance.is_some() || acks > 0 => {
                    partition.incoming.push_back((allowance, acks, confirm))
                }
                None => {}
            }
        }
    }
    let handled: Vec<_> = busy.iter().map(|index| partitions[*index].handled).collect();
    let (least, average) =
        (*handled.iter().min().unwrap(), handled.iter().sum::<u32>() / busy.len() as u32);
    assert!(least > 0 && 3 * least >= average, "seed {seed}: {handled:?}");
    most as i64 - i64::from(credit)
}

#[test]
fn credit_is_never_exceeded_and_busy_partitions_get_similar_shares() {
    for seed in 0..40 {
        assert!(simulate(seed, 0) <= 0, "seed {seed}");
    }
}

#[test]
fn simulation_detects_partitions_that_exceed_their_credit() {
    assert!((0..40).any(|seed| simulate(seed, 2) > 0));
}

#[test]
fn partition_that_needs_little_leaves_the_others_some_handlers() {
    let mut allocator = CreditAllocator::new(4, 16, 1000, 0);
    let mut handlers = [0; 4];
    let mut allocate = |allocator: &mut CreditAllocator| {
        for (index, change) in allocator.allocate(1, true, false).into_iter().enumerate() {
            handlers[index] = change.map_or(handlers[index], |(allowance, _)| allowance.handlers);
        }
        handlers
    };
    (0..4).for_each(|index| _ = allocator.open(index));
    assert_eq!(allocate(&mut allocator), [4; 4]);
    allocator.on_request(0, CreditRequest { waiting: true, ..CreditRequest::default() });
    assert_eq!(allocate(&mut allocator), [4; 4]);
    for (leases, expected) in [(4, [10, 2, 2, 2]), (6, [13, 1, 1, 1]), (3, [16, 0, 0, 0])] {
        assert!(allocator.on_sent(0, leases, leases));
        assert_eq!(allocate(&mut allocator), expected);
    }
}

#[test]
fn fast_worker_is_served_by_a_few_partitions_at_a_time_and_by_all_equally() {
    let (mut allocator, mut inbox) = (CreditAllocator::new(16, 1, 1000, 0), [0; 16]);
    let (mut handled, mut serving) = ([0; 16], 0);
    for index in 0..16 {
        allocator.open(index);
        let inbox_target = Duration::from_millis(100);
        allocator
            .on_request(index, CreditRequest { waiting: true, inbox_target, ..Default::default() });
    }
    for round in 1..=1000 {
        allocator.advance(Time::ZERO + Duration::from_millis(20 * round));
        for (index, events) in inbox.iter().enumerate() {
            allocator.on_freed(index, u32::from(*events > 0), *events, *events);
            handled[index] += events;
        }
        let before = inbox;
        for (index, change) in allocator.allocate(round, true, false).into_iter().enumerate() {
            inbox[index] =
                change.map_or(before[index], |(it, _)| it.prefetch.max(it.handlers).min(it.credit));
            allocator.on_sent(index, u32::from(inbox[index] > 0), inbox[index]);
            allocator.on_confirmed(index, round);
        }
        serving += inbox.iter().filter(|events| **events > 0).count();
    }
    let (least, most) = (handled.iter().min().unwrap(), handled.iter().max().unwrap());
    assert!(*least > 50_000 && 20 * least > 19 * most, "{handled:?}");
    assert!(serving < 7 * 1000, "{serving}");
}

#[test]
fn partitions_share_a_worker_by_the_weights_of_their_tenants() {
    for weights in [[1, 3], [3, 2], [400, 400], [1000, 10]] {
        let (mut allocator, mut handled) = (CreditAllocator::new(2, 1, 1, 0), [0; 2]);
        for (index, weight) in weights.into_iter().enumerate() {
            allocator.open(index);
            allocator
                .on_request(index, CreditRequest { waiting: true, weight, ..Default::default() });
        }
        let mut handlers = [0; 2];
        for round in 1..=10_000 {
            for (index, change) in allocator.allocate(round, true, false).into_iter().enumerate() {
                handlers[index] = change.map_or(handlers[index], |(it, _)| it.handlers);
                allocator.on_sent(index, handlers[index], handlers[index]);
                allocator.on_freed(index, handlers[index], handlers[index], handlers[index]);
                handled[index] += handlers[index];
            }
        }
        let error = f64::from(handled[0] * weights[1]) / f64::from(handled[1] * weights[0]) - 1.0;
        assert!(error.abs() < 0.02, "{weights:?} got {handled:?}");
    }
}

/// An allocator of one handler, for two partitions that both have keys waiting.
fn contested_allocator() -> CreditAllocator {
    let mut allocator = CreditAllocator::new(2, 1, 100, 0);
    for index in 0..2 {
        allocator.open(index);
        allocator.on_request(index, CreditRequest { waiting: true, ..Default::default() });
    }
    allocator
}

#[test]
fn handler_is_reclaimed_only_after_a_whole_interval_without_use() {
    let mut allocator = contested_allocator();
    for (reclaim, expected) in [(false, [1, 0]), (true, [1, 0]), (true, [0, 1]), (true, [1, 0])] {
        allocator.allocate(1, true, reclaim);
        assert_eq!(allocator.handlers.spare, expected);
    }
}

#[test]
fn busy_worker_has_nothing_to_reclaim() {
    let mut allocator = contested_allocator();
    allocator.allocate(1, true, false);
    assert!(allocator.can_reclaim());
    allocator.on_sent(0, 1, 1);
    assert!(!allocator.can_reclaim());
}

#[test]
fn reclaim_interval_grows_only_if_every_waiting_partition_is_slow() {
    for (round_trips, expected) in
        [([1, 1], 50), ([1, 400], 50), ([300, 400], 600), ([900, 900], 1000)]
    {
        let mut allocator = contested_allocator();
        for (index, round_trip) in round_trips.into_iter().enumerate() {
            allocator.on_round_trip(index, Duration::from_millis(round_trip));
        }
        assert_eq!(allocator.reclaim_interval(), Duration::from_millis(expected));
    }
}
