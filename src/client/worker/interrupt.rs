//! Cancels an async handler that is still running at the deadline of its lost lease.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering::*},
    task::Poll,
};

use futures_util::task::AtomicWaker;

/// Raised and cleared only under the inbox's lock, so that it cannot cancel a later call by mistake.
#[derive(Default)]
pub(super) struct Interrupt {
    is_raised: AtomicBool,
    waker: AtomicWaker,
}

impl Interrupt {
    pub fn raise(&self) {
        self.is_raised.store(true, Release);
        self.waker.wake();
    }

    pub fn clear(&self) {
        self.is_raised.store(false, Relaxed);
    }

    /// Runs `future`, and returns `None` if it is interrupted. The waker is registered only if the
    /// future has to wait, which keeps fast handlers cheap.
    pub fn run<F: Future>(
        &self,
        mut future: Pin<&mut F>,
    ) -> impl Future<Output = Option<F::Output>> {
        poll_fn(move |cx| {
            if !self.is_raised.load(Acquire)
                && let Poll::Ready(output) = future.as_mut().poll(cx)
            {
                return Poll::Ready(Some(output));
            }
            self.waker.register(cx.waker());
            if self.is_raised.load(Acquire) { Poll::Ready(None) } else { Poll::Pending }
        })
    }
}
