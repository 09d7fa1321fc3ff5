//! The results of sent events. The events of a batch share one `Ticket`, so none needs a channel.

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

/// An event has been stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// Rises within a key, with gaps. 0 if the producer's [`Acks`](crate::Acks) do not wait for it.
    pub id: u64,
    /// Its `dedup_id` or position had been stored before, so it was not stored again.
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

/// The results of events that were queued together.
#[derive(Default)]
pub(super) struct Ticket {
    /// How many events the producer had queued before the first of these.
    pub first_ordinal: u64,
    /// Set once no more are added.
    pub count: OnceLock<usize>,
    /// Set if all were stored at once, as they nearly always are.
    ids: OnceLock<Ids>,
    singly: Mutex<HashMap<usize, Result<Receipt, Error>>>,
    /// The positions whose errors have been returned to the program.
    errors_read: Mutex<HashSet<usize>>,
    changed: Arc<Notify>,
}

impl Ticket {
    pub fn new(first_ordinal: u64) -> Arc<Self> {
        Arc::new(Self { first_ordinal, ..Self::default() })
    }

    pub fn set_all(&self, ids: Ids) {
        let _ = self.ids.set(ids);
        self.changed.notify_waiters();
    }

    pub fn set(&self, position: usize, result: Result<Receipt, Error>) {
        lock(&self.singly).insert(position, result);
        self.changed.notify_waiters();
    }

    /// Whether the event is stored, or the program has read its error.
    pub fn is_dealt_with(&self, position: usize) -> bool {
        self.get(position)
            .is_some_and(|result| result.is_ok() || lock(&self.errors_read).contains(&position))
    }

    fn note_error_read(&self, position: usize) {
        lock(&self.errors_read).insert(position);
    }

    fn get(&self, position: usize) -> Option<Result<Receipt, Error>> {
        match self.ids.get() {
            Some(ids) => Some(Ok(ids.receipt(position))),
            None => lock(&self.singly).get(&position).cloned(),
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
            // A waiter hears of every change since it was made, so look once more after making it.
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

/// The future of one event's result. Dropping it does not stop the event.
pub struct Confirmation {
    ticket: Arc<Ticket>,
    position: usize,
    waiter: Waiter,
}

impl Confirmation {
    pub(super) fn new(ticket: Arc<Ticket>, position: usize) -> Self {
        Self { ticket, position, waiter: None }
    }

    pub(super) fn span(&self) -> (&Arc<Ticket>, Range<usize>) {
        (&self.ticket, self.position..self.position + 1)
    }

    /// Whether awaiting this would return at once.
    pub fn is_ready(&self) -> bool {
        self.ticket.get(self.position).is_some()
    }
}

impl Future for Confirmation {
    type Output = Result<Receipt, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { ticket, position, waiter } = self.get_mut();
        let result = ready!(ticket.poll(*position, waiter, cx));
        Poll::Ready(result.inspect_err(|_| ticket.note_error_read(*position)))
    }
}

/// The future of a batch's results, one for each event, in order. Dropping it stops none.
#[derive(Default)]
pub struct Confirmations {
    tickets: Vec<Arc<Ticket>>,
    /// Each is a place in `tickets`, and positions in that ticket. With several shards, most are one event long.
    spans: VecDeque<(usize, Range<usize>)>,
    results: Vec<Result<Receipt, Error>>,
    /// The errors among `results`: each is a place in `tickets`, and a position.
    errors: Vec<(usize, usize)>,
    waiter: Waiter,
}

impl Confirmations {
    pub(super) fn spans(&self) -> impl Iterator<Item = (&Arc<Ticket>, Range<usize>)> {
        self.spans.iter().map(|(at, span)| (&self.tickets[*at], span.clone()))
    }

    pub(super) fn push(&mut self, ticket: &Arc<Ticket>, position: usize) {
        let mut recent = self.tickets.iter().enumerate().rev().take(SHARDS as usize);
        let known = recent.find(|(_, it)| Arc::ptr_eq(it, ticket)).map(|(at, _)| at);
        let at = known.unwrap_or_else(|| {
            self.tickets.push(ticket.clone());
            self.tickets.len() - 1
        });
        match self.spans.back_mut() {
            Some((last, span)) if *last == at => span.end += 1,
            _ => self.spans.push_back((at, position..position + 1)),
        }
    }
}

impl Future for Confirmations {
    type Output = Vec<Result<Receipt, Error>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { tickets, spans, results, errors, waiter } = self.get_mut();
        while let Some((at, span)) = spans.front_mut() {
            results.reserve(span.len());
            while span.start < span.end {
                let result = ready!(tickets[*at].poll(span.start, waiter, cx));
                results.push(result.inspect_err(|_| errors.push((*at, span.start))));
                span.start += 1;
            }
            spans.pop_front();
        }
        errors.drain(..).for_each(|(at, position)| tickets[at].note_error_read(position));
        Poll::Ready(std::mem::take(results))
    }
}
