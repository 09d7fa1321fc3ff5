//! The futures that `send` returns. A batch's events share one `BatchResults`, so that no event
//! needs a channel of its own.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    ops::Range,
    pin::Pin,
    sync::{Arc, Mutex, OnceLock},
    task::{Context, Poll, ready},
};

use keylane_core::limits::SHARDS;
use tokio::sync::{Notify, futures::OwnedNotified};

use crate::{Error, client::lock};

/// The confirmation that an event has been stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// Ids increase within a key, but are not consecutive. The id is 0 if the producer's
    /// [`Acks`](crate::Acks) setting confirms the event before it has one.
    pub id: u64,
    /// The event was not stored again, because its `dedup_id` or position had been stored before.
    pub duplicate: bool,
}

/// The ids of a batch's events.
#[derive(Clone, Copy)]
pub(super) struct Ids {
    /// 0 if they are unknown.
    pub first: u64,
    pub step: u64,
}

impl Ids {
    pub fn receipt(self, position: usize) -> Receipt {
        let offset = if self.first == 0 { 0 } else { self.step * position as u64 };
        Receipt { id: self.first.saturating_add(offset), duplicate: false }
    }
}

/// The results of the events that were queued in one batch.
#[derive(Default)]
pub(super) struct BatchResults {
    /// How many events the producer had queued before the first of these.
    pub first_ordinal: u64,
    /// The number of events. Set when the batch is sealed.
    pub count: OnceLock<usize>,
    /// Set if the whole batch was stored, which is the usual case. Otherwise `per_event` is used.
    ids: OnceLock<Ids>,
    per_event: Mutex<HashMap<usize, Result<Receipt, Error>>>,
    /// The positions whose errors have been returned to the program.
    errors_read: Mutex<HashSet<usize>>,
    changed: Arc<Notify>,
}

impl BatchResults {
    pub fn new(first_ordinal: u64) -> Arc<Self> {
        Arc::new(Self { first_ordinal, ..Self::default() })
    }

    pub fn set_all(&self, ids: Ids) {
        let _ = self.ids.set(ids);
        self.changed.notify_waiters();
    }

    pub fn set(&self, position: usize, result: Result<Receipt, Error>) {
        lock(&self.per_event).insert(position, result);
        self.changed.notify_waiters();
    }

    /// Whether the event has been stored, or has failed and the program has read the error.
    pub fn is_resolved(&self, position: usize) -> bool {
        self.get(position)
            .is_some_and(|result| result.is_ok() || lock(&self.errors_read).contains(&position))
    }

    fn mark_error_read(&self, position: usize) {
        lock(&self.errors_read).insert(position);
    }

    fn get(&self, position: usize) -> Option<Result<Receipt, Error>> {
        match self.ids.get() {
            Some(ids) => Some(Ok(ids.receipt(position))),
            None => lock(&self.per_event).get(&position).cloned(),
        }
    }

    fn poll(
        &self,
        position: usize,
        waiter: &mut Waiter,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Receipt, Error>> {
        loop {
            if let Some(result) = self.get(position) {
                *waiter = None;
                return Poll::Ready(result);
            }
            // A waiter sees only the changes after its creation, so check the result again after that.
            match waiter {
                None => *waiter = Some(Box::pin(self.changed.clone().notified_owned())),
                Some(changed) => {
                    ready!(changed.as_mut().poll(cx));
                    *waiter = None;
                }
            }
        }
    }
}

type Waiter = Option<Pin<Box<OwnedNotified>>>;

/// A future of one event's result. Dropping it does not cancel the event.
pub struct Confirmation {
    batch: Arc<BatchResults>,
    position: usize,
    waiter: Waiter,
}

impl Confirmation {
    pub(super) fn new(batch: Arc<BatchResults>, position: usize) -> Self {
        Self { batch, position, waiter: None }
    }

    pub(super) fn range(&self) -> (&Arc<BatchResults>, Range<usize>) {
        (&self.batch, self.position..self.position + 1)
    }

    /// Whether awaiting this would return at once.
    pub fn is_ready(&self) -> bool {
        self.batch.get(self.position).is_some()
    }
}

impl Future for Confirmation {
    type Output = Result<Receipt, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { batch, position, waiter } = self.get_mut();
        let result = ready!(batch.poll(*position, waiter, cx));
        Poll::Ready(result.inspect_err(|_| batch.mark_error_read(*position)))
    }
}

/// A future of the results of `send_batch`, one for each event, in order. Dropping it cancels nothing.
#[derive(Default)]
pub struct Confirmations {
    batches: Vec<Arc<BatchResults>>,
    /// An index into `batches`, and positions in that batch. With several shards, most ranges have
    /// only one event.
    ranges: VecDeque<(usize, Range<usize>)>,
    results: Vec<Result<Receipt, Error>>,
    /// The errors in `results`, each as an index into `batches` and a position.
    errors: Vec<(usize, usize)>,
    waiter: Waiter,
}

impl Confirmations {
    pub(super) fn ranges(&self) -> impl Iterator<Item = (&Arc<BatchResults>, Range<usize>)> {
        self.ranges.iter().map(|(index, range)| (&self.batches[*index], range.clone()))
    }

    pub(super) fn push(&mut self, batch: &Arc<BatchResults>, position: usize) {
        let mut recent = self.batches.iter().enumerate().rev().take(SHARDS as usize);
        let known = recent.find(|(_, it)| Arc::ptr_eq(it, batch)).map(|(index, _)| index);
        let index = known.unwrap_or_else(|| {
            self.batches.push(batch.clone());
            self.batches.len() - 1
        });
        match self.ranges.back_mut() {
            Some((last, range)) if *last == index => range.end += 1,
            _ => self.ranges.push_back((index, position..position + 1)),
        }
    }
}

impl Future for Confirmations {
    type Output = Vec<Result<Receipt, Error>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { batches, ranges, results, errors, waiter } = self.get_mut();
        while let Some((index, range)) = ranges.front_mut() {
            results.reserve(range.len());
            while range.start < range.end {
                let result = ready!(batches[*index].poll(range.start, waiter, cx));
                results.push(result.inspect_err(|_| errors.push((*index, range.start))));
                range.start += 1;
            }
            ranges.pop_front();
        }
        errors.drain(..).for_each(|(index, position)| batches[index].mark_error_read(position));
        Poll::Ready(std::mem::take(results))
    }
}
