//! The bounded buffer between `send` and the background task, and all that the two share.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

use super::{
    Confirmation, Confirmations,
    batch::{Batch, Lane, Origin},
    builder::Options,
    confirmation::Ticket,
};
use crate::{Error, ErrorKind, Event, client::lock};

pub(super) struct Accumulator {
    pub options: Options,
    /// Wakes the background task.
    pub work: Notify,
    /// Wakes those that wait for room, for a flush or for the end.
    progress: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: Option<Open>,
    sealed: VecDeque<Batch>,
    /// How many events have ever been queued.
    queued: u64,
    /// How many events of each sealed ticket have no result, by its first ordinal.
    unsettled: BTreeMap<u64, usize>,
    /// The size of all events without a result.
    bytes: usize,
    /// The lanes that wait after a refusal, and their part of `bytes`.
    held_lanes: HashSet<Lane>,
    held_bytes: usize,
    /// The size of the last batch: a good guess at the next one's.
    last_size: usize,
    closed: Option<Error>,
    first_failure: Option<Error>,
    ended: bool,
}

/// The batch that is being filled.
struct Open {
    encoded: Vec<u8>,
    count: usize,
    ticket: Arc<Ticket>,
    since: Instant,
}

impl State {
    fn has_room(&self, events: &[Event], options: &Options) -> bool {
        let half = options.buffer_bytes / 2;
        self.bytes < half
            || (self.bytes - self.held_bytes.min(half).min(self.bytes) < half
                && !events.iter().any(|event| self.held_lanes.contains(&Lane::of(event))))
    }

    /// Also says whether the background task has something new to look at.
    fn append(
        &mut self,
        event: &Event,
        options: &Options,
        placed: impl FnOnce(&Arc<Ticket>, usize),
    ) -> bool {
        let open = self.open.get_or_insert_with(|| Open {
            encoded: Vec::with_capacity(self.last_size),
            count: 0,
            ticket: Ticket::new(self.queued),
            since: Instant::now(),
        });
        let before = open.encoded.len();
        event.encode(&mut open.encoded);
        placed(&open.ticket, open.count);
        open.count += 1;
        self.queued += 1;
        self.bytes += open.encoded.len() - before;
        let full = open.count >= options.batch_events || open.encoded.len() >= options.batch_bytes;
        if full {
            self.seal(options);
        }
        full || before == 0
    }

    fn seal(&mut self, options: &Options) {
        let Some(Open { mut encoded, count, ticket, since }) = self.open.take() else { return };
        self.last_size = encoded.len() + encoded.len() / 16;
        if encoded.capacity() > 2 * encoded.len() {
            encoded.shrink_to_fit();
        }
        self.unsettled.insert(ticket.first_ordinal, count);
        self.sealed.push_back(Batch {
            encoded: encoded.into(),
            deadline: since + options.delivery_timeout,
            origin: Origin::Whole(ticket, count),
        });
    }

    /// Every event before this one has its result.
    fn settled_below(&self) -> u64 {
        let open = self.open.as_ref().map(|open| open.ticket.first_ordinal);
        self.unsettled.keys().next().copied().or(open).unwrap_or(self.queued)
    }
}

/// The side of `Producer`.
impl Accumulator {
    pub fn new(options: Options) -> Self {
        Self { options, work: Notify::new(), progress: Notify::new(), state: Mutex::default() }
    }

    pub async fn append_one(&self, event: &Event) -> Result<Confirmation, Error> {
        let mut confirmation = None;
        self.append(std::slice::from_ref(event), |ticket, position| {
            confirmation = Some(Confirmation::new(ticket.clone(), position));
        })
        .await?;
        Ok(confirmation.expect("an appended event has a place"))
    }

    pub async fn append_all(&self, events: &[Event]) -> Result<Confirmations, Error> {
        let mut confirmations = Confirmations::default();
        self.append(events, |ticket, position| confirmations.push(ticket, position)).await?;
        Ok(confirmations)
    }

    async fn append(
        &self,
        events: &[Event],
        mut placed: impl FnMut(&Arc<Ticket>, usize),
    ) -> Result<(), Error> {
        // A loop of sends that never wait must still let the background task run.
        tokio::task::coop::consume_budget().await;
        let appended = self.wait_for(|state| {
            if let Some(closed) = &state.closed {
                return Some(Err(closed.clone()));
            }
            if !state.has_room(events, &self.options) {
                // Lingering cannot fill a batch that nothing may be added to.
                let lingers = state.open.is_some();
                state.seal(&self.options);
                if lingers {
                    self.work.notify_one();
                }
                return None;
            }
            let append = |news, event| state.append(event, &self.options, &mut placed) | news;
            Some(Ok(events.iter().fold(false, append)))
        });
        if appended.await? {
            self.work.notify_one();
        }
        Ok(())
    }

    pub async fn flush(&self) {
        let queued = {
            let mut state = lock(&self.state);
            state.seal(&self.options);
            state.queued
        };
        self.work.notify_one();
        self.wait_for(|state| (state.settled_below() >= queued).then_some(())).await;
    }

    pub fn close(&self) {
        self.close_with(Error::new(ErrorKind::Closed, "the producer is closed"));
    }

    pub fn close_with(&self, error: Error) {
        let mut state = lock(&self.state);
        state.closed.get_or_insert(error);
        state.seal(&self.options);
        self.work.notify_one();
        self.progress.notify_waiters();
    }

    pub async fn ended(&self) -> Result<(), Error> {
        let failure = self.wait_for(|state| state.ended.then(|| state.first_failure.clone())).await;
        failure.map_or(Ok(()), Err)
    }

    async fn wait_for<T>(&self, mut attempt: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let progress = {
                let mut state = lock(&self.state);
                match attempt(&mut state) {
                    Some(value) => return value,
                    None => self.progress.notified(),
                }
            };
            progress.await;
        }
    }
}

/// What the background task needs to know before it sleeps.
pub(super) struct Outlook {
    pub settled_below: u64,
    pub is_empty: bool,
    pub is_closed: bool,
    pub open_since: Option<Instant>,
}

/// The side of the background task.
impl Accumulator {
    /// Moves the sealed batches to `ready`, and the open one too if it has reached this age.
    pub fn take(&self, ready: &mut VecDeque<Batch>, age: Duration) {
        let mut state = lock(&self.state);
        if state.open.as_ref().is_some_and(|open| open.since.elapsed() >= age) {
            state.seal(&self.options);
        }
        ready.append(&mut state.sealed);
    }

    pub fn outlook(&self) -> Outlook {
        let state = lock(&self.state);
        let settled_below = state.settled_below();
        Outlook {
            settled_below,
            is_empty: settled_below == state.queued,
            is_closed: state.closed.is_some(),
            open_since: state.open.as_ref().map(|open| open.since),
        }
    }

    /// Notes a failure, and says how many events had been queued by then.
    pub fn failed(&self, error: &Error) -> u64 {
        let mut state = lock(&self.state);
        state.first_failure.get_or_insert_with(|| error.clone());
        state.queued
    }

    /// This many of a ticket's events have their results.
    pub fn settle(&self, ticket: &Ticket, count: usize, bytes: usize) {
        let mut state = lock(&self.state);
        state.bytes -= bytes;
        let left = state.unsettled.entry(ticket.first_ordinal).or_insert(count);
        *left -= count;
        if *left == 0 {
            state.unsettled.remove(&ticket.first_ordinal);
        }
        self.progress.notify_waiters();
    }

    pub fn set_held(&self, lane: &Lane, held: bool) {
        let lanes = &mut lock(&self.state).held_lanes;
        if held {
            lanes.insert(lane.clone());
        } else {
            lanes.remove(lane);
            self.progress.notify_waiters();
        }
    }

    pub fn set_held_bytes(&self, bytes: usize) {
        if std::mem::replace(&mut lock(&self.state).held_bytes, bytes) < bytes {
            self.progress.notify_waiters();
        }
    }

    pub fn end(&self) {
        lock(&self.state).ended = true;
        self.progress.notify_waiters();
    }
}
