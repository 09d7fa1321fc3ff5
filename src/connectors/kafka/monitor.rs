//! What the source has done, and how far behind it is.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use serde::Serialize;

use super::group::Member;

#[derive(Default)]
pub(super) struct Counters {
    stored: AtomicU64,
    replayed: AtomicU64,
    dead: AtomicU64,
    paused: AtomicUsize,
}

impl Counters {
    pub fn count(&self, duplicate: bool, dead: bool) {
        let counter = match (duplicate, dead) {
            (true, _) => &self.replayed,
            (false, true) => &self.dead,
            (false, false) => &self.stored,
        };
        counter.fetch_add(1, Relaxed);
    }

    pub fn set_paused(&self, partitions: usize) {
        self.paused.store(partitions, Relaxed);
    }
}

/// The counts are of records, since this copy of the source started.
#[derive(Serialize)]
pub struct Report {
    pub stored: u64,
    /// Dropped, because they had been stored before.
    pub replayed: u64,
    pub dead: u64,
    /// The partitions that this copy has, and their offsets that are not committed. Unknown if
    /// Kafka does not answer.
    pub partitions: Option<usize>,
    pub lag: Option<u64>,
    pub paused: usize,
}

/// Watches a source from another thread, without keeping it in its group.
#[derive(Clone)]
pub struct Monitor {
    member: Weak<Member>,
    counters: Arc<Counters>,
}

impl Monitor {
    pub(super) fn new(member: &Arc<Member>, counters: Arc<Counters>) -> Self {
        Self { member: Arc::downgrade(member), counters }
    }

    /// Blocks while it asks the brokers.
    pub fn report(&self) -> Report {
        let (partitions, lag) = self.member.upgrade().and_then(|it| it.lag().ok()).unzip();
        let Counters { stored, replayed, dead, paused } = &*self.counters;
        Report {
            stored: stored.load(Relaxed),
            replayed: replayed.load(Relaxed),
            dead: dead.load(Relaxed),
            partitions,
            lag,
            paused: paused.load(Relaxed),
        }
    }
}
