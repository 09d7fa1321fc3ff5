//! Holds the deliveries and reads that wait for storage to return their bodies, or for a batch to be applied.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::session::WorkerRef;
use super::{Delivery, Fetch, Reply, SessionId, Shipment, Transfer};
use crate::batch::Damage;
use crate::ledger::{QueueId, Refusal, Timer};
use crate::limits::FETCHES;
use crate::reply_budget::Charge;

/// Runs that are being prepared for one worker. A body that has not been read yet is empty; a real body never is.
pub(super) struct PendingDelivery {
    pub worker_ref: WorkerRef,
    pub pull: Option<SessionId>,
    pub deliveries: Vec<Delivery>,
    pub charge: Charge,
}

/// Who needs the bodies of a fetch.
pub(super) enum FetchTarget {
    Deliver(PendingDelivery),
    Read(Reply<Vec<Result<Bytes, Damage>>>),
    Fire(QueueId, Vec<Timer>),
    /// The bodies that were not cached are still empty.
    Transfer(Transfer),
    /// For the next parcel of the child with this index.
    Pack(QueueId, u32),
    Ship(Shipment),
}

#[derive(Default)]
pub(super) struct DeliveryQueue {
    pub fetches: Vec<Fetch>,
    pub fetch_targets: BTreeMap<u64, FetchTarget>,
    next_ticket: u64,
    /// Deliveries that wait until the batch with this sequence number is applied.
    pub held: VecDeque<(u64, PendingDelivery)>,
}

impl DeliveryQueue {
    /// Each time that the replica starts leading, it uses a new range of tickets, so that a late answer to an earlier
    /// fetch is ignored.
    pub fn new(restart: u64) -> Self {
        Self { next_ticket: restart << 40, ..Self::default() }
    }

    pub fn has_room(&self) -> bool {
        self.fetch_targets.len() < FETCHES
    }

    pub fn read(&mut self, ids: Vec<u64>, reply: Reply<Vec<Result<Bytes, Damage>>>) {
        self.fetch(ids, FetchTarget::Read(reply));
    }

    pub fn fail(self, refusal: &Refusal) {
        for target in self.fetch_targets.into_values() {
            if let FetchTarget::Read(reply) = target {
                _ = reply.send(Err(refusal.clone()));
            }
        }
    }

    pub fn fetch(&mut self, ids: Vec<u64>, target: FetchTarget) {
        self.next_ticket += 1;
        self.fetch_targets.insert(self.next_ticket, target);
        self.fetches.push(Fetch { ticket: self.next_ticket, ids });
    }
}
