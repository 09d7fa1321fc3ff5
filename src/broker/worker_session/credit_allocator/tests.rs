//! The allocator between parts that answer late and in any order: the worker's credit holds, and no part starves.

use std::{collections::VecDeque, time::Duration};

use keylane_core::{
    balancer::{Allowance, CreditRequest},
    ledger::Time,
};

use super::CreditAllocator;

/// Each event is a lease of its own.
#[derive(Clone, Default)]
struct Part {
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

impl Part {
    fn step(&mut self, greed: u32) {
        let (allowance, acks, round) = self.incoming.pop_front().unwrap_or_default();
        (self.allowance, self.inbox) = (allowance.unwrap_or(self.allowance), self.inbox - acks);
        let Allowance { handlers, prefetch, credit, .. } = self.allowance;
        let sent =
            handlers.max(prefetch).min(credit + greed).saturating_sub(self.inbox).min(self.backlog);
        (self.inbox, self.backlog) = (self.inbox + sent, self.backlog - sent);
        let changed = std::mem::replace(&mut self.waiting, self.backlog > 0) != self.waiting;
        if sent > 0 || round > 0 || changed {
            self.outgoing.push_back((sent, self.waiting, round));
        }
    }
}

/// `greed` is what each part takes beyond its credit. Returns the most that the worker held, less its credit.
fn play(seed: u64, greed: u32) -> i64 {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (count, concurrency) = (rng.usize(2..=16), rng.u32(1..=8));
    let credit = concurrency + [0, 3, 200][rng.usize(..3)];
    let tick = Duration::from_micros([10, 1000][rng.usize(..2)]);
    let mut allocator = CreditAllocator::new(count, concurrency, credit, rng.usize(..));
    let (mut parts, mut inbox, mut most) = (vec![Part::default(); count], VecDeque::new(), 0);
    let busy: Vec<_> = (0..count).filter(|at| *at == 0 || rng.bool()).collect();
    (0..count).for_each(|at| _ = allocator.open(at));
    busy.iter().for_each(|at| parts[*at].backlog = 1_000_000);
    for round in 1..30_000 {
        allocator.advance(Time::ZERO + tick * round as u32);
        let (at, mut acks) = (rng.usize(..count), vec![0; count]);
        match rng.u8(..20) {
            0 => parts[at].backlog += u32::from(rng.u8(..20) == 0),
            1..10 => parts[at].step(greed),
            10..19 => {
                while let Some((events, waiting, confirmed)) = parts[at].outgoing.pop_front() {
                    inbox.extend((0..events).map(|_| at));
                    allocator.sent(at, events, events);
                    allocator.confirmed(at, confirmed);
                    allocator.hear(
                        at,
                        CreditRequest {
                            waiting,
                            alone: false,
                            inbox_target: Duration::from_millis(100),
                        },
                    );
                }
                most = most.max(inbox.len());
            }
            _ => {
                for at in inbox.drain(..inbox.len().min(concurrency as usize)) {
                    (acks[at], parts[at].handled) = (acks[at] + 1, parts[at].handled + 1);
                    allocator.freed(at, 1, 1, 1);
                }
            }
        }
        let changes = allocator.deal(round, true, round % 500 == 0);
        for ((part, change), acks) in parts.iter_mut().zip(changes).zip(acks) {
            let confirm = if acks > 0 || change.is_some_and(|(_, cut)| cut) { round } else { 0 };
            let allowance = change.map(|(allowance, _)| allowance);
            // A shard takes all that has arrived in one round, so only the two ends of a backlog matter.
            match part.incoming.back_mut().filter(|_| rng.u8(..20) > 0) {
                Some(last) => *last = (allowance.or(last.0), last.1 + acks, last.2.max(confirm)),
                None if allowance.is_some() || acks > 0 => {
                    part.incoming.push_back((allowance, acks, confirm))
                }
                None => {}
            }
        }
    }
    let handled: Vec<_> = busy.iter().map(|at| parts[*at].handled).collect();
    let (least, average) =
        (*handled.iter().min().unwrap(), handled.iter().sum::<u32>() / busy.len() as u32);
    assert!(least > 0 && 3 * least >= average, "seed {seed}: {handled:?}");
    most as i64 - i64::from(credit)
}

#[test]
fn credit_holds_and_busy_parts_are_served_alike() {
    for seed in 0..40 {
        assert!(play(seed, 0) <= 0, "seed {seed}");
    }
}

#[test]
fn parts_that_take_more_than_their_credit_are_noticed() {
    assert!((0..40).any(|seed| play(seed, 2) > 0));
}

#[test]
fn a_part_that_asks_for_a_little_leaves_the_others_some_handlers() {
    let mut allocator = CreditAllocator::new(4, 16, 1000, 0);
    let mut handlers = [0; 4];
    let mut deal = |allocator: &mut CreditAllocator| {
        for (at, change) in allocator.deal(1, true, false).into_iter().enumerate() {
            handlers[at] = change.map_or(handlers[at], |(allowance, _)| allowance.handlers);
        }
        handlers
    };
    (0..4).for_each(|at| _ = allocator.open(at));
    assert_eq!(deal(&mut allocator), [4; 4]);
    allocator.hear(0, CreditRequest { waiting: true, ..CreditRequest::default() });
    assert_eq!(deal(&mut allocator), [4; 4]);
    for (leases, expected) in [(4, [10, 2, 2, 2]), (6, [13, 1, 1, 1]), (3, [16, 0, 0, 0])] {
        assert!(allocator.sent(0, leases, leases));
        assert_eq!(deal(&mut allocator), expected);
    }
}

#[test]
fn a_fast_worker_is_served_by_a_few_parts_at_a_time_and_by_all_alike() {
    let (mut allocator, mut inbox) = (CreditAllocator::new(16, 1, 1000, 0), [0; 16]);
    let (mut handled, mut serving) = ([0; 16], 0);
    for at in 0..16 {
        allocator.open(at);
        let inbox_target = Duration::from_millis(100);
        allocator.hear(at, CreditRequest { waiting: true, alone: false, inbox_target });
    }
    for round in 1..=1000 {
        allocator.advance(Time::ZERO + Duration::from_millis(20 * round));
        for (at, events) in inbox.iter().enumerate() {
            allocator.freed(at, u32::from(*events > 0), *events, *events);
            handled[at] += events;
        }
        let before = inbox;
        for (at, change) in allocator.deal(round, true, false).into_iter().enumerate() {
            inbox[at] =
                change.map_or(before[at], |(it, _)| it.prefetch.max(it.handlers).min(it.credit));
            allocator.sent(at, u32::from(inbox[at] > 0), inbox[at]);
            allocator.confirmed(at, round);
        }
        serving += inbox.iter().filter(|events| **events > 0).count();
    }
    let (least, most) = (handled.iter().min().unwrap(), handled.iter().max().unwrap());
    assert!(*least > 50_000 && 20 * least > 19 * most, "{handled:?}");
    assert!(serving < 7 * 1000, "{serving}");
}
