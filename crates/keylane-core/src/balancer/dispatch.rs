//! Which lane goes next, and to which worker.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::time::Duration;

use smallvec::SmallVec;

use super::list::Place;
use super::{Turn, Worker, WorkerId, WorkerStatus};
use crate::ledger::{LaneId, OnOverflow, Queue, WARMED};

/// A dispatch stops once it has met this many events that have run out, and goes on when their records are
/// applied. Otherwise a whole backlog could end up in one batch.
const EXPIRED_AT_ONCE: u64 = 16_384;

/// How long other keys are kept out of an inbox to make room for a suspect, and again while it runs.
///
/// The time doubles with each loss in company. So an innocent event that is merely slow delays the others only briefly, while
/// one that kills its worker, however slowly, is in the end alone when it does.
pub(super) fn isolation_time(queue: &Queue, lane: LaneId) -> Duration {
    let losses = queue.lanes()[lane].trouble().map_or(0, |trouble| trouble.losses);
    Duration::from_millis(100) * (1 << losses.min(20))
}

/// Keeps lower priorities from starving while higher ones are ready.
#[derive(Default)]
pub(super) struct Shares {
    /// What the lower priorities are owed, in hundredths of an event.
    owed: i64,
    /// The lower priority that was served last. They take turns.
    last: u8,
}

impl Shares {
    /// Picks one of the priorities whose bits are set.
    fn pick(&self, ranks: u16, share: u32) -> Option<u8> {
        let top = ranks.checked_ilog2()?;
        let lower = ranks & !(1 << top);
        if self.owed < i64::from(100 - share) {
            return Some(top as u8);
        }
        let below_last = lower & ((1 << self.last) - 1);
        Some(below_last.checked_ilog2().or(lower.checked_ilog2()).unwrap_or(top) as u8)
    }

    fn served(&mut self, ranks: u16, rank: u8, events: u32, share: u32) {
        if ranks >> rank > 1 {
            self.owed -= i64::from(events) * i64::from(100 - share);
            self.last = rank;
        } else if ranks.count_ones() > 1 {
            self.owed += i64::from(events) * i64::from(share);
        } else {
            self.owed = 0;
        }
    }
}

/// The workers that have room, least loaded first, in one heap for each `min_priority`. Entries go stale
/// as inboxes fill, and are corrected when they reach the top.
type Pools = Vec<(u8, BinaryHeap<Reverse<((u64, u64), WorkerId)>>)>;

impl Turn<'_> {
    pub(super) fn dispatch(&mut self) {
        let mut extendable = std::mem::take(&mut self.state.extendable);
        extendable.retain(|token| {
            self.state
                .leases
                .find(*token)
                .inspect(|at| self.state.leases[*at].listed = false)
                .is_some()
        });
        self.state.asking.clearing = None;
        self.measure_reply_room();
        if self.is_open() && !self.is_stopped() {
            self.state.most_dead = self.state.counters.dead_lettered + EXPIRED_AT_ONCE;
            let clearing = self.serve_suspects();
            self.state.clearing_until.take_if(|_| clearing.is_none());
            // A pressing lane goes ahead of the ready ones; any other takes only what they leave.
            extendable.retain(|token| !self.extend(*token, true, clearing));
            self.serve_ready(clearing);
            if self.state.stopped_by.is_none() && clearing.is_none() {
                extendable.iter().for_each(|token| _ = self.extend(*token, false, None));
            }
        }
        for worker in std::mem::take(&mut self.state.served) {
            self.deliver(worker);
        }
        self.answer_overdue_pulls();
        self.await_reply_room();
    }

    fn is_stopped(&mut self) -> bool {
        let settings = self.queue.settings();
        let worker = self.state.stopped_by.and_then(|worker| self.state.workers.get(worker));
        let full =
            worker.is_some_and(|it| it.is_listening() && !it.has_room(settings.inbox_target));
        self.state.stopped_by.take_if(|_| !full || settings.on_overflow != OnOverflow::Stop);
        self.state.stopped_by.is_some()
    }

    /// Sends suspects to inboxes that are small enough. If none is, returns the worker that gets nothing
    /// else until its inbox has drained that far, or until the suspect's [`isolation_time`] has passed.
    fn serve_suspects(&mut self) -> Option<WorkerId> {
        // Bounded, since those that no worker may take go to the back.
        for _ in 0..self.state.suspects.count().min(1024) {
            let id = self.state.suspects.first().filter(|_| self.may_grant())?;
            let lane = &self.queue.lanes()[id];
            let company = lane.trouble().and_then(|trouble| trouble.company).unwrap_or(1);
            let able = self
                .state
                .workers
                .iter()
                .filter(|(_, it)| it.is_listening() && it.min_priority <= lane.rank())
                // A stream with no name only watches for keys, for a pull that waits.
                .filter(|(_, it)| !(it.streaming && it.name.is_empty()));
            let fits = |it: &Worker| {
                it.inbox < company && it.credit() > 0 && (company > 1 || !it.has_strangers())
            };
            let asked = |it: &Worker| it.share.as_ref().is_some_and(|share| share.told.alone);
            // One that holds a suspect already would make this one wait for it.
            let emptiest = able
                .min_by_key(|(_, it)| (!fits(it), !it.suspects.is_empty(), !asked(it), it.inbox));
            // A worker that pulls decides for itself when its inbox drains, so holding back idles it. But one
            // that always pulls before it acks would never take the suspect.
            let since = self.state.spots[id].time;
            let overdue = since + self.queue.settings().lease_timeout <= self.now;
            let waited = self.state.clearing_until.is_some_and(|until| until <= self.now);
            let target = self.queue.settings().inbox_target;
            match emptiest {
                Some((worker, it)) if fits(it) || (waited && it.has_room(target)) => {
                    self.state.clearing_until = None;
                    self.grant(id, worker);
                }
                Some((worker, it)) if it.streaming || overdue => {
                    self.state
                        .clearing_until
                        .get_or_insert(self.now + isolation_time(self.queue, id));
                    self.state.asking.clearing = Some(worker).filter(|_| company == 1);
                    return Some(worker);
                }
                None if !self.state.workers.values().any(Worker::is_listening) => break,
                _ => self.state.relink(id, Place::Suspect, since),
            }
        }
        None
    }

    fn serve_ready(&mut self, clearing: Option<WorkerId>) {
        let settings = self.queue.settings();
        let (target, policy, share) =
            (settings.inbox_target, settings.on_overflow, settings.low_priority_share.0);
        if policy == OnOverflow::Defer {
            self.serve_deferred(clearing);
        }
        if self.state.ready.occupied() == 0 {
            return;
        }
        let (mut pools, mut warm, mut ahead) = (self.pools(clearing), 0, 1);
        while self.may_grant() {
            // Priorities that no worker with room would take are left out.
            let Some(floor) = self.refresh(&mut pools) else { break };
            let ranks = self.state.ready.occupied() >> floor << floor;
            let Some(rank) = self.state.shares.pick(ranks, share) else { break };
            let lane = self.state.ready.list(rank).first().expect("an occupied list");

            // Ever more at a time, since there is no telling how many will be granted.
            if warm == 0 {
                let next = self.state.ready.list(rank).iter(&self.state.spots).take(ahead);
                self.queue.lanes().warm_fronts(&next.collect::<SmallVec<[_; WARMED]>>());
                (warm, ahead) = (ahead, WARMED.min(2 * ahead));
            }
            warm -= 1;

            let owner = self.state.spots[lane].owner.map(|id| (id, &self.state.workers[id]));
            let worker =
                match owner.filter(|(id, it)| it.min_priority <= rank && Some(*id) != clearing) {
                    Some((owner, it)) if it.has_room(target) => owner,
                    Some((_, it))
                        if it.streaming
                            && it.status == WorkerStatus::Active
                            && policy == OnOverflow::Defer =>
                    {
                        self.state.relink(lane, Place::Deferred(rank), self.now);
                        continue;
                    }
                    Some((owner, it))
                        if it.streaming
                            && it.status == WorkerStatus::Active
                            && policy == OnOverflow::Stop =>
                    {
                        self.state.stopped_by = Some(owner);
                        break;
                    }
                    _ => {
                        let able = pools.iter().filter(|(min_priority, _)| *min_priority <= rank);
                        let Reverse((_, least_loaded)) = able
                            .filter_map(|(_, pool)| pool.peek())
                            .max()
                            .expect("a pool at the floor");
                        *least_loaded
                    }
                };
            let events = self.grant(lane, worker);
            self.state.shares.served(ranks, rank, events, share);
        }
    }

    /// Gives each worker the lanes that have waited for it, unless more urgent ones are ready.
    fn serve_deferred(&mut self, clearing: Option<WorkerId>) {
        let settings = self.queue.settings();
        let (target, share) = (settings.inbox_target, settings.low_priority_share.0);
        let waited_for = self
            .state
            .workers
            .iter()
            .filter(|(id, it)| it.deferred.occupied() != 0 && Some(*id) != clearing);
        for worker in waited_for.map(|(id, _)| id).collect::<Vec<_>>() {
            while self.may_grant() && self.state.workers[worker].has_room(target) {
                let deferred = &self.state.workers[worker].deferred;
                let ranks = deferred.occupied() | self.state.ready.occupied();
                let Some(rank) = self.state.shares.pick(ranks, share) else { break };
                let Some(lane) =
                    deferred.list(rank).first().or_else(|| self.fallback(worker, rank))
                else {
                    break;
                };
                let events = self.grant(lane, worker);
                self.state.shares.served(ranks, rank, events, share);
            }
        }
    }

    /// The deferred lane to serve when it is the turn of a priority of which this worker has none: its most
    /// urgent one, unless the next ready lane of that priority could use the room.
    fn fallback(&self, worker: WorkerId, rank: u8) -> Option<LaneId> {
        let it = &self.state.workers[worker];
        let next = self.state.ready.list(rank).first()?;
        let wanted = it.min_priority <= rank
            && self.state.spots[next].owner.is_none_or(|owner| owner == worker);
        if wanted {
            Some(next)
        } else {
            it.deferred.list(it.deferred.occupied().checked_ilog2()? as u8).first()
        }
    }

    fn pools(&mut self, clearing: Option<WorkerId>) -> Pools {
        let target = self.queue.settings().inbox_target;
        let mut pools = Pools::new();
        for (id, worker) in self
            .state
            .workers
            .iter()
            .filter(|(id, it)| it.has_room(target) && Some(*id) != clearing)
        {
            let at =
                pools.binary_search_by_key(&worker.min_priority, |(min_priority, _)| *min_priority);
            let at = at
                .inspect_err(|at| pools.insert(*at, (worker.min_priority, BinaryHeap::new())))
                .unwrap_or_else(|at| at);
            pools[at].1.push(Reverse((worker.load(target), id)));
        }
        pools
    }

    /// Corrects the top of each pool, and returns the lowest `min_priority` that still has a worker.
    fn refresh(&self, pools: &mut Pools) -> Option<u8> {
        let target = self.queue.settings().inbox_target;
        for (_, pool) in pools.iter_mut() {
            while let Some(mut top) = pool.peek_mut() {
                let Reverse((known, id)) = *top;
                match self
                    .state
                    .workers
                    .get(id)
                    .filter(|worker| worker.has_room(target))
                    .map(|it| it.load(target))
                {
                    None => _ = PeekMut::pop(top),
                    Some(load) if load != known => *top = Reverse((load, id)),
                    Some(_) => break,
                }
            }
        }
        pools.iter().find(|(_, pool)| !pool.is_empty()).map(|(min_priority, _)| *min_priority)
    }
}
