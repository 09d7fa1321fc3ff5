//! Hooks that observe or change a producer's events.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;

use super::Receipt;
use crate::{BoxError, Error, Event};

/// Sees each event before it is sent, and then its result. Interceptors run in the order added.
#[allow(unused_variables)]
pub trait Interceptor<T = Bytes>: Send + Sync + 'static {
    /// Called once, when the producer is built.
    fn configure(&mut self, queue: &str) {}

    /// Called by `send`, before the serializer. An error fails that `send`.
    fn on_send(&self, event: &mut Event<T>) -> Result<(), BoxError> {
        Ok(())
    }

    /// Called once for each queued event, just before its confirmation is ready. It runs on the
    /// producer's background task for the event's shard, and must not block. Calls for different
    /// shards can run at the same time.
    fn on_acknowledgement(&self, event: &Event, result: &Result<Receipt, Error>) {}

    /// Called once, after the last acknowledgement.
    fn on_close(&self) {}
}

/// The hooks that the background task calls. Unlike `Interceptor`, it has no payload type.
pub(super) trait Observer: Send + Sync {
    fn acknowledged(&self, event: &Event, result: &Result<Receipt, Error>);
    fn closed(&self);
}

impl<T: 'static> Observer for Vec<Box<dyn Interceptor<T>>> {
    fn acknowledged(&self, event: &Event, result: &Result<Receipt, Error>) {
        self.iter().for_each(|each| catch_panic(|| each.on_acknowledgement(event, result)));
    }

    fn closed(&self) {
        self.iter().for_each(|each| catch_panic(|| each.on_close()));
    }
}

/// A panic in a hook must not end the background task, which would fail other events.
fn catch_panic(hook: impl FnOnce()) {
    if catch_unwind(AssertUnwindSafe(hook)).is_err() {
        tracing::error!("an interceptor panicked");
    }
}
