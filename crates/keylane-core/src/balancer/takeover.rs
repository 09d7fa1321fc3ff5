//! The start of a new leader, which must not grant a key that an earlier leader's worker may still hold.
//!
//! The leader waits until every logged worker has reconnected and listed its leases, or until the grace period has
//! passed. The leases of pulls are logged themselves, so the leader adopts those at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::fence::Fence;
use super::lane_state::Place;
use super::{ActiveBalancer, Balancer, Token, Worker};
use crate::ledger::{
    DeadLetters, EventId, EventRef, HANDOVER_VERSION, Handover, HeldLease, HolderChange,
    LaneChange, LaneId, LanePosition, LoggedWorker, PulledLease, Queue, Time, WorkerUid,
};

/// A new leader's wait for the workers of the leaders before it.
pub(super) struct Takeover {
    /// The logged workers that have not reconnected yet.
    pub absent: Arc<BTreeMap<WorkerUid, LoggedWorker>>,
    pub until: Time,
    /// Events may have been sent to workers that the ledger does not list.
    unlisted: bool,
    /// A worker is running an event whose lane is unknown, so the wait must not end early.
    pub unnamed: bool,
    /// The dead letters at the takeover. An operator may remove some before a worker lists them in a lease.
    dead: DeadLetters,
    /// Earlier leaders used the tokens and ids below these.
    pub first_token: Token,
    pub first_id: EventId,
}

impl Balancer {
    /// When this leader may grant its first lease, unless all former workers are back before that.
    pub(super) fn opens_at(&self, queue: &Queue) -> Time {
        let workers_back = self.takeover.as_ref().map_or(Time::ZERO, |it| it.until);
        match queue.settings().handover {
            Handover::AfterLease => workers_back.max(queue.old_leases_end()),
            Handover::AfterGrace | Handover::OnDisconnect => workers_back,
        }
    }
}

impl ActiveBalancer<'_> {
    /// Starts the wait, once this leader's takeover record is applied.
    pub fn take_over(&mut self) {
        let holders = self.queue.holders().clone();
        let grace = holders.workers.values().map(|worker| worker.grace).max().unwrap_or_default();
        self.state.last_taken_away = Token(self.context.tokens.start.saturating_sub(1));
        self.state.takeover = Some(Takeover {
            absent: holders.workers,
            until: self.now + grace,
            unlisted: !self.logs_holders(),
            unnamed: false,
            dead: self.queue.dead().clone(),
            first_token: Token(self.context.tokens.start),
            first_id: self.context.draft.next_id(),
        });
        (self.state.took_over, self.state.is_recounting) = (self.now, true);
        self.state.lender.take_over(self.now);
        self.inherit_throttles();
        if !holders.pulled.is_empty() {
            self.inherit_pulls(holders.pulled.values().map(|pulled| &**pulled));
        }
    }

    /// Adopts the logged leases of pulls. Renewals are not logged, so each lease gets its whole `ttl` again.
    fn inherit_pulls<'a>(&mut self, pulls: impl Iterator<Item = &'a PulledLease>) {
        let puller = Worker {
            concurrency: 1,
            max_inbox: u32::MAX,
            ended_by_server: true,
            ..Worker::default()
        };
        let puller = self.state.workers.insert(puller);
        for PulledLease { lease: held, ttl } in pulls {
            let Some(lane) = self.lane_of(held) else { continue };
            if let Some(at) = self.adopt(puller, lane, held, *ttl) {
                self.state.leases[at].logged = true;
            } else {
                let fence = self.fence_for(puller, held, self.now + *ttl);
                self.add_fence(lane, Token(held.token), Fence { logged: true, ..fence });
            }
        }
        self.remove_if_unused(puller);
    }

    /// Ends the wait for former workers, if it is over.
    pub(super) fn end_takeover(&mut self) {
        let over =
            |it: &mut Takeover| it.until <= self.now || (it.absent.is_empty() && !it.unnamed);
        let settled = self.state.pending_batch <= self.context.applied;
        let Some(takeover) = self.state.takeover.take_if(|it| settled && over(it)) else { return };
        if takeover.unlisted || !takeover.absent.is_empty() {
            self.mark_maybe_sent_below(takeover.first_id);
        }
        takeover.absent.keys().for_each(|uid| self.log_holders(HolderChange::Left(*uid)));
        // With `on_loss = drop`, taken events that no worker resumed become dead letters, unless no handler can
        // have seen them.
        for lane in self.queue.lanes().taken() {
            if matches!(self.state.lane_states[lane].place, Place::Leased(_)) {
                continue;
            }
            let events = self.queue.taken_events(lane);
            match self.count_maybe_seen(lane, events.iter().copied()) > 0 {
                true => self.dead_letter(lane, events, Queue::DROPPED_AT_TAKEOVER, true),
                false => self.change_lane(lane, LaneChange::Take(LanePosition::default())),
            }
            self.place(lane);
        }
    }

    /// Whether an event left its lane as a dead letter, as opposed to being acked.
    pub(super) fn is_dead_letter(&self, id: EventId) -> bool {
        let at_takeover = self.state.takeover.as_ref().and_then(|takeover| takeover.dead.get(id));
        at_takeover.or(self.queue.dead().get(id)).is_some()
    }

    /// How many of `events` a handler may have seen under an earlier lease, counted through the last such event.
    pub(super) fn count_maybe_seen(
        &self,
        lane: LaneId,
        mut events: impl DoubleEndedIterator<Item = EventRef> + ExactSizeIterator,
    ) -> usize {
        let below = self.state.maybe_sent_below.max(self.queue.holders().maybe_sent_below);
        let lane = &self.queue.lanes()[lane];
        events
            .rposition(|event| event.id < below || lane.was_sent(event))
            .map_or(0, |last| last + 1)
    }

    pub(super) fn mark_maybe_sent_below(&mut self, id: EventId) {
        if self.queue.lanes().totals().events > 0 {
            self.state.maybe_sent_below = id;
            self.log_maybe_sent();
        }
    }

    /// Logs that a handler saw these events under an earlier leader's lease.
    ///
    /// The whole queue waits for this record. The lane itself is not marked as pending, because that would stop
    /// another worker from resuming a later lease on it.
    pub(super) fn log_given_up(&mut self, lane: LaneId, held: &HeldLease, first_id: EventId) {
        let newest = EventId(first_id.0 - 1);
        let last = held.ids.iter().copied().max().unwrap_or(newest).min(newest);
        if self.context.version >= HANDOVER_VERSION {
            self.propose_for_lane(lane, LaneChange::Sent(self.queue.lanes()[lane].through(last)));
        }
        self.state.pending_batch = self.context.draft.sequence();
    }

    pub(super) fn log_maybe_sent(&mut self) {
        let below = self.state.maybe_sent_below;
        if self.context.version >= HANDOVER_VERSION && self.queue.holders().maybe_sent_below < below
        {
            self.log_holders(HolderChange::MaybeSentBelow(below));
        }
    }
}
