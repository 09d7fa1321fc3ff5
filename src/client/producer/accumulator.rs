//! The bounded buffer between `send` and the background task, and all that the two share.
//!
//! It has a tray for each of the queue's shards: one, until a server has said how many there are.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{Arc, Mutex},
    time::Duration,
};

use keylane_core::limits::SHARDS;
use tokio::{sync::Notify, time::Instant};

use super::{
    Confirmation, Confirmations,
    batch::{Batch, Lane},
    builder::Options,
    confirmation::Ticket,
    tray::Tray,
};
use crate::{Error, ErrorKind, Event, client::lock};

/// A bit for each shard.
type ShardSet = u64;
const _: () = assert!(SHARDS <= ShardSet::BITS);

pub(super) struct Accumulator {
    pub options: Options,
    /// Wakes a shard's part of the background task.
    pub work: [Notify; SHARDS as usize],
    /// Wakes those that wait for room, for a flush or for the end.
    progress: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    trays: Vec<Tray>,
    /// Picks the shard of the next event for which any will do.
    turn: usize,
    /// How many shards the queue has, once that is known to differ from the number of trays.
    recount: Option<usize>,
    /// The shards that have since got all their answers, and send nothing more.
    resting: ShardSet,
    /// How many events have ever been queued.
    queued: u64,
    /// For each ticket with an event that has no result, by its first ordinal: how many have one.
    unsettled: BTreeMap<u64, usize>,
    /// The size of all events without a result.
    bytes: usize,
    /// The lanes that wait after a refusal, each with on how many shards, and their part of `bytes`.
    held_lanes: HashMap<Lane, usize>,
    held_bytes: usize,
    closed: Option<Error>,
    /// Once `stop_on_failure` has taken effect: from which ordinal, and what events fail with.
    stop: Option<(u64, Error)>,
    first_failure: Option<Error>,
    ended: bool,
}

impl State {
    fn has_room(&self, events: &[Event], options: &Options) -> bool {
        let half = options.buffer_bytes / 2;
        self.bytes < half
            || (self.bytes - self.held_bytes.min(half).min(self.bytes) < half
                && !events.iter().any(|event| self.held_lanes.contains_key(&Lane::of(event))))
    }

    /// Also says which shard has something new to look at, if one has.
    fn append(
        &mut self,
        event: &Event,
        options: &Options,
        placed: impl FnOnce(&Arc<Ticket>, usize),
    ) -> ShardSet {
        let shard = shard_of(event, self.trays.len(), &mut self.turn);
        let tray = &mut self.trays[shard];
        let opens = tray.due().is_none();
        if opens {
            self.unsettled.insert(self.queued, 0);
        }
        self.bytes += tray.add(event, self.queued, options, placed);
        self.queued += 1;
        ShardSet::from(opens || tray.due().is_none()) << shard
    }

    fn seal(&mut self, options: &Options) {
        self.trays.iter_mut().for_each(|tray| tray.seal(options));
    }

    fn all_shards(&self) -> ShardSet {
        ShardSet::MAX >> (ShardSet::BITS as usize - self.trays.len())
    }

    /// Every event before this one has its result.
    fn settled_below(&self) -> u64 {
        self.unsettled.keys().next().copied().unwrap_or(self.queued)
    }
}

/// Events for which any shard will do take turns.
pub(super) fn shard_of(event: &Event, count: usize, turn: &mut usize) -> usize {
    if count == 1 {
        return 0;
    }
    let next_turn = || {
        *turn = (*turn + 1) % count;
        *turn
    };
    event.route().shard(count as u32).map_or_else(next_turn, |shard| shard as usize)
}

/// The side of `Producer`.
impl Accumulator {
    pub fn new(options: Options) -> Self {
        let state = State { trays: vec![Tray::default()], ..State::default() };
        let work = [const { Notify::const_new() }; SHARDS as usize];
        Self { options, work, progress: Notify::new(), state: Mutex::new(state) }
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
                self.end_linger(state);
                return None;
            }
            let append = |news, event| state.append(event, &self.options, &mut placed) | news;
            Some(Ok(events.iter().fold(0, append)))
        });
        self.wake(appended.await?);
        Ok(())
    }

    /// Sends what is queued without lingering.
    pub fn hurry(&self) {
        self.end_linger(&mut lock(&self.state));
    }

    fn end_linger(&self, state: &mut State) {
        let now = Instant::now();
        for (tray, work) in state.trays.iter_mut().zip(&self.work) {
            if tray.hurry(now) {
                work.notify_one();
            }
        }
    }

    pub async fn flush(&self) {
        let (queued, shards) = {
            let mut state = lock(&self.state);
            state.seal(&self.options);
            (state.queued, state.all_shards())
        };
        self.wake(shards);
        self.wait_for(|state| (state.settled_below() >= queued).then_some(())).await;
    }

    pub fn close(&self) {
        self.close_with(Error::new(ErrorKind::Closed, "the producer is closed"));
    }

    fn close_with(&self, error: Error) {
        let mut state = lock(&self.state);
        state.closed.get_or_insert(error);
        state.seal(&self.options);
        self.wake(state.all_shards());
        self.progress.notify_waiters();
    }

    pub async fn ended(&self) -> Result<(), Error> {
        let failure = self.wait_for(|state| state.ended.then(|| state.first_failure.clone())).await;
        failure.map_or(Ok(()), Err)
    }

    fn wake(&self, mut shards: ShardSet) {
        while shards != 0 {
            self.work[shards.trailing_zeros() as usize].notify_one();
            shards &= shards - 1;
        }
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

/// What a shard's part of the background task needs to know before it sleeps.
pub(super) struct Outlook {
    /// The ordinal of the first event in its tray, or of the next to be queued.
    pub waiting_from: u64,
    pub is_empty: bool,
    pub is_closed: bool,
    /// When the batch that is being filled has lingered.
    pub due: Option<Instant>,
}

/// The side of the background task.
impl Accumulator {
    /// Moves a shard's sealed batches to `ready`, and the open one too once it is `late` past its linger.
    pub fn take(&self, shard: usize, ready: &mut VecDeque<Batch>, late: Duration) {
        let tray = &mut lock(&self.state).trays[shard];
        if tray.due().is_some_and(|due| due + late <= Instant::now()) {
            tray.seal(&self.options);
        }
        ready.append(&mut tray.sealed);
    }

    pub fn take_all(&self, shard: usize, ready: &mut VecDeque<Batch>) {
        let tray = &mut lock(&self.state).trays[shard];
        tray.seal(&self.options);
        ready.append(&mut tray.sealed);
    }

    pub fn outlook(&self, shard: usize) -> Outlook {
        let state = lock(&self.state);
        let tray = &state.trays[shard];
        Outlook {
            waiting_from: tray.first_ordinal().unwrap_or(state.queued),
            is_empty: tray.first_ordinal().is_none(),
            is_closed: state.closed.is_some(),
            due: tray.due(),
        }
    }

    /// Notes how many shards a server says that the queue has.
    pub fn located(&self, count: usize) {
        let mut state = lock(&self.state);
        if count != state.trays.len() {
            state.recount = Some(count);
            self.wake(state.all_shards());
        }
    }

    pub fn recount(&self) -> Option<usize> {
        lock(&self.state).recount
    }

    /// Notes that a shard will send nothing more, and says whether that now holds for all.
    pub fn rest(&self, shard: usize) -> bool {
        let mut state = lock(&self.state);
        let (before, all) = (state.resting, state.all_shards());
        state.resting |= 1 << shard;
        if state.resting == all && before != all {
            self.wake(all);
        }
        state.resting == all
    }

    /// Goes on with `count` empty trays, and gives what was in each of the old ones.
    pub fn replace_trays(&self, count: usize) -> Vec<VecDeque<Batch>> {
        let mut state = lock(&self.state);
        state.seal(&self.options);
        // At random, or else producers that send only one event would all pick the same shard.
        (state.turn, state.recount, state.resting) = (fastrand::usize(..count), None, 0);
        let trays = (0..count).map(|_| Tray::new(count > 1)).collect();
        std::mem::replace(&mut state.trays, trays).into_iter().map(|tray| tray.sealed).collect()
    }

    /// Notes a failure, and says how many events had been queued by then.
    pub fn failed(&self, error: &Error) -> u64 {
        let mut state = lock(&self.state);
        state.first_failure.get_or_insert_with(|| error.clone());
        state.queued
    }

    /// Closes the producer, and has every shard fail its unsent events from this ordinal on.
    pub fn stop(&self, from: u64, error: &Error) {
        let mut state = lock(&self.state);
        if state.stop.as_ref().is_none_or(|(earlier, _)| from < *earlier) {
            state.stop = Some((from, error.clone()));
        }
        drop(state);
        self.close_with(error.clone());
    }

    pub fn stopped(&self) -> Option<(u64, Error)> {
        lock(&self.state).stop.clone()
    }

    /// This many more of a ticket's events have their results.
    pub fn settle(&self, ticket: &Ticket, count: usize, bytes: usize) {
        let mut state = lock(&self.state);
        state.bytes -= bytes;
        let settled = state.unsettled.entry(ticket.first_ordinal).or_default();
        *settled += count;
        if ticket.count.get() == Some(settled) {
            state.unsettled.remove(&ticket.first_ordinal);
        }
        self.progress.notify_waiters();
    }

    pub fn set_held(&self, lane: &Lane, held: bool) {
        let lanes = &mut lock(&self.state).held_lanes;
        let shards = lanes.entry(lane.clone()).or_default();
        *shards = if held { *shards + 1 } else { *shards - 1 };
        if *shards == 0 {
            lanes.remove(lane);
            self.progress.notify_waiters();
        }
    }

    /// What one shard holds back has changed in size.
    pub fn set_held_bytes(&self, before: usize, bytes: usize) {
        let mut state = lock(&self.state);
        state.held_bytes = state.held_bytes - before + bytes;
        if before < bytes {
            self.progress.notify_waiters();
        }
    }

    pub fn end(&self) {
        lock(&self.state).ended = true;
        self.progress.notify_waiters();
    }
}
