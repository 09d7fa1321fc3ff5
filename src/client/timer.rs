//! A timer for a loop whose next deadline keeps changing.

use std::{future::pending, pin::Pin};

use tokio::time::{Instant, Sleep, sleep_until};

/// Setting a Tokio timer takes the runtime's lock, and may take a system call. So this one is set
/// again only for an earlier deadline, and otherwise fires early.
#[derive(Default)]
pub(super) struct Timer(Option<Pin<Box<Sleep>>>);

impl Timer {
    /// Sleeps until the earliest of these deadlines. It may return sooner, at the deadline of an
    /// earlier call, so the caller must check what is due. Cancel safe.
    pub async fn sleep_until_first<const N: usize>(&mut self, deadlines: [Option<Instant>; N]) {
        let sleep = match (&mut self.0, deadlines.into_iter().flatten().min()) {
            (None, None) => return pending().await,
            (unset @ None, Some(deadline)) => unset.insert(Box::pin(sleep_until(deadline))),
            (Some(sleep), deadline) => {
                if let Some(earlier) = deadline.filter(|at| *at < sleep.deadline()) {
                    sleep.as_mut().reset(earlier);
                }
                sleep
            }
        };
        sleep.await;
        self.0 = None;
    }
}
