//! The handler that every system's consumers call, and what it records.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::SetOnce;

use crate::checker::Checker;
use crate::event::{FAILING_KEY, Stamp};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Handler {
    Instant,
    /// Instant, and records how late each event is.
    Timed,
    /// Takes about 10 ms.
    Slow,
    /// Says on standard output that it has an event, and never returns.
    Stuck,
}

/// The runtime's timer rounds this up by a millisecond.
const SLOW: Duration = Duration::from_millis(9);

pub struct Recorder {
    pub checker: Checker,
    /// When the last handler returned, and when the last ack was confirmed.
    pub all_handled: SetOnce<Instant>,
    pub all_acked: SetOnce<Instant>,
    handler: Handler,
    expected: u64,
    handled: AtomicU64,
    acked: AtomicU64,
    started: OnceLock<Instant>,
    /// For each event, how late it was if the handler is timed, or how long it took if it is slow.
    times: Mutex<Vec<(Stamp, Duration)>>,
}

impl Recorder {
    pub fn new(handler: Handler, keys: u32, expected: u64) -> Self {
        // Growing the list would add to the latencies in it.
        let timed = if handler == Handler::Timed { expected as usize } else { 0 };
        Self {
            checker: Checker::new(keys),
            all_handled: SetOnce::new(),
            all_acked: SetOnce::new(),
            handler,
            expected,
            handled: AtomicU64::new(0),
            acked: AtomicU64::new(0),
            started: OnceLock::new(),
            times: Mutex::new(Vec::with_capacity(timed)),
        }
    }

    /// Starts the clock, unless it is running, and says when it started.
    pub fn start(&self) -> Instant {
        *self.started.get_or_init(Instant::now)
    }

    /// Returns whether the event succeeded.
    pub async fn handle(&self, payload: &[u8]) -> bool {
        let Some(stamp) = Stamp::read(payload) else {
            self.checker.fail("a payload was cut short".into());
            return true;
        };
        let succeeds = stamp.key != FAILING_KEY;
        if succeeds {
            self.checker.begin(stamp);
        }
        match self.handler {
            Handler::Instant => {}
            Handler::Timed => self.record(stamp, self.start().elapsed().saturating_sub(stamp.due)),
            Handler::Slow => {
                let began = Instant::now();
                Box::pin(tokio::time::sleep(SLOW)).await;
                self.record(stamp, began.elapsed());
            }
            Handler::Stuck => {
                println!("stuck");
                std::future::pending::<()>().await;
            }
        }
        if succeeds {
            self.checker.end(stamp);
            if self.handled.fetch_add(1, Relaxed) + 1 == self.expected {
                let _ = self.all_handled.set(Instant::now());
            }
        }
        succeeds
    }

    /// The system has confirmed the acks of this many more events.
    pub fn acked(&self, events: usize) {
        if self.acked.fetch_add(events as u64, Relaxed) + events as u64 >= self.expected {
            let _ = self.all_acked.set(Instant::now());
        }
    }

    pub fn handled(&self) -> u64 {
        self.handled.load(Relaxed)
    }

    pub fn acks(&self) -> u64 {
        self.acked.load(Relaxed)
    }

    pub fn times(&self) -> Vec<(Stamp, Duration)> {
        self.times.lock().expect("no handler panics").clone()
    }

    fn record(&self, stamp: Stamp, time: Duration) {
        self.times.lock().expect("no handler panics").push((stamp, time));
    }
}
