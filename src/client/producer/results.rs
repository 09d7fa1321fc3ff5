//! Gives events their results, and sees to it that none follows a failed event of its lane.

use std::{collections::HashMap, sync::Arc};

use super::{
    Receipt,
    accumulator::Accumulator,
    batch::{Batch, Lane, Origin, Part},
    interceptor::Observer,
};
use crate::{Error, ErrorKind};

pub(super) struct Results {
    accumulator: Arc<Accumulator>,
    observer: Option<Arc<dyn Observer>>,
    /// For each lane with a failure: the ordinal below which its events were queued in ignorance
    /// of it, and what they fail with.
    broken: HashMap<Lane, (u64, Error)>,
    /// Set once `stop_on_failure` has taken effect.
    stopped: Option<Error>,
}

impl Results {
    pub fn new(accumulator: Arc<Accumulator>, observer: Option<Arc<dyn Observer>>) -> Self {
        Self { accumulator, observer, broken: HashMap::new(), stopped: None }
    }

    pub fn stored(&mut self, batch: Batch, first_id: u64) {
        if let (Origin::Whole(ticket, count), None) = (&batch.origin, &self.observer) {
            ticket.set_all(first_id);
            return self.accumulator.settle(ticket, *count, batch.encoded.len());
        }
        for (position, part) in batch.into_parts().into_iter().enumerate() {
            self.settle(part, Ok(Receipt::nth(first_id, position)));
        }
    }

    pub fn settle(&mut self, part: Part, result: Result<Receipt, Error>) {
        if let Some(observer) = &self.observer {
            observer.acknowledged(&part.event, &result);
        }
        part.ticket.set(part.position, result);
        self.accumulator.settle(&part.ticket, 1, part.bytes);
    }

    /// Fails an event for good, and with it those of its lane that are queued by now.
    pub fn fail(&mut self, part: Part, error: &Error) {
        let queued = self.accumulator.failed(error);
        let lane = Lane::of(&part.event);
        let has_lane = !part.event.key.is_empty() || part.event.source().is_some();
        if has_lane && self.verdict(&lane, &part).is_none() {
            let message = format!("not sent, because an earlier event of its key failed: {error}");
            self.broken.insert(lane, (queued, Error::new(ErrorKind::BehindRefused, message)));
        }
        if self.accumulator.options.stop_on_failure && self.stopped.is_none() {
            let message = format!("not sent, because the producer stopped at a failure: {error}");
            let stopped = self.stopped.insert(Error::new(ErrorKind::Closed, message));
            self.accumulator.close_with(stopped.clone());
        }
        self.settle(part, Err(error.clone()));
    }

    pub fn fail_batch(&mut self, batch: Batch, error: &Error) {
        batch.into_parts().into_iter().for_each(|part| self.fail(part, error));
    }

    /// What this event must fail with instead of being sent, if anything.
    pub fn verdict(&self, lane: &Lane, part: &Part) -> Option<Error> {
        let broken = self.broken.get(lane).filter(|(below, _)| part.ordinal() < *below);
        broken.map(|(_, error)| error).or(self.stopped.as_ref()).cloned()
    }

    /// Whether `verdict` may have anything to say.
    pub fn has_failures(&self) -> bool {
        !self.broken.is_empty() || self.is_stopped()
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.is_some()
    }

    pub fn tidy(&mut self, settled_below: u64) {
        self.broken.retain(|_, (below, _)| *below > settled_below);
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        if let Some(observer) = &self.observer {
            observer.closed();
        }
        self.accumulator.end();
    }
}
