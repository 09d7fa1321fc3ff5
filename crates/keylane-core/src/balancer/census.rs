//! The figures of a queue that change with time alone, and so can be found only by visiting its lanes.

use super::Balancer;
use crate::ledger::{Lane, Queue, Time};

/// With up to this many lanes, a census is taken on demand. With more, the one from the last sweep is used.
const EXACT_LANES: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// When the oldest unfinished event, or timer that is waiting to fire, became due.
    pub oldest: Option<Time>,
    /// Events with a claim in flight.
    pub in_flight: u64,
    /// Events that are not due yet.
    pub delayed: u64,
}

impl Census {
    pub(super) fn add(&mut self, queue: &Queue, lane: &Lane, now: Time) {
        self.oldest = [self.oldest, lane.oldest()].into_iter().flatten().min();
        self.delayed += lane.delayed(now) as u64;
        if let Some(claims) = lane.claims() {
            let now = queue.claim_time(now);
            self.in_flight += claims.list.iter().filter(|claim| now < claim.until).count() as u64;
        }
    }
}

impl Balancer {
    pub fn census(&self, queue: &Queue, now: Time) -> Census {
        let (census, timer) = (self.lane_census(queue, now), queue.timers().next_due());
        let oldest = [census.oldest, timer.filter(|due| *due <= now)].into_iter().flatten().min();
        Census { oldest, ..census }
    }

    fn lane_census(&self, queue: &Queue, now: Time) -> Census {
        let (lanes, mut census) = (queue.lanes(), Census::default());
        let events = lanes.totals().events;
        if events == 0 {
            return census;
        }
        // Every partition answers the same request, so they share the limit.
        if lanes.bound() > (EXACT_LANES / queue.partition().count() as usize).max(64) {
            // The queue may have shrunk since the sweep.
            let Census { oldest, in_flight, delayed } = self.sweep.census;
            let in_flight = in_flight.min(events);
            return Census { oldest, in_flight, delayed: delayed.min(events - in_flight) };
        }
        lanes.iter().for_each(|(_, lane)| census.add(queue, lane, now));
        census
    }
}
