//! With `keep = latest`: removes the events that the ledger has noted as superseded, unless they are in a handler.
//!
//! A lane does not wait for such a removal, because a busy key always has another one on its way. A grant passes over
//! the superseded events instead.

use super::lane_state::Place;
use super::{ActiveBalancer, Balancer};
use crate::ledger::{Key, Lane, LaneChange, LaneId, Settings, Time};

/// The most events that one record removes.
const RECORD_EVENTS: usize = 10_000;

impl Balancer {
    /// When `debounce` lets a lane go.
    #[inline]
    pub(super) fn debounced_until(
        &self,
        settings: &Settings,
        id: LaneId,
        lane: &Lane,
    ) -> Option<Time> {
        let (quiet, longest) = settings.debounce_times()?;
        let Key::Named(_) = lane.key() else { return None };
        let first = self.burst_starts.get(&id).copied().unwrap_or(Time::MAX).min(lane.oldest()?);
        // Due times are rounded down to the millisecond.
        let last = lane.newest()? + std::time::Duration::from_millis(1);
        Some((last + quiet).min(first + longest))
    }
}

impl ActiveBalancer<'_> {
    /// Proposes to remove a lane's superseded events. With `must_wait`, the lane gets no lease until that is applied.
    /// The caller must place the lane afterwards.
    pub(super) fn drop_superseded(&mut self, id: LaneId, must_wait: bool) {
        let (lane, lane_state) = (&self.queue.lanes()[id], self.state.lane_states[id]);
        let Some(superseded) = lane.superseded() else { return };
        // A former worker or an SQS consumer may be handling any of them.
        let is_unknown = self.state.takeover.is_some()
            || self.queue.claimed_until(lane).is_some_and(|until| self.now < until);
        if is_unknown || lane_state.pending_batch > self.context.applied {
            return;
        }
        // A push touches a lane once for each event, and one removal is enough.
        if self.state.dropping.0 != self.context.applied {
            self.state.dropping = (self.context.applied, Default::default());
        }
        if !self.state.dropping.1.insert(id) && !must_wait {
            return;
        }
        let run = match lane_state.place {
            Place::Leased(at) => &self.state.leases[at].run[..],
            _ => &[],
        };
        // A run has no marked event after its first.
        let leased = run.first().map(|(event, _)| event);
        let events = superseded.iter().filter(|event| Some(*event) != leased).take(RECORD_EVENTS);
        let events: Vec<_> = events.copied().collect();
        let Some(oldest) = events.iter().filter_map(|it| Some(lane.slot(*it)?.due())).min() else {
            return;
        };
        if self.queue.settings().debounce.is_some() {
            let start = self.state.burst_starts.entry(id).or_insert(oldest);
            *start = oldest.min(*start);
        }
        // The failures of a superseded event must not be taken for those of the next one.
        let has_failed = lane.retry_state().is_some_and(|retry| events.contains(&retry.event));
        match must_wait || has_failed || events.len() == RECORD_EVENTS {
            true => self.change_lane(id, LaneChange::DropSuperseded(events)),
            false => _ = self.propose_for_lane(id, LaneChange::DropSuperseded(events)),
        }
    }
}
