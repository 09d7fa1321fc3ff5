//! Limits a port's connections. Each connection holds a slot.
//!
//! The limit applies to connections that push or work. There are some spare slots, so that operators and other nodes
//! can always connect, and so that a client beyond the limit can be told why it is refused. When the spare slots are
//! taken too, a new connection replaces an idle one.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use slab::Slab;
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::{
    proto::ErrorCode,
    wire::{Error, Result},
};

/// How long a new connection may take to make its first call, before it is the first to be replaced.
const FIRST_CALL_DELAY: Duration = Duration::from_secs(2);

/// What a call is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A client's pushes or leases.
    Events,
    /// Pushes or leases that another node passes on. That node has already admitted the client.
    Forwarded,
    /// Operators' calls, replication, and settling leases. Never refused.
    Control,
}

pub struct Slots {
    pub limit: usize,
    spare: usize,
    open: Mutex<HashMap<u64, Arc<Activity>>>,
    next_id: AtomicU64,
    /// The number of connections that are pushing or working. Watchers are woken only when it crosses the limit.
    busy: watch::Sender<usize>,
    pub counters: Counters,
}

#[derive(Default)]
pub struct Counters {
    pub refused: AtomicU64,
    pub closed_idle: AtomicU64,
    pub closed_unread: AtomicU64,
}

/// The open calls and buffered bytes of one connection.
pub struct Activity {
    pub(super) address: SocketAddr,
    /// Cancelled once the connection has ended. Cancelling it cuts the connection.
    pub(super) closed: CancellationToken,
    /// For each reply that HTTP/2 still holds some of: when it last moved.
    pub(super) unwritten: Mutex<Slab<Instant>>,
    /// The bytes of messages that have partly arrived.
    pub(super) arriving: AtomicUsize,
    calls: Mutex<Calls>,
}

struct Calls {
    open: usize,
    for_events: usize,
    /// Whether the connection has ever made a call.
    any: bool,
    idle_since: Instant,
}

/// One connection's slot. Dropping this frees it.
pub struct Slot {
    slots: Arc<Slots>,
    id: u64,
    pub activity: Arc<Activity>,
}

/// An open call.
pub struct Call {
    slots: Arc<Slots>,
    activity: Arc<Activity>,
    for_events: bool,
}

impl Slots {
    pub fn new(limit: usize, spare: usize) -> Arc<Self> {
        let (open, next_id, counters) = Default::default();
        Arc::new(Self { limit, spare, open, next_id, busy: watch::Sender::new(0), counters })
    }

    pub fn open(&self) -> usize {
        self.open.lock().len()
    }

    pub fn busy(&self) -> usize {
        *self.busy.borrow()
    }

    /// Whether a new client's pushes and leases would be refused.
    pub fn is_full(&self) -> bool {
        self.busy() >= self.limit
    }

    /// Changes when [`is_full`](Self::is_full) does.
    pub fn changes(&self) -> watch::Receiver<usize> {
        self.busy.subscribe()
    }

    pub fn activities(&self) -> Vec<Arc<Activity>> {
        self.open.lock().values().cloned().collect()
    }

    /// Takes a slot for a new connection, closing an idle one if need be. Fails if every connection has a call open.
    pub fn take(self: &Arc<Self>, address: SocketAddr, closed: CancellationToken) -> Option<Slot> {
        let (mut open, now) = (self.open.lock(), Instant::now());
        if open.len() >= self.limit + self.spare {
            let idle = open.iter().filter_map(|(id, it)| Some((it.keep_priority(now)?, *id)));
            let Some((_, victim)) = idle.min() else {
                self.counters.refused.fetch_add(1, Relaxed);
                return None;
            };
            open.remove(&victim)?.closed.cancel();
            self.counters.closed_idle.fetch_add(1, Relaxed);
        }
        let calls = Mutex::new(Calls { open: 0, for_events: 0, any: false, idle_since: now });
        let activity = Arc::new(Activity {
            address,
            closed,
            unwritten: Mutex::default(),
            arriving: 0.into(),
            calls,
        });
        let id = self.next_id.fetch_add(1, Relaxed);
        open.insert(id, activity.clone());
        Some(Slot { slots: self.clone(), id, activity })
    }

    pub fn begin_call(
        self: &Arc<Self>,
        activity: &Arc<Activity>,
        purpose: Purpose,
    ) -> Result<Call> {
        let (mut calls, for_events) = (activity.calls.lock(), purpose != Purpose::Control);
        if for_events && calls.for_events == 0 {
            let extra = if purpose == Purpose::Forwarded { self.spare / 2 } else { 0 };
            let mut admitted = false;
            self.busy.send_if_modified(|busy| {
                admitted = *busy < self.limit + extra;
                *busy += usize::from(admitted);
                admitted && *busy == self.limit
            });
            if !admitted {
                self.counters.refused.fetch_add(1, Relaxed);
                return Err(self.full());
            }
        }
        calls.open += 1;
        calls.for_events += usize::from(for_events);
        calls.any = true;
        Ok(Call { slots: self.clone(), activity: activity.clone(), for_events })
    }

    fn full(&self) -> Error {
        let message = format!(
            "the server has as many connections that push or work as it allows ({}): close some \
             producers or workers, or raise the server's --max-connections",
            self.limit
        );
        Error::new(ErrorCode::ServerFull, message, Some(Duration::from_millis(500)))
    }
}

impl Activity {
    /// The connection with the lowest priority is closed first: one that has had time to make a call and never has,
    /// and then the one that has been idle longest. It is `None` while a call is open.
    fn keep_priority(&self, now: Instant) -> Option<(bool, Instant)> {
        let calls = self.calls.lock();
        (calls.open == 0)
            .then(|| (calls.any || now < calls.idle_since + FIRST_CALL_DELAY, calls.idle_since))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.activity.closed.cancel();
        self.slots.open.lock().remove(&self.id);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut calls = self.activity.calls.lock();
        calls.open -= 1;
        calls.for_events -= usize::from(self.for_events);
        calls.idle_since = Instant::now();
        if self.for_events && calls.for_events == 0 {
            self.slots.busy.send_if_modified(|busy| {
                *busy -= 1;
                *busy + 1 == self.slots.limit
            });
        }
    }
}
