//! Notes the events that a handler sends on any producer, so that its ack can wait for them.

use std::{cell::RefCell, collections::VecDeque, ops::Range, sync::Arc};

use super::{Confirmation, accumulator::Accumulator, confirmation::Ticket};
use crate::Error;

tokio::task_local! {
    static NOTED: RefCell<Noted>;
}

#[derive(Default)]
struct Noted {
    /// Each is a ticket, and positions in it.
    spans: VecDeque<(Arc<Ticket>, Range<usize>)>,
    /// Those of their producers that linger.
    lingering: Vec<Arc<Accumulator>>,
}

/// The events that a handler has sent, and that are not known to be stored. If the handler has read
/// an event's error, that event is not among them: the handler has decided what the error means.
pub(in crate::client) struct Sends(Vec<Confirmation>);

impl Sends {
    /// Runs `future`, and notes what it sends.
    pub fn watch<F: Future>(future: F) -> impl Future<Output = F::Output> {
        NOTED.scope(RefCell::default(), future)
    }

    /// Runs `work`, and notes what it sends on this thread.
    pub fn watch_blocking<T>(work: impl FnOnce() -> T) -> T {
        NOTED.sync_scope(RefCell::default(), work)
    }

    /// What the watched code has sent since the last call. Its producers stop lingering.
    #[inline]
    pub fn take() -> Option<Self> {
        let noted = NOTED.with(|noted| {
            let is_empty = noted.borrow().spans.is_empty();
            (!is_empty).then(|| noted.take())
        })?;
        let mut open = Vec::new();
        for (ticket, positions) in noted.spans {
            let positions = positions.filter(|position| !ticket.is_dealt_with(*position));
            open.extend(positions.map(|position| Confirmation::new(ticket.clone(), position)));
        }
        (!open.is_empty()).then(|| {
            noted.lingering.iter().for_each(|accumulator| accumulator.hurry());
            Self(open)
        })
    }

    /// Waits until all are stored, or have failed. Gives the first failure.
    pub async fn stored(self) -> Result<(), Error> {
        let mut result = Ok(());
        for confirmation in self.0 {
            result = result.and(confirmation.await.map(drop));
        }
        result
    }
}

/// Notes events that have just been queued, if the caller is being watched.
pub(super) fn note<'a>(
    accumulator: &Arc<Accumulator>,
    sent: impl IntoIterator<Item = (&'a Arc<Ticket>, Range<usize>)>,
) {
    let _ = NOTED.try_with(|noted| {
        let Noted { spans, lingering } = &mut *noted.borrow_mut();
        // A handler may send for hours, so what is settled must not pile up.
        while let Some((ticket, positions)) = spans.front_mut()
            && ticket.is_dealt_with(positions.start)
        {
            positions.start += 1;
            spans.pop_front_if(|(_, positions)| positions.start == positions.end);
        }
        for (ticket, positions) in sent {
            match spans.back_mut() {
                Some((last, span)) if Arc::ptr_eq(last, ticket) && span.end == positions.start => {
                    span.end = positions.end;
                }
                _ => spans.push_back((ticket.clone(), positions)),
            }
        }
        if !accumulator.options.linger.is_zero()
            && !lingering.iter().any(|known| Arc::ptr_eq(known, accumulator))
        {
            lingering.push(accumulator.clone());
        }
    });
}
