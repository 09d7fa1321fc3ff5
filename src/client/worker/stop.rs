//! [`Stop`], which stops workers in two stages: drain, then cancel.

use std::io;

use tokio_util::sync::CancellationToken;

/// Tells workers to stop: see [`Worker::stop_with`](crate::Worker::stop_with). Clones share their state.
#[derive(Clone, Debug)]
pub struct Stop {
    drain: CancellationToken,
    cancel: CancellationToken,
}

impl Stop {
    /// Creates a `Stop` that has not been triggered.
    pub fn new() -> Self {
        let cancel = CancellationToken::new();
        Self { drain: cancel.child_token(), cancel }
    }

    /// Drains at the first SIGINT or SIGTERM, and cancels at the second. After this call, neither
    /// signal terminates the process. It must be called within a Tokio runtime.
    pub fn on_signals() -> io::Result<Self> {
        #[cfg(unix)]
        let (mut interrupt, mut terminate) = {
            use tokio::signal::unix::{SignalKind, signal};
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
        };
        #[cfg(windows)]
        let (mut interrupt, mut terminate) =
            (tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_close()?);

        let stop = Self::new();
        let stages = [stop.drain.clone(), stop.cancel.clone()];
        tokio::spawn(async move {
            for stage in stages {
                tokio::select! {
                    _ = interrupt.recv() => stage.cancel(),
                    _ = terminate.recv() => stage.cancel(),
                }
            }
        });
        Ok(stop)
    }

    /// Lets running handlers finish, releases the other events, and waits for the last acks.
    pub fn drain(&self) {
        self.drain.cancel();
    }

    /// Drops running handlers at their next `await`, and releases their events without using an attempt.
    pub fn cancel(&self) {
        self.cancel.cancel();
    }

    /// Waits until `drain` or `cancel` has been called.
    pub async fn draining(&self) {
        self.drain.cancelled().await;
    }

    /// Waits until `cancel` has been called.
    pub async fn cancelled(&self) {
        self.cancel.cancelled().await;
    }
}

impl Default for Stop {
    fn default() -> Self {
        Self::new()
    }
}
