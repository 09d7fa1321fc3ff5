//! Both ends of a shipment from a partition to its child, and the checks for requests to a queue that has grown.

use bytes::Bytes;

use super::Reply;
use super::delivery_queue::FetchTarget;
use super::leader::ActiveLeader;
use super::proposals::RecordWaiter;
use crate::balancer::{Shipment, ShipmentAnswer, Token, Whereabouts};
use crate::batch::{Bodies, BodiesBuilder, Damage};
use crate::ledger::{
    Cargo, Code, Copied, EventId, Queue, QueueChange, QueueId, Record, Refusal, Time,
};

/// The most memory that an event of a parcel takes, and that a key takes beyond its part of the record.
const EVENT_MEMORY: u64 = 32;
const KEY_MEMORY: u64 = 320;

impl Shipment {
    /// The message for the child, and its framed bodies. This copies every event, so the shard leaves it to the
    /// driver.
    pub fn encode(self) -> (Bytes, Bytes) {
        let message = (&self.id.queue, self.session, self.is_sealed, self.time, &self.cargo);
        let message = postcard::to_stdvec(&message).expect("a vector has room");
        let bytes = self.bodies.iter().map(|body| body.len() + Bodies::FRAME).sum();
        let mut framed = BodiesBuilder::with_capacity(bytes);
        self.bodies.iter().for_each(|body| _ = framed.push(|copy| copy.extend_from_slice(body)));
        (message.into(), framed.finish().framed().clone())
    }
}

/// A shipment that has reached the node of its child.
#[derive(Clone, Debug)]
pub struct IncomingShipment {
    queue: String,
    generation: u64,
    session: u64,
    is_sealed: bool,
    time: Time,
    cargo: Option<Cargo>,
    bytes: usize,
    bodies: Bodies,
}

impl IncomingShipment {
    /// Checks what [`Shipment::encode`] has made, for this generation of its queue.
    pub fn decode((message, framed): (Bytes, Bytes), generation: u64) -> Result<Self, Refusal> {
        let unreadable = || Refusal::invalid("this node cannot read the shipment: upgrade it");
        let (queue, session, is_sealed, time, cargo): (_, _, _, _, Option<Cargo>) =
            postcard::from_bytes(&message).map_err(|_| unreadable())?;
        let count = cargo.as_ref().map_or(0, Cargo::body_count);
        let bodies = Bodies::from_framed(framed).filter(|it| u64::from(it.count()) == count);
        let bodies = bodies.ok_or_else(unreadable)?;
        Ok(Self {
            queue,
            generation,
            session,
            is_sealed,
            time,
            cargo,
            bytes: message.len(),
            bodies,
        })
    }

    /// For tests that plant a fault.
    #[cfg(feature = "invariants")]
    pub fn cargo_mut(&mut self) -> &mut Option<Cargo> {
        &mut self.cargo
    }
}

impl ActiveLeader<'_> {
    pub fn ship(&mut self, shipment: Shipment) {
        match shipment.missing_bodies() {
            missing if missing.is_empty() => self.leader.shipments.push(shipment),
            missing => {
                let ids = missing.into_iter().map(|id| id.0).collect();
                self.leader.delivery.fetch(ids, FetchTarget::Ship(shipment));
            }
        }
    }

    pub fn fetched_shipment(&mut self, shipment: Shipment, read: Vec<Result<Bytes, Damage>>) {
        match read.into_iter().collect() {
            Ok(bodies) => self.leader.shipments.push(Shipment { bodies, ..shipment }),
            Err(damage) => {
                let failed = Err(Refusal::new(Code::Damaged, damage.to_string()));
                self.with_balancer(shipment.id.source, |it| it.end_shipment(&shipment.id, failed));
            }
        }
    }

    pub fn receive_shipment(
        &mut self,
        mut shipment: IncomingShipment,
        reply: Reply<ShipmentAnswer>,
    ) {
        let (id, memory) = match self.admit_shipment(&shipment) {
            Ok(admitted) => admitted,
            Err(refusal) => return drop(reply.send(Err(refusal))),
        };
        if let Some(cargo) = shipment.cargo.as_mut().filter(|_| self.now < shipment.time) {
            cargo.set_back(shipment.time.since(self.now));
        }
        let leader = &mut *self.leader;
        let change = match shipment.cargo {
            None => return self.answer_shipment(id, shipment.session, reply),
            Some(Cargo::Copies(copies)) => QueueChange::Copies(copies),
            Some(Cargo::Parcel(parcel)) => QueueChange::Parcel(parcel),
            Some(Cargo::Opening(opening)) => {
                // The ids within a batch are consecutive, so the jump needs a new batch.
                leader.proposals.propose(&mut leader.context.draft, self.now);
                let first = leader.context.draft.next_id().0;
                let reserved_ids = first..first + 1 + opening.events;
                leader.context.draft.skip_to(EventId(reserved_ids.end));
                let next_token = leader.context.tokens.start;
                QueueChange::Open { opening: Box::new(opening), reserved_ids, next_token }
            }
        };
        leader.context.draft.add(&Record::Queue(id, change));
        if shipment.bodies.count() > 0 {
            leader.context.draft.add_bodies(shipment.bodies);
        }
        leader.proposals.next.memory += memory;
        let waiter = RecordWaiter::Shipment(reply, shipment.session);
        leader.proposals.await_record(&leader.context.draft, waiter);
    }

    /// Returns the child, and the most memory that the shipment takes there.
    fn admit_shipment(&self, shipment: &IncomingShipment) -> Result<(QueueId, u64), Refusal> {
        self.check_generation(&shipment.queue, shipment.generation)?;
        let memory = match &shipment.cargo {
            None | Some(Cargo::Opening(_)) => 0,
            Some(Cargo::Copies(copies)) => {
                let memory = copies.iter().map(Copied::size).sum::<usize>() as u64;
                // The last copies are few, and all pushes to the queue wait for them.
                if !shipment.is_sealed {
                    self.check_memory(memory)?;
                }
                memory
            }
            Some(Cargo::Parcel(parcel)) => {
                let memory = EVENT_MEMORY * u64::from(shipment.bodies.count())
                    + KEY_MEMORY * parcel.keys.len() as u64
                    + shipment.bytes as u64;
                // The parent has freed as much, and the child's own events may be waiting for these.
                self.check_memory_beyond_budget(memory, 2)?;
                memory
            }
        };
        if shipment.bodies.count() > 0 {
            self.check_disk(shipment.bytes + shipment.bodies.framed().len())?;
        }
        Ok((self.ledger.find(&shipment.queue)?, memory))
    }

    pub fn answer_shipment(&mut self, id: QueueId, session: u64, reply: Reply<ShipmentAnswer>) {
        if let Some(answer) = self.with_balancer(id, |balancer| balancer.answer_parent(session)) {
            _ = reply.send(Ok(answer));
        }
    }

    /// Refuses a request that was routed by another number of partitions than the queue has now.
    #[inline]
    pub fn check_count(&self, queue: &Queue, count: u32) -> Result<(), Refusal> {
        let state = self.leader.queues.get(&queue.id()).filter(|_| queue.has_grown());
        match state.is_some_and(|state| state.balancer.routing_count(queue) != count) {
            true => Err(Refusal::misrouted(queue.name())),
            false => Ok(()),
        }
    }

    /// Refuses external tokens that lead here only by an earlier number of partitions. They are not stale for that.
    pub fn check_tokens(
        &self,
        name: &str,
        mut tokens: impl Iterator<Item = Token>,
    ) -> Result<(), Refusal> {
        let queue = self.ledger.queue_named(name)?;
        let (index, count) =
            (queue.partition().index().into(), u64::from(queue.partition().count()));
        match queue.has_grown() && tokens.any(|token| token.0 % count != index) {
            true => Err(Refusal::misrouted(name)),
            false => Ok(()),
        }
    }

    /// Refuses a command for a key that has left this partition, or is just leaving it.
    pub fn check_key_is_here(&mut self, name: &str, key: &str) -> Result<(), Refusal> {
        match self.ledger.queue_named(name)?.owns(key)
            || self.find_key(name, key)? == Whereabouts::Here
        {
            true => Ok(()),
            false => Err(Refusal::misrouted(name)),
        }
    }

    pub fn find_key(&mut self, name: &str, key: &str) -> Result<Whereabouts, Refusal> {
        Ok(self.with_named_balancer(name, |balancer| Ok(balancer.find_leaving_key(key)))?.1)
    }
}
