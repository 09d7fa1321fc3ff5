//! Divides one worker's capacity among the partitions of its queue. It does no I/O and reads no clock.
//!
//! Each partition gets a share of three things: the worker's handlers, its prefetch (the events that it
//! handles in `inbox_target`), and its credit (the most events that it may hold). What an ack frees goes
//! to the partitions that have keys waiting, in shares or round-robin, so that none starves. The shares
//! follow the weights of the tenants that wait.
//!
//! Only the credit is a promise to the worker. So credit that is taken from one partition goes to another
//! only after the first has confirmed the reduction.

use std::time::Duration;

use keylane_core::{
    balancer::{Allowance, CreditRequest, Throughput},
    ledger::Time,
    limits::TOP_WEIGHT,
};

const MIN_RECLAIM_INTERVAL: Duration = Duration::from_millis(50);
const MAX_RECLAIM_INTERVAL: Duration = Duration::from_secs(1);

pub struct CreditAllocator {
    concurrency: u32,
    max_inbox: u32,
    target: Duration,
    throughput: Throughput,
    partitions: Vec<PartitionState>,
    handlers: Pool,
    prefetch: Pool,
    /// The partition that must have the inbox to itself, to try an event that may be crashing workers.
    exclusive: Option<usize>,
    /// Some partition has less than half of the free credit that it should have.
    is_short: bool,
}

#[derive(Clone, Default)]
struct PartitionState {
    open: bool,
    request: CreditRequest,
    /// The allowance that it was last sent.
    allowance: Allowance,
    /// Events that the worker has finished or released since the partition's last allowance.
    freed: u32,
    /// The higher credit that it may still be using, and the round that reduced it.
    revoked: (u32, u64),
    /// How long its last confirmation took.
    round_trip: Option<Duration>,
}

/// A resource that partitions use up and the worker frees: handlers or prefetch. Indexed by partition.
struct Pool {
    used: Vec<u32>,
    /// What each partition may use in addition to `used`.
    spare: Vec<u32>,
    freed: Vec<u32>,
    /// Whether each partition has used any since the last reclaim, or got its spare only after that.
    is_active: Vec<bool>,
    /// Whose turn it is in the round-robin, and how much of its quantum that partition has received.
    next: usize,
    received: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Demand {
    /// It gets nothing.
    Closed,
    Idle,
    /// It has keys waiting.
    Waiting,
}

impl Pool {
    fn new(count: usize, next: usize) -> Self {
        let zeros = vec![0; count];
        Self {
            used: zeros.clone(),
            spare: zeros.clone(),
            freed: zeros,
            is_active: vec![false; count],
            next,
            received: 0,
        }
    }

    fn take(&mut self, index: usize, count: u32) {
        self.used[index] += count;
        self.is_active[index] |= count > 0;
        self.spare[index] = self.spare[index].saturating_sub(count);
    }

    fn free(&mut self, index: usize, count: u32) {
        self.used[index] -= count;
        self.freed[index] += count;
    }

    fn total_used(&self) -> u32 {
        self.used.iter().sum()
    }

    /// Distributes what is unused of `total`. While others have keys waiting, an idle partition keeps only
    /// `idle_share` of its spare. `reclaim` also takes back what a waiting partition does not use. If the
    /// share for a weight of 1 would be smaller than `quantum`, they get that many quanta each, round-robin.
    fn allocate(
        &mut self,
        (total, quantum): (u32, u32),
        idle_share: impl Fn(u32) -> u32,
        (demands, weights): (&[Demand], &[u32]),
        reclaim: bool,
    ) {
        let (count, any_waiting) = (demands.len(), demands.contains(&Demand::Waiting));
        let mut left = total.saturating_sub(self.total_used());
        for (index, demand) in demands.iter().enumerate() {
            let freed = std::mem::take(&mut self.freed[index]);
            let kept = match demand {
                Demand::Closed => 0,
                Demand::Idle if any_waiting => idle_share(self.spare[index] + freed),
                Demand::Idle => (self.spare[index] + freed).max(idle_share(0)),
                Demand::Waiting if reclaim && !self.is_active[index] => 0,
                Demand::Waiting => self.spare[index],
            };
            self.spare[index] = kept.min(left);
            left -= self.spare[index];
        }
        let wanted = if any_waiting { Demand::Waiting } else { Demand::Idle };
        let recipients = (0..count).filter(|index| demands[*index] == wanted);
        let recipients: u32 = recipients.map(|index| weights[index]).sum();
        let (each, quantum) = match left / recipients.max(1) {
            each if any_waiting && each < quantum => (0, quantum),
            each => (each, 1),
        };
        let mut remainder = left - each * recipients;
        let in_turn = (self.next..self.next + count).map(|index| index % count);
        for index in in_turn.filter(|index| demands[*index] == wanted) {
            let (share, turn) = (each * weights[index], quantum.saturating_mul(weights[index]));
            let more = remainder.min(turn.saturating_sub(self.received).max(1));
            self.is_active[index] |= self.spare[index] == 0 && share + more > 0;
            (self.spare[index], remainder) = (self.spare[index] + share + more, remainder - more);
            if more > 0 {
                let done = self.received + more >= turn;
                (self.next, self.received) =
                    if done { (index + 1, 0) } else { (index, self.received + more) };
            }
        }
        if reclaim {
            self.is_active.fill(false);
        }
    }
}

impl CreditAllocator {
    /// `next` is where the round-robin starts, so that different workers serve different partitions first.
    pub fn new(count: usize, concurrency: u32, max_inbox: u32, next: usize) -> Self {
        Self {
            concurrency: concurrency.min(max_inbox),
            max_inbox,
            target: Duration::ZERO,
            throughput: Throughput::default(),
            partitions: vec![PartitionState::default(); count],
            handlers: Pool::new(count, next % count),
            prefetch: Pool::new(count, next % count),
            exclusive: None,
            is_short: false,
        }
    }

    /// Call this before reporting anything that happened at `now`.
    pub fn advance(&mut self, now: Time) {
        let busy = self.handlers.total_used().min(self.concurrency);
        self.throughput.advance(now, busy, self.target.max(Duration::from_millis(1)));
    }

    /// Records that a partition has responded. Returns false if it was already open.
    pub fn open(&mut self, index: usize) -> bool {
        let is_new = !std::mem::replace(&mut self.partitions[index].open, true);
        if is_new {
            // Start over, or the first partition to respond would keep everything.
            self.handlers.spare.fill(0);
            self.prefetch.spare.fill(0);
        }
        is_new
    }

    /// Records that a partition's stream has ended. Call `on_lost` for all its leases first.
    pub fn close(&mut self, index: usize) {
        self.partitions[index] = PartitionState::default();
    }

    pub fn on_request(&mut self, index: usize, request: CreditRequest) {
        (self.partitions[index].request, self.target) = (request, request.inbox_target);
    }

    /// Records how long a partition took to confirm a request.
    pub fn on_round_trip(&mut self, index: usize, round_trip: Duration) {
        self.partitions[index].round_trip = Some(round_trip);
    }

    /// How long a partition with waiting keys may leave its share unused.
    ///
    /// A share that is reclaimed while its leases are on their way gets used twice, and the surplus leases are
    /// recalled. On a busy server that would add to the load, so the interval grows when even the fastest partition
    /// is slow. One slow partition does not lengthen it, because the others could use the share.
    pub fn reclaim_interval(&self) -> Duration {
        let waiting = self.partitions.iter().filter(|partition| partition.request.waiting);
        let fastest = waiting.filter_map(|partition| partition.round_trip).min();
        (2 * fastest.unwrap_or_default()).clamp(MIN_RECLAIM_INTERVAL, MAX_RECLAIM_INTERVAL)
    }

    /// Whether keys are waiting while some of the worker's capacity is unused.
    pub fn can_reclaim(&self) -> bool {
        self.partitions.iter().any(|partition| partition.request.waiting)
            && self.handlers.spare.iter().chain(&self.prefetch.spare).any(|spare| *spare > 0)
    }

    /// Records a delivery. Returns whether the partition now lacks handlers that another has to spare.
    pub fn on_sent(&mut self, index: usize, leases: u32, events: u32) -> bool {
        self.handlers.take(index, leases);
        self.prefetch.take(index, events);
        let spare = &self.handlers.spare;
        self.partitions[index].request.waiting
            && spare[index] == 0
            && spare.iter().any(|it| *it > 0)
    }

    /// Records leases that the partition has taken away from the worker.
    pub fn on_lost(&mut self, index: usize, leases: u32, events: u32) {
        self.handlers.free(index, leases);
        self.prefetch.free(index, events);
    }

    /// Records leases and events that the worker has ended. It handled `finished` of the events.
    pub fn on_freed(&mut self, index: usize, leases: u32, events: u32, finished: u32) {
        self.on_lost(index, leases, events);
        self.partitions[index].freed += events;
        self.throughput.finished(finished);
    }

    /// Records that a round is confirmed. Returns whether that frees credit that another partition needs.
    pub fn on_confirmed(&mut self, index: usize, round: u64) -> bool {
        let revoked = &mut self.partitions[index].revoked;
        let freed = revoked.1 <= round && std::mem::take(revoked).0 > 0;
        freed && (self.is_short || self.exclusive.is_some())
    }

    /// Returns each partition's new allowance if it has changed, and whether its credit was reduced, which
    /// the partition must confirm. The allowances are sent in `round`, ahead of the worker's reports.
    pub fn allocate(
        &mut self,
        round: u64,
        accepts_work: bool,
        reclaim: bool,
    ) -> Vec<Option<(Allowance, bool)>> {
        let wants_exclusive = |index: &usize| self.partitions[*index].request.alone;
        self.exclusive = self
            .exclusive
            .filter(wants_exclusive)
            .or_else(|| (0..self.partitions.len()).find(wants_exclusive));
        let demand = |(index, partition): (usize, &PartitionState)| {
            let is_excluded = self.exclusive.is_some_and(|exclusive| exclusive != index);
            match partition.request.waiting {
                _ if !partition.open || !accepts_work || is_excluded => Demand::Closed,
                true => Demand::Waiting,
                false => Demand::Idle,
            }
        };
        let mut demands: Vec<_> = self.partitions.iter().enumerate().map(demand).collect();
        // Getting a handler back costs a round trip. So idle partitions give up only half of theirs at a
        // time, and only when a waiting partition has none.
        let is_starved =
            |(demand, spare): (&Demand, &u32)| *demand == Demand::Waiting && *spare == 0;
        let any_starved = demands.iter().zip(&self.handlers.spare).any(is_starved);
        let idle_share = |spare| if any_starved { spare / 2 } else { spare };
        let weights = self.weights();
        self.handlers.allocate((self.concurrency, 1), idle_share, (&demands, &weights), reclaim);
        // No key is waiting for a lease, but a hot key may need more prefetch to extend its lease.
        if !demands.contains(&Demand::Waiting) {
            let Pool { used, spare, freed, .. } = &self.prefetch;
            for (index, demand) in demands.iter_mut().enumerate() {
                if *demand == Demand::Idle && used[index] + freed[index] > spare[index] {
                    *demand = Demand::Waiting;
                }
            }
        }
        let prefetch_total =
            self.throughput.per_handler() * f64::from(self.concurrency) * self.target.as_secs_f64();
        // Serving a partition costs a wake-up and a sync. So a worker that empties its inbox several times
        // within `target` is served by a few partitions at a time. Each still gets a turn within `target`.
        let quantum = (prefetch_total as u32).saturating_sub(self.max_inbox) / demands.len() as u32;
        let prefetch_total = (prefetch_total as u32).min(self.max_inbox);
        let prefetch_total = if prefetch_total > self.concurrency { prefetch_total } else { 0 };
        // An idle partition keeps a reserve, so that it can send its next events without asking.
        let reserve = prefetch_total / (4 * demands.len() as u32);
        self.prefetch.allocate(
            (prefetch_total, quantum),
            |_| reserve,
            (&demands, &weights),
            reclaim,
        );

        let credits = self.credits(&demands);
        let leases = self.handlers.total_used().max(self.concurrency);
        let crowded = self.partitions.iter().any(|partition| partition.request.crowds);
        let mut changes = Vec::with_capacity(credits.len());
        for (index, (credit, alone)) in credits.into_iter().enumerate() {
            // With more leases than handlers, it is unknown which are running, so assume a proportional share.
            let running = u64::from(self.handlers.used[index]) * u64::from(self.concurrency)
                / u64::from(leases);
            let handlers = running as u32 + self.handlers.spare[index];
            let prefetch = self.prefetch.used[index] + self.prefetch.spare[index];
            let (allowance, partition) = (
                Allowance { handlers, prefetch, credit, alone, crowded },
                &mut self.partitions[index],
            );
            let freed = std::mem::take(&mut partition.freed);
            let before = partition.allowance.credit.saturating_sub(freed);
            partition.revoked.0 = partition.revoked.0.saturating_sub(freed);
            if credit < before {
                partition.revoked = (partition.revoked.0.max(before), round);
            }
            let changed = std::mem::replace(&mut partition.allowance, allowance) != allowance;
            changes.push(changed.then_some((allowance, credit < before)));
        }
        changes
    }

    /// The partitions' weights, in numbers that are as small as they can be, which keeps the turns short.
    fn weights(&self) -> Vec<u32> {
        let asked = self.partitions.iter().map(|partition| u64::from(partition.request.weight));
        let lightest = asked.clone().filter(|weight| *weight > 0).min().unwrap_or(1);
        // In twelfths of the lightest weight.
        let scaled = asked
            .map(|weight| (12 * weight / lightest).clamp(12, 12 * u64::from(TOP_WEIGHT)) as u32);
        let divisor =
            [12, 6, 4, 3, 2].into_iter().find(|it| scaled.clone().all(|weight| weight % it == 0));
        scaled.map(|weight| weight / divisor.unwrap_or(1)).collect()
    }

    /// Returns each partition's credit, and whether it has the inbox to itself.
    fn credits(&mut self, demands: &[Demand]) -> Vec<(u32, bool)> {
        let (used, indices) = (&self.prefetch.used, 0..demands.len());
        let mut left = self.max_inbox.saturating_sub(self.prefetch.total_used());
        let mut needed = vec![0; demands.len()];
        for pool in [&self.handlers, &self.prefetch] {
            for index in indices.clone() {
                let more = pool.spare[index].saturating_sub(needed[index]).min(left);
                (needed[index], left) = (needed[index] + more, left - more);
            }
        }
        let open = demands.iter().filter(|demand| **demand != Demand::Closed).count() as u32;
        let target_credit = |index: usize| match demands[index] {
            Demand::Closed => 0,
            _ => used[index] + needed[index] + left / open,
        };
        // While every partition has enough, leave the credit where it is, which saves messages.
        let all_have_enough = indices.clone().all(|index| {
            match (demands[index], self.partitions[index].allowance.credit) {
                (Demand::Closed, credit) => credit == 0,
                (_, credit) => credit >= used[index] + needed[index] + left / open / 2,
            }
        });

        // The most events that a partition can have in the inbox before it receives its new allowance.
        let committed = |index: usize| {
            let partition = &self.partitions[index];
            partition
                .allowance
                .credit
                .max(partition.revoked.0)
                .saturating_sub(partition.freed)
                .max(used[index])
        };
        let mut free = self.max_inbox.saturating_sub(indices.clone().map(committed).sum());
        let mut is_short = false;
        let credit = |index: usize| {
            let target_credit = if all_have_enough {
                self.partitions[index].allowance.credit
            } else {
                target_credit(index)
            };
            let more = target_credit.saturating_sub(committed(index)).min(free);
            free -= more;
            let alone = self.exclusive == Some(index)
                && (0..demands.len()).all(|it| it == index || committed(it) == 0);
            let credit = target_credit.min(committed(index) + more);
            is_short |= 2 * (target_credit - credit) > target_credit.saturating_sub(used[index]);
            (credit, alone)
        };
        let credits = indices.map(credit).collect();
        self.is_short = is_short;
        credits
    }
}

#[cfg(test)]
mod tests;
