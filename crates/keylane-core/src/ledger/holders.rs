//! Records who may hold leases on a queue. A new leader needs to know this before it grants any.
//!
//! A streaming worker is logged once, and reports its own leases when it reconnects. A pull has no connection to
//! come back on, so each of its leases is logged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::EventId;
use crate::limits::TAKEN_AWAY_LEASES;

/// Identifies a worker across all of its streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorkerUid(pub u128);

/// Orders a worker's streams, so that a hello that was delayed cannot replace a later one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StreamNumber {
    /// The worker's own count of its streams.
    pub worker: u64,
    /// Counts how often the node that serves the stream has attached it to this shard.
    pub attempt: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoggedWorker {
    pub stream: StreamNumber,
    /// How long the worker may keep running its leases after it last heard from the server.
    pub grace: Duration,
}

/// A lease as its holder knows it. See `HeldLease` in `worker.proto`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldLease {
    pub key: String,
    pub token: u64,
    pub ids: Vec<EventId>,
    /// The attempt number of the first event.
    pub attempt: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PulledLease {
    pub lease: HeldLease,
    pub ttl: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HolderChange {
    /// A worker has opened a stream. This is applied before the worker is sent a lease on it.
    Joined(WorkerUid, LoggedWorker),
    /// The worker has gone, and holds nothing.
    Left(WorkerUid),
    /// A pull was granted a lease. This is applied before the pull is answered.
    Pulled(PulledLease),
    /// The pulled lease with this token has ended.
    Returned(u64),
    /// Any event below this id may have been sent before the leader changed.
    MaybeSentBelow(EventId),
    /// See [`Holders::doubtful_below`].
    DoubtfulBelow(EventId),
    /// The lease with this token was taken from its worker, which may not have heard of that. This is applied before
    /// its key is leased again.
    TakenAway(u64),
}

/// The logged workers and pulled leases of a queue. It is cheap to clone, for checkpoints.
#[derive(Clone, Debug, Default)]
pub struct Holders {
    pub workers: Arc<BTreeMap<WorkerUid, LoggedWorker>>,
    /// By token.
    pub pulled: Arc<BTreeMap<u64, Arc<PulledLease>>>,
    pub maybe_sent_below: EventId,
    /// An event below this id may have left its lane without the ack of a worker that still lists it: it was purged,
    /// or its dead letter is gone.
    pub doubtful_below: EventId,
    /// The tokens of the latest leases that were taken away. A new leader must not resume them.
    pub taken_away: Arc<BTreeSet<u64>>,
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
            HolderChange::DoubtfulBelow(id) => self.doubtful_below = self.doubtful_below.max(id),
            HolderChange::TakenAway(token) => {
                let tokens = Arc::make_mut(&mut self.taken_away);
                tokens.insert(token);
                if tokens.len() > TAKEN_AWAY_LEASES {
                    tokens.pop_first();
                }
            }
        }
    }

    /// The changes that rebuild this value from an empty one.
    pub(super) fn changes(&self) -> impl Iterator<Item = HolderChange> {
        let workers = self.workers.iter().map(|(uid, worker)| HolderChange::Joined(*uid, *worker));
        let pulled = self.pulled.values().map(|it| HolderChange::Pulled(PulledLease::clone(it)));
        let maybe_sent = Some(self.maybe_sent_below).filter(|id| *id > EventId(0));
        let doubtful = Some(self.doubtful_below).filter(|id| *id > EventId(0));
        (workers.chain(pulled))
            .chain(maybe_sent.map(HolderChange::MaybeSentBelow))
            .chain(doubtful.map(HolderChange::DoubtfulBelow))
            .chain(self.taken_away.iter().copied().map(HolderChange::TakenAway))
    }
}
