//! A shard: one ledger, a balancer for each queue, and the requests and batches that drive them.
//!
//! A shard does no I/O and reads no clock. Its driver passes in requests, committed batches and fetched bodies. The
//! driver then calls [`Shard::step`], and performs the [`Effects`] that it returns.
//!
//! A push enters in `request_handling.rs` and joins the next batch. When that batch is committed, `commit.rs`
//! applies it, and `step.rs` runs the queue's balancer. `delivery.rs` sends the events that the balancer grants to
//! the worker's mailbox. `emit.rs` and `transfer.rs` pass events on to other queues, and `growth.rs` passes keys
//! on to new partitions.

mod body;
mod cache;
mod command;
mod commit;
mod delivery;
mod delivery_queue;
mod disk_checks;
mod emit;
mod external_ids;
mod firing;
mod growth;
mod leader;
mod mailbox;
mod partitions;
mod proposals;
mod push_acks;
mod request;
mod request_handling;
mod session;
mod settings;
mod step;
#[cfg(feature = "invariants")]
mod test_support;
mod transfer;

use std::time::Duration;

use bytes::Bytes;

pub use body::{Body, Headers, NewEvent, PushBuilder};
pub use command::{Command, DeadSelection, KeyCommand};
pub use emit::EmitBuilder;
pub use firing::SCHEDULE_HEADER;
pub use growth::IncomingShipment;
pub use mailbox::{Delivery, Mailbox, MailboxReceiver, Outgoing};
pub use partitions::PartitionCommand;
pub use push_acks::Progress;
pub use request::{Acks, PreparedPush, PullRequest, Reply, Request, View};
pub use transfer::{HOLD_TIME, Hold, IncomingTransfer, Transfer};

pub use crate::balancer::{
    Note, PeerMessage, SessionId, Shipment, ShipmentAnswer, ShipmentId, TargetLayout, TransferEnd,
    TransferId,
};
use crate::batch::{Batch, Damage};
use crate::disk_room::DiskRoom;
use crate::ledger::{Code, Epoch, Frozen, Ledger, Records, Refusal, Time, Unreadable};
use crate::reply_budget::ReplyBudget;
use leader::{ActiveLeader, Leader, Members};

#[derive(Clone, Debug)]
pub struct Options {
    /// Seeds the jitter of retry delays.
    pub seed: u64,
    /// The most bytes of recent bodies to keep until they are sent.
    pub cache_bytes: u64,
    /// Pushes are refused while the ledger is estimated to use more than this.
    pub memory_budget: u64,
    /// Shared by all shards of the node. The bytes charged to it count toward `memory_budget`.
    pub replies: ReplyBudget,
    pub create_on_push: bool,
    pub max_queues: usize,
    /// An ack that no event waits for may be delayed until this long after the last batch, to share the next
    /// batch's sync.
    pub ack_gap: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            seed: 0,
            cache_bytes: 256 << 20,
            memory_budget: 4 << 30,
            replies: ReplyBudget::default(),
            create_on_push: true,
            max_queues: 10_000,
            ack_gap: Duration::from_millis(50),
        }
    }
}

/// What the driver must do next.
#[derive(Default)]
pub struct Effects {
    /// Batches to append to the log, in this order, and only in the term in which they were made.
    pub proposals: Vec<Batch>,
    pub fetches: Vec<Fetch>,
    pub notes: Vec<Note>,
    pub envelopes: Vec<Envelope>,
    pub transfers: Vec<Transfer>,
    /// Each goes to its child as a [`Request::Shipment`], and must be answered with a [`Request::EndShipment`].
    pub shipments: Vec<Shipment>,
    /// Values to drop on another thread, because dropping them can take a second.
    pub garbage: Vec<Box<dyn Send>>,
}

/// A message to pass to another partition's leader, as a [`Request::Peer`]. It may be lost.
#[derive(Clone, Debug)]
pub struct Envelope {
    pub queue: String,
    pub generation: u64,
    /// The index of that partition.
    pub to: u32,
    pub message: PeerMessage,
}

/// Bodies to read from storage and hand to [`Shard::fetched`].
#[derive(Debug)]
pub struct Fetch {
    pub ticket: u64,
    pub ids: Vec<u64>,
}

pub struct Shard {
    ledger: Ledger,
    options: Options,
    leader: Option<Box<Leader>>,
    members: Members,
    garbage: Vec<Box<dyn Send>>,
    /// How many times this replica has started to lead.
    takeovers: u64,
    disk_room: DiskRoom,
    /// How far the ledger's time was ahead of the driver's clock at the last takeover. It is added to every `now`,
    /// so that time does not run backwards after the wall clock was set back.
    clock_offset: Duration,
}

impl Shard {
    pub fn new(options: Options, ledger: Ledger) -> Self {
        Self {
            ledger,
            options,
            leader: None,
            members: Members::default(),
            garbage: Vec::new(),
            takeovers: 0,
            disk_room: DiskRoom::UNLIMITED,
            clock_offset: Duration::ZERO,
        }
    }

    /// Starts leading. The shard proposes a takeover, and serves requests once that is applied. `term` must be
    /// different after each restart.
    pub fn lead(&mut self, now: Time, term: u64) {
        self.follow();
        self.takeovers += 1;
        self.clock_offset = self.ledger.time().since(now);
        self.leader =
            Some(Box::new(Leader::new(Epoch { term, restart: self.takeovers }, &self.options)));
    }

    /// Stops leading. This drops the balancers, and fails every waiting request.
    pub fn follow(&mut self) {
        self.step_down("this server is no longer the leader");
    }

    /// Like [`Self::follow`], but the waiting requests fail with this cause.
    pub fn step_down(&mut self, cause: &str) {
        if let Some(leader) = self.leader.take() {
            self.garbage.push(Box::new(leader.step_down(cause)));
            self.ledger.forget_vacant();
        }
    }

    /// Sets the end of the Raft leader lease. No other node can lead before then, so the shard may grant leases to
    /// workers.
    pub fn set_leader_lease(&mut self, until: Time) {
        if let Some(leader) = &mut self.leader {
            leader.lease_until = until + self.clock_offset;
        }
    }

    /// Sets the lowest version that all members of the group can read, and the names of the members that are older
    /// than this build. A leader raises the ledger's version that far. Until this is called, it proposes no newer
    /// kind of record.
    pub fn set_members_version(&mut self, version: u32, outdated: Vec<String>) {
        self.members = Members { version, outdated };
    }

    /// Reports the progress of replication, and answers the pushes whose `acks` level it satisfies.
    pub fn progress(&mut self, progress: Progress) {
        if let Some(leader) = &mut self.leader {
            let (before, applied) = (leader.push_acks.advance(progress), leader.context.applied);
            let in_flight = |proposals: u64| proposals.saturating_sub(applied);
            leader.proposals.synced(in_flight(before)..in_flight(progress.on_leader));
        }
    }

    pub fn set_disk_room(&mut self, room: DiskRoom) {
        self.disk_room = room;
    }

    /// Sets the memory budget and cache size that the node's other shards leave for this one.
    pub fn set_memory(&mut self, budget: u64, cache_bytes: u64) {
        (self.options.memory_budget, self.options.cache_bytes) = (budget, cache_bytes);
        self.leader.iter_mut().for_each(|leader| leader.cache.resize(cache_bytes));
    }

    pub fn is_serving(&self) -> bool {
        self.leader.as_ref().is_some_and(|leader| leader.is_serving())
    }

    /// Whether the shard can take more requests. If not, the driver leaves them in their channel, which slows their
    /// senders down.
    pub fn has_room(&self) -> bool {
        self.leader.as_ref().is_none_or(|leader| leader.has_room())
    }

    pub fn request(&mut self, now: Time, request: Request) {
        match self.active_leader(now).filter(|leader| leader.leader.is_serving()) {
            Some(mut leader) => leader.request(request),
            None => request.refuse(Refusal::new(
                Code::Unavailable,
                "this server is starting, or is not the leader: try again",
            )),
        }
    }

    /// Applies a committed batch. The driver must pass in every batch, in order.
    pub fn committed(&mut self, now: Time, batch: &Batch) -> Result<(), Unreadable> {
        let Some(leader) = &self.leader else { return self.ledger.apply_batch(batch) };
        let (epoch, lease_until, (header, _)) =
            (leader.epoch(), leader.lease_until, Records::open(batch)?);
        if header.epoch == epoch && leader.awaits(header.sequence) {
            return self.active_leader(now).expect("a leader").apply_committed(batch);
        }
        // This is not the batch that the leader expects. Before its takeover, that is normal for a batch of an
        // earlier epoch. Otherwise one of its own proposals was lost, or another node leads.
        if header.epoch == epoch {
            self.lead(now, epoch.term);
            self.leader.iter_mut().for_each(|leader| leader.lease_until = lease_until);
        } else if leader.is_serving() {
            self.follow();
        }
        self.ledger.apply_batch(batch)
    }

    /// Answers a [`Fetch`], in the order of its ids.
    pub fn fetched(&mut self, now: Time, ticket: u64, bodies: Vec<Result<Bytes, Damage>>) {
        if let Some(mut leader) = self.active_leader(now) {
            leader.fetched(ticket, bodies);
        }
    }

    /// Runs whatever is due, and grants leases. Call it after each group of inputs, and at
    /// [`Self::next_wake`].
    pub fn step(&mut self, now: Time) -> Effects {
        let mut effects =
            self.active_leader(now).map(|mut leader| leader.step()).unwrap_or_default();
        effects.garbage.append(&mut self.garbage);
        effects.garbage.extend(self.ledger.take_deleted());
        effects
    }

    pub fn next_wake(&self) -> Option<Time> {
        let wake = self.leader.as_ref()?.next_wake()?;
        Some(Time::from_micros(
            wake.as_micros().saturating_sub(self.clock_offset.as_micros() as u64),
        ))
    }

    pub fn freeze(&self) -> Frozen {
        self.ledger.freeze()
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// The size of the bodies that are still needed.
    pub fn live_bytes(&self) -> u64 {
        self.ledger.queues().map(|queue| queue.stored_bytes()).sum()
    }

    fn active_leader(&mut self, now: Time) -> Option<ActiveLeader<'_>> {
        let Self { ledger, options, leader, members, disk_room, clock_offset, .. } = self;
        let (leader, disk_room, now) = (leader.as_mut()?, *disk_room, now + *clock_offset);
        Some(ActiveLeader { leader, ledger, options, members, disk_room, now })
    }
}
