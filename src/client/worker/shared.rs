//! The state that a worker's session shares with its handlers, and how they wake each other.

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{runtime::Handle, sync::Notify, time::Instant};

use super::{
    Delivery, Failure,
    failure::Action,
    inbox::{BatchSize, Call, Inbox},
    interrupt::Interrupt,
};
use crate::client::{lock, log, producer::HandlerSends};

/// A fast handler stays on one key for this long before it moves to the next. The key's events are
/// adjacent in memory, and one ack covers them all.
const TIME_SLICE: Duration = Duration::from_micros(100);
/// A worker logs at most one failure of its handler in this time. The server's history has them all.
const FAILURE_LOG_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Shared {
    queue: String,
    failure_logged: Mutex<Option<Instant>>,
    inbox: Mutex<Inbox>,
    /// Wakes one idle handler, which wakes another if more leases are ready. The one that ran last is
    /// preferred, because its memory is still in the CPU cache.
    pub wake_handler: Notify,
    /// A handler has woken another, which has not looked at the inbox yet. Until it has, handlers wake
    /// no more, since a fast one may finish all the work in that time.
    is_waking: AtomicBool,
    pub wake_session: Notify,
}

impl Shared {
    pub fn new(queue: &str) -> Arc<Self> {
        Arc::new(Self {
            queue: queue.into(),
            inbox: Mutex::new(Inbox::new(queue)),
            ..Self::default()
        })
    }

    pub fn inbox(&self) -> MutexGuard<'_, Inbox> {
        lock(&self.inbox)
    }

    #[cold]
    fn log_failure(&self, Failure { action, reason, .. }: &Failure, now: Instant) {
        let mut logged = lock(&self.failure_logged);
        let is_due = logged.is_none_or(|at| at + FAILURE_LOG_INTERVAL <= now);
        if is_due && !matches!(action, Action::Postpone(_)) {
            *logged = Some(now);
            drop(logged);
            log::warn_program(&self.queue, format_args!("the handler failed: {reason:?}"));
        }
    }
}

/// One unit of the worker's concurrency, which makes one handler call at a time. Dropping it during
/// a call releases that call's events.
pub(super) struct Slot {
    pub shared: Arc<Shared>,
    pub interrupt: Arc<Interrupt>,
    index: u32,
    size: BatchSize,
    call: Call,
    slice_start: Instant,
    /// The events of the current call, for the handler to take.
    pub events: Vec<Delivery>,
}

impl Slot {
    pub fn new(shared: Arc<Shared>, size: BatchSize) -> Self {
        let interrupt = Arc::<Interrupt>::default();
        let index = shared.inbox().add_slot(interrupt.clone());
        let (call, slice_start) = (Call::default(), Instant::now());
        Self { shared, interrupt, index, size, call, slice_start, events: Vec::new() }
    }

    /// Finishes a successful call in the background, once the events that it sent are stored. The
    /// call's keys wait for that, but the slot is free for other keys.
    pub fn finish_after(&mut self, sends: HandlerSends, runtime: &Handle) {
        let (shared, mut call) = (self.shared.clone(), std::mem::take(&mut self.call));
        shared.inbox().detach(&call);
        runtime.spawn(async move {
            let result = tokio::select! {
                stored = sends.stored() => stored.map_err(|error| {
                    Failure::new(format_args!("an event that the handler sent has failed: {error}"))
                }),
                () = call.lost() => Err(Failure::release()),
            };
            shared.inbox().finish(&mut call, &result, false);
            shared.wake_session.notify_one();
            shared.wake_handler.notify_last();
        });
    }

    /// Finishes the current call, if any, with `result`, and starts the next one. Returns false if no
    /// event is ready.
    pub fn next_call(&mut self, result: &Result<(), Failure>, now: Instant) -> bool {
        let was_busy = !self.call.is_empty();
        if let (true, Err(failure)) = (was_busy, result) {
            self.shared.log_failure(failure, now);
        }
        let same_key = was_busy && self.size.keys == 1 && now < self.slice_start + TIME_SLICE;
        if !same_key {
            self.slice_start = now;
        }
        if !was_busy {
            self.shared.is_waking.store(false, Relaxed);
        }
        let mut inbox = self.shared.inbox();
        let had_reports = inbox.has_reports();
        inbox.finish(&mut self.call, result, same_key);
        self.interrupt.clear();
        inbox.start(self.index, self.size, &mut self.call, &mut self.events, now);
        let (has_reports, has_ready) = (inbox.has_reports(), inbox.has_ready());
        drop(inbox);

        // Wake the session only for the first outcome since its last request, or when work runs out.
        if (has_reports && !had_reports) || (was_busy && self.call.is_empty()) {
            self.shared.wake_session.notify_one();
        }
        let is_waking = &self.shared.is_waking;
        if has_ready && !is_waking.load(Relaxed) && !is_waking.swap(true, Relaxed) {
            self.shared.wake_handler.notify_last();
        }
        !self.call.is_empty()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.shared.inbox().finish(&mut self.call, &Err(Failure::release()), false);
        self.shared.wake_session.notify_one();
    }
}
