//! Both ends of a transfer from an outbox: reading and encoding its events, and adding them to the target's log.

use std::time::Duration;

use bytes::Bytes;

use super::delivery_queue::FetchTarget;
use super::leader::ActiveLeader;
use super::proposals::RecordWaiter;
use super::{Body, Reply};
use crate::balancer::{PlannedTransfer, TargetLayout, TransferId};
use crate::batch::{Bodies, BodiesBuilder, Damage};
use crate::ledger::{
    Code, Digest, Due, NewTimer, Origin, OutboxEvent, Outcome, PIPELINE_VERSION, Push, PushOptions,
    PushSize, PushedEvent, Queue, Record, Refusal, Time,
};

/// A backup's hold ends after this time unless it is renewed.
pub const HOLD_TIME: Duration = Duration::from_secs(10);

/// Events for one partition of another queue. The driver sends them there as a [`super::Request::Transfer`], and must
/// answer with a [`super::Request::EndTransfer`], whatever happens.
#[derive(Debug)]
pub struct Transfer {
    planned: Box<PlannedTransfer>,
    bodies: Vec<Bytes>,
    /// When its events were chosen. Their delays count from then.
    time: Time,
}

impl Transfer {
    pub fn id(&self) -> &TransferId {
        &self.planned.id
    }

    /// The record for the target's log, and its framed bodies. This copies every event, so the shard leaves it to
    /// the driver.
    pub fn encode(self) -> (Bytes, Bytes) {
        let PlannedTransfer { id, head, events } = *self.planned;
        let mut framed = BodiesBuilder::with_capacity(
            self.bodies.iter().map(|it| it.len() + Bodies::FRAME).sum(),
        );
        let (mut pushed, mut timers) = (Vec::with_capacity(events.len()), Vec::new());
        for (position, (OutboxEvent { key, options, .. }, body)) in
            (0..).zip(events.iter().zip(&self.bodies))
        {
            let options = options.as_ref().map(|options| {
                let dedup =
                    (!options.dedup_id.is_empty()).then(|| Digest::new(key, &options.dedup_id));
                let mut delay = options.due.since(self.time);
                if let Some(name) = &options.timer {
                    timers.push((
                        position,
                        NewTimer { name, due: Due::After(std::mem::take(&mut delay)) },
                    ));
                }
                PushOptions { dedup, delay, ..PushOptions::default() }
            });
            let size = framed.push(|copy| copy.extend_from_slice(body));
            pushed.push(PushedEvent { key, kind: Body::kind_of(body), size, options });
        }
        let mut record = Vec::with_capacity(64 + 32 * events.len());
        let push = Push { queue: &id.target, number: None, events: pushed };
        Record::Transfer(head, timers, push).encode(&mut record);
        (record.into(), framed.finish().framed().clone())
    }
}

/// A transfer that has reached the node of its target.
#[derive(Clone, Debug)]
pub struct IncomingTransfer {
    queue: String,
    layout: TargetLayout,
    origin: Origin,
    record: Bytes,
    bodies: Bodies,
}

impl IncomingTransfer {
    /// Checks what [`Transfer::encode`] has made, for its queue with this layout.
    pub fn decode((record, framed): (Bytes, Bytes), layout: TargetLayout) -> Result<Self, Refusal> {
        let unreadable = || Refusal::invalid("this node cannot read the transfer: upgrade it");
        let bodies = Bodies::from_framed(framed).ok_or_else(unreadable)?;
        let Ok((Record::Transfer(head, _, push), [])) = postcard::take_from_bytes(&record) else {
            return Err(unreadable());
        };
        if [head.ids.len(), push.events.len()] != [bodies.count() as usize; 2] {
            return Err(unreadable());
        }
        let origin = Origin::of_transfer(&head.sender.0, push.queue);
        Ok(Self { queue: push.queue.to_owned(), layout, origin, record: record.clone(), bodies })
    }
}

/// What a backup asks of a shard. While it holds all outboxes, its snapshots of different shards fit together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Start,
    /// This and `End` fail if the hold has been interrupted.
    Renew,
    End,
}

impl ActiveLeader<'_> {
    pub fn send_transfer(&mut self, planned: Box<PlannedTransfer>) {
        let ids: Vec<_> = planned.events.iter().map(OutboxEvent::id).collect();
        let bodies: Vec<_> = self.leader.cache.take(&ids).collect();
        let missing = ids.iter().zip(&bodies).filter(|(_, body)| body.is_empty());
        let missing: Vec<_> = missing.map(|(id, _)| id.0).collect();
        let transfer = Transfer { planned, bodies, time: self.now };
        match missing.is_empty() {
            true => self.leader.transfers.push(transfer),
            false => self.leader.delivery.fetch(missing, FetchTarget::Transfer(transfer)),
        }
    }

    pub fn fetched_transfer(&mut self, mut transfer: Transfer, read: &[Result<Bytes, Damage>]) {
        let mut damaged = Vec::new();
        let Transfer { planned, bodies, .. } = &mut transfer;
        let missing = planned.events.iter().zip(bodies).filter(|(_, body)| body.is_empty());
        for ((event, body), read) in missing.zip(read) {
            match read {
                Ok(read) => body.clone_from(read),
                Err(damage) => damaged.push((event, damage)),
            }
        }
        let Some(&(event, damage)) = damaged.first() else {
            return self.leader.transfers.push(transfer);
        };
        self.note_damage(damage, Some((planned.id.source, &event.key)));
        self.with_balancer(planned.id.source, |it| it.end_damaged_transfer(&planned.id, &damaged));
    }

    pub fn receive_transfer(&mut self, transfer: IncomingTransfer, reply: Reply<Outcome>) {
        let memory =
            self.memory_for_push(&transfer.queue, transfer.bodies.count().into(), &transfer.record);
        if let Err(refusal) = self.admit_transfer(&transfer, memory) {
            return drop(reply.send(Err(refusal)));
        }
        let (leader, IncomingTransfer { record, bodies, .. }) = (&mut *self.leader, transfer);
        leader.context.draft.add_encoded(&record, bodies.clone());
        leader.proposals.next.memory += memory;
        leader.proposals.await_record(&leader.context.draft, RecordWaiter::Transfer(reply, bodies));
    }

    fn admit_transfer(&mut self, transfer: &IncomingTransfer, memory: u64) -> Result<(), Refusal> {
        self.check_route(&transfer.queue, transfer.layout)?;
        self.check_version(PIPELINE_VERSION, "an event from another queue")?;
        if transfer.bodies.count() > 0 {
            self.check_disk_for_draining(transfer.record.len() + transfer.bodies.framed().len())?;
            // It frees about as much in its outbox, so it may go further than the acks that fill that. An empty queue
            // takes it in any case, or outboxes that have filled the memory could never drain.
            let is_empty =
                |queue: &Queue| queue.lanes().totals().events + queue.outbox().size().events == 0;
            let is_empty = self.ledger.queue_named(&transfer.queue).is_ok_and(is_empty);
            if !is_empty {
                self.check_memory_beyond_budget(memory, 2)?;
            }
        }
        match self.ledger.queue_named(&transfer.queue) {
            Ok(queue) if transfer.bodies.count() > 0 => {
                queue.check_room(PushSize { events: 1, bytes: 1, dedup_ids: 0 }, transfer.origin)
            }
            Err(_) if self.options.create_on_push => self.create_for_push(&transfer.queue),
            // Events are given up if their queue is missing. So only the log may say that, as this leader may be deposed.
            _ => Ok(()),
        }
    }

    pub fn hold_transfers(&mut self, hold: Hold) -> Result<(), Refusal> {
        // A child that opened after a restore would start at the old floor, and use ids and tokens again.
        let switching = self.ledger.queues().find(|queue| {
            self.leader.queues.get(&queue.id()).is_some_and(|it| it.balancer.is_switching(queue))
        });
        if let Some(name) = switching.filter(|_| hold != Hold::End).map(|queue| queue.name()) {
            let message = format!("queue {name:?} is switching to more shards: try again");
            return Err(Refusal::new(Code::Unavailable, message));
        }
        let until = &mut self.leader.context.transfers_held_until;
        if hold != Hold::Start && *until <= self.now {
            let message =
                "a shard has changed its leader or stalled while the backup began: try again";
            return Err(Refusal::new(Code::Unavailable, message));
        }
        *until = if hold == Hold::End { Time::ZERO } else { self.now + HOLD_TIME };
        self.mark_all_dirty();
        Ok(())
    }
}
