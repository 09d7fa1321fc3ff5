//! One step of a leader: it runs the balancers that have input or a due wake-up, and then proposes the next batch.

use super::Effects;
use super::leader::{ActiveLeader, Leader};
use crate::ledger::{EventId, QueueId, Record, TOKEN_BLOCK};
use crate::limits::BATCH_BYTES;

/// While this many batches are uncommitted, a small batch is held back to grow, because each batch has a fixed
/// cost.
const PIPELINE: usize = 4;

impl ActiveLeader<'_> {
    pub fn step(&mut self) -> Effects {
        let has_leader_lease = self.now < self.leader.lease_until;
        if !std::mem::replace(&mut self.leader.context.has_leader_lease, has_leader_lease)
            && has_leader_lease
        {
            self.mark_all_dirty();
        }
        let since = self.leader.context.blocked_since.unwrap_or(self.now);
        self.leader.context.blocked_since = Some(since).filter(|_| !self.leader.has_room());
        if self.leader.is_serving() {
            self.raise_version();
        }
        while let Some(&(_, id)) = self.leader.wakes.first().filter(|(due, _)| *due <= self.now) {
            self.leader.wakes.pop_first();
            self.leader.mark_dirty(id).wake = None;
        }
        // Repeat until nothing is dirty. A failed send frees a lane, and so does disconnecting a worker that does
        // not read.
        loop {
            for id in std::mem::take(&mut self.leader.dirty) {
                self.advance(id);
            }
            self.execute_effects();
            self.flush_mailboxes();
            if self.leader.dirty.is_empty() {
                break;
            }
        }

        let leader = &mut *self.leader;
        let tokens = &leader.context.tokens;
        if leader.is_serving()
            && tokens.end - tokens.start < TOKEN_BLOCK / 2
            && !leader.asked_for_tokens
        {
            leader.context.draft.add(&Record::Tokens);
            leader.asked_for_tokens = true;
        }
        let (proposals, draft) = (&mut leader.proposals, &mut leader.context.draft);
        leader.draft_due =
            Some(proposals.last_proposed + draft.max_delay().min(self.options.ack_gap))
                .filter(|due| self.now < *due && !proposals.forced);
        let waits = leader.draft_due.is_some() || proposals.in_flight() >= PIPELINE;
        if !waits || draft.size() >= BATCH_BYTES {
            proposals.propose(draft, self.now);
        }
        leader.cache.trim(self.now);
        leader.last_step = self.now;
        // Every read names events, and storage knows only bodies.
        for id in leader.delivery.fetches.iter_mut().flat_map(|fetch| &mut fetch.ids) {
            *id = self.ledger.body_of(EventId(*id)).0;
        }
        Effects {
            proposals: std::mem::take(&mut leader.proposals.unsubmitted),
            fetches: std::mem::take(&mut leader.delivery.fetches),
            notes: std::mem::take(&mut leader.context.notes),
            envelopes: std::mem::take(&mut leader.envelopes),
            transfers: std::mem::take(&mut leader.transfers),
            shipments: std::mem::take(&mut leader.shipments),
            garbage: std::mem::take(&mut leader.garbage),
        }
    }

    fn advance(&mut self, id: QueueId) {
        if self.with_balancer_unscheduled(id, |balancer| balancer.advance()).is_none() {
            return;
        }
        let Leader { queues, wakes, memory, context, .. } = &mut *self.leader;
        let (Some(state), Some(queue)) = (queues.get_mut(&id), self.ledger.queue(id)) else {
            return;
        };
        let wake = state.balancer.next_wake(queue, context.applied, self.now);
        if wake != state.wake {
            state.wake.map(|old| wakes.remove(&(old, id)));
            wakes.extend(wake.map(|new| (new, id)));
        }
        *memory = *memory + queue.memory() - state.memory;
        (state.wake, state.memory, state.dirty) = (wake, queue.memory(), false);
    }
}
