//! Who may hold a queue's leases, which a new leader must know before it grants any.
//!
//! A worker with a stream is logged once, and names its own leases when it comes back. A lease from a pull has no
//! connection to come back on, so it is logged itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::EventId;

/// Names a worker on all of its streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorkerUid(pub u128);

/// Orders a worker's streams, so that a hello that was delayed cannot replace a later one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StreamNumber {
    /// As the worker counts them.
    pub worker: u64,
    /// A gateway may join one stream to a shard several times.
    pub attempt: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoggedWorker {
    pub stream: StreamNumber,
    /// How long it may go on with its leases after it last heard from the server.
    pub grace: Duration,
}

/// A lease as its holder knows it. See `HeldLease` in `worker.proto`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldLease {
    pub key: String,
    pub token: u64,
    pub ids: Vec<EventId>,
    /// Of the first event.
    pub attempt: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PulledLease {
    pub lease: HeldLease,
    pub ttl: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HolderChange {
    /// Applied before the worker is sent a lease on this stream.
    Joined(WorkerUid, LoggedWorker),
    /// The worker has gone, and holds nothing.
    Left(WorkerUid),
    /// Applied before the pull is answered.
    Pulled(PulledLease),
    /// The pulled lease with this token has ended.
    Returned(u64),
    /// Nobody knows which of the events below this id had been sent when the leader changed.
    MaybeSentBelow(EventId),
}

/// Cheap to clone, for checkpoints.
#[derive(Clone, Debug, Default)]
pub struct Holders {
    pub workers: Arc<BTreeMap<WorkerUid, LoggedWorker>>,
    /// By token.
    pub pulled: Arc<BTreeMap<u64, Arc<PulledLease>>>,
    pub maybe_sent_below: EventId,
}

impl Holders {
    pub(super) fn change(&mut self, change: HolderChange) {
        match change {
            HolderChange::Joined(uid, worker) => {
                Arc::make_mut(&mut self.workers).insert(uid, worker);
            }
            HolderChange::Left(uid) => _ = Arc::make_mut(&mut self.workers).remove(&uid),
            HolderChange::Pulled(pulled) => {
                Arc::make_mut(&mut self.pulled).insert(pulled.lease.token, Arc::new(pulled));
            }
            HolderChange::Returned(token) => _ = Arc::make_mut(&mut self.pulled).remove(&token),
            HolderChange::MaybeSentBelow(id) => {
                self.maybe_sent_below = self.maybe_sent_below.max(id);
            }
        }
    }

    /// The changes that build it from nothing.
    pub(super) fn changes(&self) -> impl Iterator<Item = HolderChange> {
        let workers = self.workers.iter().map(|(uid, worker)| HolderChange::Joined(*uid, *worker));
        let pulled = self.pulled.values().map(|it| HolderChange::Pulled(PulledLease::clone(it)));
        let maybe_sent = Some(self.maybe_sent_below).filter(|id| *id > EventId(0));
        workers.chain(pulled).chain(maybe_sent.map(HolderChange::MaybeSentBelow))
    }
}
