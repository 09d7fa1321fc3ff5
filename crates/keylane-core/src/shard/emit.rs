//! Encodes the events that acks emit, and checks that the server has room for them.

use super::NewEvent;
use super::body::write_body;
use super::leader::ActiveLeader;
use super::proposals::RecordWaiter;
use crate::balancer::{Emitted, Settlement, Share, Stale, WorkerId};
use crate::batch::BodiesBuilder;
use crate::ledger::{EmitOptions, EmittedEvent, PIPELINE_VERSION, QueueId, Refusal, Time, append};

/// The most memory that an event takes in the outbox, beyond its part of the record.
const EVENT_MEMORY: u64 = 128;

/// Encodes the events that a settlement's acks emit. Like [`super::PushBuilder`], it runs on the listener's threads.
pub struct EmitBuilder {
    time: Time,
    shares: Vec<Share>,
    events: Vec<u8>,
    bodies: BodiesBuilder,
}

impl EmitBuilder {
    /// `bytes` is the expected size of the events, for preallocation.
    pub fn new(time: Time, bytes: usize) -> Self {
        let bodies = BodiesBuilder::with_capacity(bytes);
        Self { time, shares: Vec::new(), events: Vec::new(), bodies }
    }

    /// Adds an event of the ack at this position. The acks must come in order.
    pub fn add(&mut self, ack: u32, queue: &str, event: &NewEvent<'_>) {
        let NewEvent { key, dedup_id, delay, timer, .. } = *event;
        let size = self.bodies.push(|body| write_body(self.time, event, body));
        let options = Some(EmitOptions { dedup_id, delay, timer })
            .filter(|options| *options != EmitOptions::default());
        let start = self.events.len();
        append(&EmittedEvent { queue, key, size, options }, &mut self.events);
        match self.shares.last_mut() {
            Some(share) if share.ack == ack => {
                share.bytes.end = self.events.len();
                share.positions.end += 1;
            }
            last => {
                let first = last.map_or(0, |share| share.positions.end);
                let (bytes, positions) = (start..self.events.len(), first..first + 1);
                self.shares.push(Share { ack, bytes, positions });
            }
        }
    }

    pub fn finish(self) -> Option<Box<Emitted>> {
        let Self { shares, events, bodies, .. } = self;
        let is_empty = shares.is_empty();
        (!is_empty)
            .then(|| Box::new(Emitted { shares, events, bodies: bodies.finish(), refusal: None }))
    }
}

impl ActiveLeader<'_> {
    /// Passes a settlement to the balancer of a queue that exists, and returns its stale entries.
    pub fn settle_with_emits(
        &mut self,
        queue: QueueId,
        worker: Option<WorkerId>,
        settlement: &mut Settlement,
    ) -> Result<Vec<Stale>, Refusal> {
        let mut memory = 0;
        if let Some(emitted) = &mut settlement.emitted {
            self.check_version(PIPELINE_VERSION, "emitting an event")?;
            memory = u64::from(emitted.bodies.count()) * EVENT_MEMORY + emitted.events.len() as u64;
            // Handlers that pass events on must go on beyond the budget, or nothing might free memory.
            let in_memory = self.check_memory_beyond_budget(memory, 1);
            emitted.refusal = in_memory.and(self.check_disk_for_emit(queue, emitted.size())).err();
        }
        let settled = self.with_balancer(queue, |balancer| balancer.settle(worker, settlement));
        let settled = settled.expect("the queue exists")?;
        if let Some((first_id, bodies)) = settled.emitted {
            let leader = &mut *self.leader;
            leader.proposals.next.memory += memory;
            leader
                .proposals
                .await_record(&leader.context.draft, RecordWaiter::Emit(first_id, bodies));
        }
        Ok(settled.stale)
    }

    /// On a full disk, there must also be room to copy the whole outbox to its targets.
    fn check_disk_for_emit(&self, queue: QueueId, bytes: usize) -> Result<(), Refusal> {
        self.check_disk(bytes).or_else(|_| {
            let outbox = self.ledger.queue(queue).map_or(0, |it| it.outbox().size().bytes);
            self.check_disk_for_draining(2 * bytes + outbox as usize)
        })
    }
}
