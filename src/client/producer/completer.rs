//! Gives one shard's events their results, and sees to it that none follows a failed event of its lane.

use std::{collections::HashMap, sync::Arc};

use super::{
    Receipt,
    accumulator::Accumulator,
    batch::{Batch, Lane, Origin, Part},
    confirmation::Ids,
    interceptor::Observer,
};
use crate::{Error, ErrorKind};

pub(super) struct Results {
    accumulator: Arc<Accumulator>,
    observer: Option<Arc<dyn Observer>>,
    /// For each lane with a failure: the ordinal below which its events were queued in ignorance
    /// of it, and what they fail with.
    broken: HashMap<Lane, (u64, Error)>,
    /// Set once `stop_on_failure` has taken effect: the ordinal from which nothing is sent, and why.
    stopped: Option<(u64, Error)>,
}

impl Results {
    pub fn new(accumulator: Arc<Accumulator>, observer: Option<Arc<dyn Observer>>) -> Self {
        Self { accumulator, observer, broken: HashMap::new(), stopped: None }
    }

    pub fn stored(&mut self, batch: Batch, ids: Ids) {
        if let (Origin::Whole { ticket, count, .. }, None) = (&batch.origin, &self.observer) {
            ticket.set_all(ids);
            return self.accumulator.settle(ticket, *count, batch.encoded.len());
        }
        for (position, part) in batch.into_parts().into_iter().enumerate() {
            self.settle(part, Ok(ids.receipt(position)));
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
        if self.accumulator.options.stop_on_failure && self.stopped_from() != Some(0) {
            let message = format!("not sent, because the producer stopped at a failure: {error}");
            let (_, stopped) = self.stopped.insert((0, Error::new(ErrorKind::Closed, message)));
            // The other shards go on up to here, so that the first failure in order is a real one.
            self.accumulator.stop(part.ordinal, stopped);
        }
        self.settle(part, Err(error.clone()));
    }

    pub fn fail_batch(&mut self, batch: Batch, error: &Error) {
        batch.into_parts().into_iter().for_each(|part| self.fail(part, error));
    }

    /// What this event must fail with instead of being sent, if anything.
    pub fn verdict(&self, lane: &Lane, part: &Part) -> Option<Error> {
        let broken = self.broken.get(lane).filter(|(below, _)| part.ordinal < *below);
        let stopped = self.stopped.as_ref().filter(|(from, _)| part.ordinal >= *from);
        broken.or(stopped).map(|(_, error)| error.clone())
    }

    /// Whether `verdict` may have anything to say.
    pub fn has_failures(&self) -> bool {
        !self.broken.is_empty() || self.stopped.is_some()
    }

    pub fn stopped_from(&self) -> Option<u64> {
        self.stopped.as_ref().map(|(from, _)| *from)
    }

    /// Learns of a failure on another shard.
    pub fn follow_stop(&mut self) {
        if self.accumulator.options.stop_on_failure && self.stopped_from() != Some(0) {
            self.stopped = self.accumulator.stopped();
        }
    }

    /// Gives an unsent event back, unless it must fail.
    pub fn vet(&mut self, lane: &Lane, part: Part) -> Option<Part> {
        let Some(error) = self.verdict(lane, &part) else { return Some(part) };
        self.settle(part, Err(error));
        None
    }

    pub fn tidy(&mut self, settled_below: u64) {
        self.broken.retain(|_, (below, _)| *below > settled_below);
    }
}
