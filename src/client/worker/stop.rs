//! Stopping workers, in two stages.

use std::io;

use tokio_util::sync::CancellationToken;

/// Tells workers to stop: see [`Worker::stop_with`](crate::Worker::stop_with). Clones are one switch.
#[derive(Clone, Debug)]
pub struct Stop {
    drain: CancellationToken,
    cancel: CancellationToken,
}

impl Stop {
    /// A switch that has not been thrown.
    pub fn new() -> Self {
        let cancel = CancellationToken::new();
        Self { drain: cancel.child_token(), cancel }
    }

    /// Drains at the first SIGINT or SIGTERM, and cancels at the second. From now on, neither ends
    /// the process by itself. Needs a Tokio runtime.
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

    /// Lets running handlers finish, hands the other events back, and waits for the last acks.
    pub fn drain(&self) {
        self.drain.cancel();
    }

    /// Drops running handlers at their next `await`, and hands their events back with no attempt used.
    pub fn cancel(&self) {
        self.cancel.cancel();
    }

    /// Waits for either stage.
    pub async fn draining(&self) {
        self.drain.cancelled().await;
    }

    /// Waits for the second stage.
    pub async fn cancelled(&self) {
        self.cancel.cancelled().await;
    }
}

impl Default for Stop {
    fn default() -> Self {
        Self::new()
    }
}
