//! Where a session and its handlers meet: the inbox behind its lock, and who wakes whom.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::{runtime::Handle, sync::Notify, time::Instant};

use super::{
    Delivery, Failure,
    inbox::{Inbox, Shape, Turn},
    interrupt::Interrupt,
};
use crate::client::{lock, producer::Sends};

/// With quick handlers, a key goes on for this long before the next has its turn. Its events lie together
/// in memory, and one ack covers them.
const STAY: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct Desk {
    inbox: Mutex<Inbox>,
    /// Wakes one idle handler, which wakes the next if it leaves something.
    pub work: Notify,
    /// Wakes the session.
    pub news: Notify,
}

impl Desk {
    pub fn inbox(&self) -> MutexGuard<'_, Inbox> {
        lock(&self.inbox)
    }
}

/// One handler's place at the desk. If it is dropped during a turn, those events are handed back.
pub(super) struct Seat {
    pub desk: Arc<Desk>,
    pub interrupt: Arc<Interrupt>,
    number: u32,
    shape: Shape,
    turn: Turn,
    /// When a key last had to give way.
    changed: Instant,
    /// The events of the present turn, for the handler to take.
    pub events: Vec<Delivery>,
}

impl Seat {
    pub fn new(desk: Arc<Desk>, shape: Shape) -> Self {
        let interrupt = Arc::<Interrupt>::default();
        let number = desk.inbox().add_seat(interrupt.clone());
        let (turn, changed) = (Turn::default(), Instant::now());
        Self { desk, interrupt, number, shape, turn, changed, events: Vec::new() }
    }

    /// Ends the present turn, whose handler has succeeded, once its `sends` are stored. Its keys wait
    /// for that, and the seat does not.
    pub fn finish_after(&mut self, sends: Sends, runtime: &Handle) {
        let (desk, mut turn) = (self.desk.clone(), std::mem::take(&mut self.turn));
        desk.inbox().detach(&turn);
        runtime.spawn(async move {
            let result = tokio::select! {
                stored = sends.stored() => stored.map_err(|error| {
                    Failure::new(format_args!("an event that the handler sent has failed: {error}"))
                }),
                () = turn.lost() => Err(Failure::postpone(Duration::ZERO)),
            };
            desk.inbox().finish(&mut turn, &result, false);
            desk.news.notify_one();
            desk.work.notify_one();
        });
    }

    /// Ends the present turn, if any, with `result`, and starts the next. False if there is none.
    pub fn next_turn(&mut self, result: &Result<(), Failure>, now: Instant) -> bool {
        let had_turn = !self.turn.is_empty();
        let stays = had_turn && self.shape.keys == 1 && now < self.changed + STAY;
        if !stays {
            self.changed = now;
        }
        let mut inbox = self.desk.inbox();
        let was_due = inbox.has_reports();
        inbox.finish(&mut self.turn, result, stays);
        self.interrupt.clear();
        inbox.start(self.number, self.shape, &mut self.turn, &mut self.events, now);
        let (is_due, has_more) = (inbox.has_reports(), inbox.has_ready());
        drop(inbox);

        // The session hears of the first outcome since its last report, and of running dry.
        if (is_due && !was_due) || (had_turn && self.turn.is_empty()) {
            self.desk.news.notify_one();
        }
        if has_more {
            self.desk.work.notify_one();
        }
        !self.turn.is_empty()
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.desk.inbox().finish(&mut self.turn, &Err(Failure::postpone(Duration::ZERO)), false);
        self.desk.news.notify_one();
    }
}
