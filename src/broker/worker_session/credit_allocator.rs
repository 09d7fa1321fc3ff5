//! Divides one worker among a queue's parts. It does no I/O and reads no clock.
//!
//! Three things are dealt: handlers, the events that suit the worker's pace, and its credit. What an ack frees goes
//! to the parts that have keys waiting, in equal shares or in turns, so room follows the work and no part starves.
//! Only credit is a promise to the worker: what is taken from one part is given to another once the first has
//! confirmed that.

use std::time::Duration;

use keylane_core::{
    balancer::{Allowance, CreditRequest, Throughput},
    ledger::Time,
};

pub struct CreditAllocator {
    concurrency: u32,
    max_inbox: u32,
    target: Duration,
    pace: Throughput,
    seats: Vec<Seat>,
    handlers: Pot,
    prefetch: Pot,
    /// The part that has the inbox to itself, or will once it has drained.
    sole: Option<usize>,
    /// Some part has under half of the credit that it is meant to have.
    short: bool,
}

#[derive(Clone, Default)]
struct Seat {
    open: bool,
    appetite: CreditRequest,
    /// What it was last told.
    allowance: Allowance,
    /// Events that the worker has finished or given back, and that the part has not been told of.
    freed: u32,
    /// What it may still have in the inbox on credit that has been cut, and the message that cut it.
    overhang: (u32, u64),
}

/// Something that the parts use up and the worker frees.
struct Pot {
    used: Vec<u32>,
    /// What each may use beyond that.
    slack: Vec<u32>,
    freed: Vec<u32>,
    /// Who is first when it does not divide evenly, and how much of its helping it has had.
    turn: usize,
    had: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Demand {
    Closed,
    Quiet,
    Hungry,
}

impl Pot {
    fn new(parts: usize, turn: usize) -> Self {
        Self { used: vec![0; parts], slack: vec![0; parts], freed: vec![0; parts], turn, had: 0 }
    }

    fn take(&mut self, part: usize, count: u32) {
        self.used[part] += count;
        self.slack[part] = self.slack[part].saturating_sub(count);
    }

    fn free(&mut self, part: usize, count: u32) {
        self.used[part] -= count;
        self.freed[part] += count;
    }

    fn all_used(&self) -> u32 {
        self.used.iter().sum()
    }

    /// While others are hungry, a quiet part has what `keeps` makes of its share. `afresh` takes back what hungry
    /// parts were given and have left unused. They take turns at getting `helping`, if equal shares are smaller.
    fn deal(
        &mut self,
        (total, helping): (u32, u32),
        keeps: impl Fn(u32) -> u32,
        demands: &[Demand],
        afresh: bool,
    ) {
        let (parts, contested) = (demands.len(), demands.contains(&Demand::Hungry));
        let mut left = total.saturating_sub(self.all_used());
        for (at, demand) in demands.iter().enumerate() {
            let freed = std::mem::take(&mut self.freed[at]);
            let kept = match demand {
                Demand::Closed => 0,
                Demand::Quiet if contested => keeps(self.slack[at] + freed),
                Demand::Quiet => (self.slack[at] + freed).max(keeps(0)),
                Demand::Hungry if afresh => 0,
                Demand::Hungry => self.slack[at],
            };
            self.slack[at] = kept.min(left);
            left -= self.slack[at];
        }
        let wanted = if contested { Demand::Hungry } else { Demand::Quiet };
        let takers = demands.iter().filter(|demand| **demand == wanted).count() as u32;
        let (each, helping) = match left / takers.max(1) {
            each if contested && each < helping => (0, helping),
            each => (each, 1),
        };
        let mut odd = left - each * takers;
        let first = self.turn;
        for at in (first..first + parts).map(|at| at % parts).filter(|at| demands[*at] == wanted) {
            let more = odd.min(helping.saturating_sub(self.had).max(1));
            (self.slack[at], odd) = (self.slack[at] + each + more, odd - more);
            if more > 0 {
                let done = self.had + more >= helping;
                (self.turn, self.had) = if done { (at + 1, 0) } else { (at, self.had + more) };
            }
        }
    }
}

impl CreditAllocator {
    /// Workers that begin with different `turn`s offer their handlers to different parts.
    pub fn new(parts: usize, concurrency: u32, max_inbox: u32, turn: usize) -> Self {
        Self {
            concurrency: concurrency.min(max_inbox),
            max_inbox,
            target: Duration::ZERO,
            pace: Throughput::default(),
            seats: vec![Seat::default(); parts],
            handlers: Pot::new(parts, turn % parts),
            prefetch: Pot::new(parts, turn % parts),
            sole: None,
            short: false,
        }
    }

    /// Call it before telling of anything that happened at `now`.
    pub fn advance(&mut self, now: Time) {
        let busy = self.handlers.all_used().min(self.concurrency);
        self.pace.advance(now, busy, self.target.max(Duration::from_millis(1)));
    }

    /// Returns whether that is news.
    pub fn open(&mut self, part: usize) -> bool {
        let news = !std::mem::replace(&mut self.seats[part].open, true);
        if news {
            // Or the first part to answer would have it all.
            self.handlers.slack.fill(0);
            self.prefetch.slack.fill(0);
        }
        news
    }

    /// The part's stream has ended, and all of its leases have been [`Self::lost`].
    pub fn close(&mut self, part: usize) {
        self.seats[part] = Seat::default();
    }

    pub fn hear(&mut self, part: usize, appetite: CreditRequest) {
        (self.seats[part].appetite, self.target) = (appetite, appetite.inbox_target);
    }

    pub fn is_contested(&self) -> bool {
        self.seats.iter().any(|seat| seat.appetite.waiting)
    }

    /// Returns whether the part now lacks handlers that another has to spare.
    pub fn sent(&mut self, part: usize, leases: u32, events: u32) -> bool {
        self.handlers.take(part, leases);
        self.prefetch.take(part, events);
        let slack = &self.handlers.slack;
        self.seats[part].appetite.waiting && slack[part] == 0 && slack.iter().any(|it| *it > 0)
    }

    /// The part has taken these back.
    pub fn lost(&mut self, part: usize, leases: u32, events: u32) {
        self.handlers.free(part, leases);
        self.prefetch.free(part, events);
    }

    /// The worker is done with these, and has handled `finished` of the events.
    pub fn freed(&mut self, part: usize, leases: u32, events: u32, finished: u32) {
        self.lost(part, leases, events);
        self.seats[part].freed += events;
        self.pace.finished(finished);
    }

    /// Returns whether that sets credit free which another part is waiting for.
    pub fn confirmed(&mut self, part: usize, sequence: u64) -> bool {
        let overhang = &mut self.seats[part].overhang;
        let freed = overhang.1 <= sequence && std::mem::take(overhang).0 > 0;
        freed && (self.short || self.sole.is_some())
    }

    /// The allowances that have changed, each with whether it must be confirmed. They go out under `sequence`,
    /// ahead of what the worker has reported. A worker that is not `listening` gets no new work.
    pub fn deal(
        &mut self,
        sequence: u64,
        listening: bool,
        afresh: bool,
    ) -> Vec<Option<(Allowance, bool)>> {
        let wants_it = |at: &usize| self.seats[*at].appetite.alone;
        self.sole = self.sole.filter(wants_it).or_else(|| (0..self.seats.len()).find(wants_it));
        let demand = |(at, seat): (usize, &Seat)| match seat.appetite.waiting {
            _ if !(seat.open && listening && self.sole.is_none_or(|sole| sole == at)) => {
                Demand::Closed
            }
            true => Demand::Hungry,
            false => Demand::Quiet,
        };
        let mut demands: Vec<_> = self.seats.iter().enumerate().map(demand).collect();
        // Getting a handler back takes a round trip, so they are taken by halves, and only from need.
        let lacks = |(demand, slack): (&Demand, &u32)| *demand == Demand::Hungry && *slack == 0;
        let need = demands.iter().zip(&self.handlers.slack).any(lacks);
        self.handlers.deal((self.concurrency, 1), |has| has >> u32::from(need), &demands, afresh);
        // No key waits for a lease, but a hot one may be waiting for more under the one that it has.
        if !demands.contains(&Demand::Hungry) {
            let Pot { used, slack, freed, .. } = &self.prefetch;
            for (at, demand) in demands.iter_mut().enumerate() {
                if *demand == Demand::Quiet && used[at] + freed[at] > slack[at] {
                    *demand = Demand::Hungry;
                }
            }
        }
        let paced =
            self.pace.per_handler() * f64::from(self.concurrency) * self.target.as_secs_f64();
        // Each part that is served costs a wake-up and a sync, so a worker that empties its inbox several times in
        // `target` is served by a few at a time. All still have their turn within that time.
        let helping = (paced as u32).saturating_sub(self.max_inbox) / demands.len() as u32;
        let paced = (paced as u32).min(self.max_inbox);
        let paced = if paced > self.concurrency { paced } else { 0 };
        // So that a quiet part's next event need not ask first.
        let reserve = paced / (4 * demands.len() as u32);
        self.prefetch.deal((paced, helping), |_| reserve, &demands, afresh);

        let credits = self.credits(&demands);
        let leases = self.handlers.all_used().max(self.concurrency);
        let mut changes = Vec::with_capacity(credits.len());
        for (at, (credit, alone)) in credits.into_iter().enumerate() {
            // With more leases than handlers, nobody here knows which are running.
            let running =
                u64::from(self.handlers.used[at]) * u64::from(self.concurrency) / u64::from(leases);
            let handlers = running as u32 + self.handlers.slack[at];
            let prefetch = self.prefetch.used[at] + self.prefetch.slack[at];
            let (allowance, seat) =
                (Allowance { handlers, prefetch, credit, alone }, &mut self.seats[at]);
            let freed = std::mem::take(&mut seat.freed);
            let before = seat.allowance.credit.saturating_sub(freed);
            seat.overhang.0 = seat.overhang.0.saturating_sub(freed);
            if credit < before {
                seat.overhang = (seat.overhang.0.max(before), sequence);
            }
            let changed = std::mem::replace(&mut seat.allowance, allowance) != allowance;
            changes.push(changed.then_some((allowance, credit < before)));
        }
        changes
    }

    /// Each part's credit, and whether it is alone.
    fn credits(&mut self, demands: &[Demand]) -> Vec<(u32, bool)> {
        let (used, parts) = (&self.prefetch.used, 0..demands.len());
        let mut left = self.max_inbox.saturating_sub(self.prefetch.all_used());
        let mut needed = vec![0; demands.len()];
        for pot in [&self.handlers, &self.prefetch] {
            for at in parts.clone() {
                let more = pot.slack[at].saturating_sub(needed[at]).min(left);
                (needed[at], left) = (needed[at] + more, left - more);
            }
        }
        let open = demands.iter().filter(|demand| **demand != Demand::Closed).count() as u32;
        let wish = |at: usize| match demands[at] {
            Demand::Closed => 0,
            _ => used[at] + needed[at] + left / open,
        };
        // While every part has enough, credit stays where it is, which saves messages.
        let content =
            parts.clone().all(|at| match (demands[at], self.seats[at].allowance.credit) {
                (Demand::Closed, credit) => credit == 0,
                (_, credit) => credit >= used[at] + needed[at] + left / open / 2,
            });

        // The most that a part can have in the inbox before it hears of this deal.
        let floor = |at: usize| {
            let seat = &self.seats[at];
            seat.allowance.credit.max(seat.overhang.0).saturating_sub(seat.freed).max(used[at])
        };
        let mut free = self.max_inbox.saturating_sub(parts.clone().map(floor).sum());
        let mut short = false;
        let credit = |at: usize| {
            let wish = if content { self.seats[at].allowance.credit } else { wish(at) };
            let more = wish.saturating_sub(floor(at)).min(free);
            free -= more;
            let alone =
                self.sole == Some(at) && (0..demands.len()).all(|it| it == at || floor(it) == 0);
            let credit = wish.min(floor(at) + more);
            short |= 2 * (wish - credit) > wish.saturating_sub(used[at]);
            (credit, alone)
        };
        let credits = parts.map(credit).collect();
        self.short = short;
        credits
    }
}

#[cfg(test)]
mod tests;
