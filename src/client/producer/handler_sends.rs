//! Tracks the events that a worker's handler sends on any producer, so that its ack can wait for them.

use std::{cell::RefCell, collections::VecDeque, ops::Range, sync::Arc};

use super::{Confirmation, accumulator::Accumulator, confirmation::BatchResults};
use crate::Error;

tokio::task_local! {
    static TRACKED: RefCell<Tracked>;
}

#[derive(Default)]
struct Tracked {
    /// The sent events, as ranges of positions in batches.
    ranges: VecDeque<(Arc<BatchResults>, Range<usize>)>,
    /// The producers of those events that have a `linger`.
    lingering: Vec<Arc<Accumulator>>,
}

/// The events that a handler has sent and that are not confirmed yet. An event whose error the handler
/// has read is left out, because the handler has already decided what that error means.
pub(in crate::client) struct HandlerSends(Vec<Confirmation>);

impl HandlerSends {
    /// Runs `future`, and tracks what it sends.
    pub fn track<F: Future>(future: F) -> impl Future<Output = F::Output> {
        TRACKED.scope(RefCell::default(), future)
    }

    /// Runs `work`, and tracks what it sends on this thread.
    pub fn track_blocking<T>(work: impl FnOnce() -> T) -> T {
        TRACKED.sync_scope(RefCell::default(), work)
    }

    /// Takes what the tracked code has sent since the last call, and ends the linger of its producers.
    #[inline]
    pub fn take() -> Option<Self> {
        let tracked = TRACKED.with(|tracked| {
            let is_empty = tracked.borrow().ranges.is_empty();
            (!is_empty).then(|| tracked.take())
        })?;
        let mut pending = Vec::new();
        for (batch, positions) in tracked.ranges {
            let positions = positions.filter(|position| !batch.is_resolved(*position));
            pending.extend(positions.map(|position| Confirmation::new(batch.clone(), position)));
        }
        (!pending.is_empty()).then(|| {
            tracked.lingering.iter().for_each(|accumulator| accumulator.flush_soon());
            Self(pending)
        })
    }

    /// Waits for the results of all events, and returns the first failure.
    pub async fn stored(self) -> Result<(), Error> {
        let mut result = Ok(());
        for confirmation in self.0 {
            result = result.and(confirmation.await.map(drop));
        }
        result
    }
}

/// Records events that were just queued, if the caller is a tracked handler.
pub(super) fn record<'a>(
    accumulator: &Arc<Accumulator>,
    sent: impl IntoIterator<Item = (&'a Arc<BatchResults>, Range<usize>)>,
) {
    let _ = TRACKED.try_with(|tracked| {
        let Tracked { ranges, lingering } = &mut *tracked.borrow_mut();
        // A handler can keep sending for hours, so forget the events that are resolved.
        while let Some((batch, positions)) = ranges.front_mut()
            && batch.is_resolved(positions.start)
        {
            positions.start += 1;
            ranges.pop_front_if(|(_, positions)| positions.start == positions.end);
        }
        for (batch, positions) in sent {
            match ranges.back_mut() {
                Some((last, range)) if Arc::ptr_eq(last, batch) && range.end == positions.start => {
                    range.end = positions.end;
                }
                _ => ranges.push_back((batch.clone(), positions)),
            }
        }
        if !accumulator.options.linger.is_zero()
            && !lingering.iter().any(|known| Arc::ptr_eq(known, accumulator))
        {
            lingering.push(accumulator.clone());
        }
    });
}
