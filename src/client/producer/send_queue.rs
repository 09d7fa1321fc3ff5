//! What is sent next to one shard, under which number, and what each answer means. It does no I/O.
//!
//! A batch that has a number never changes: it is sent again as it was until it is answered, or is
//! given up together with the producer's id.
//!
//! A batch that is given up may still be on its way, so it is fenced: an empty batch is sent under its
//! number, and nothing new follows until that is answered. Either the original was stored by then, or
//! the server will take it for a repeat.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use keylane_core::limits::UNSEEN_BATCHES;
use tokio::time::Instant;

use super::{
    Acks, Receipt,
    accumulator::Accumulator,
    batch::{Batch, Lane, Part},
    confirmation::Ids,
    holds::Holds,
    interceptor::Observer,
    line::Push,
    results::Results,
};
use crate::{
    Error, ErrorKind,
    client::{random_id, stream_size::StreamSize},
    proto as pb,
};

/// With this many batches in flight, one that is not full goes on filling. Shards divide the number
/// among them, since each batch costs the server a sync however small it is.
const BUSY_BATCHES: usize = 4;
/// But it is sealed this long after its linger, so that its events have about the same deadline.
pub(super) const LONGEST_FILL: Duration = Duration::from_millis(100);
/// The wait after a refusal that names none.
const RETRY_WAIT: Duration = Duration::from_millis(50);
/// The most that a request takes beyond its events.
const HEAD_BYTES: usize = 256;
/// An event is given up once this many streams were cut while they carried nothing else.
const CUTS_PER_EVENT: u32 = 5;

pub(super) struct Outbox {
    accumulator: Arc<Accumulator>,
    shard: usize,
    shard_count: usize,
    ready: VecDeque<Batch>,
    flights: VecDeque<Flight>,
    /// The numbers of batches that were given up in doubt. While there are any, there are no flights.
    fences: VecDeque<pb::BatchNumber>,
    /// How many of `flights` or `fences` have been written to the present stream.
    written: usize,
    size: StreamSize,
    /// Serials count the batches that were ever numbered. This many are answered or given up.
    answered: u64,
    producer_id: Bytes,
    /// The serial after which `producer_id` came into use.
    id_since: u64,
    /// Why nothing moves, for those that time out.
    obstacle: Option<Error>,
    /// Set while the queue is full: one batch at a time is tried, and none before this.
    full_until: Option<Instant>,
    /// From which ordinal a stopped producer's events have been cleared out.
    cleared_from: Option<u64>,
    holds: Holds,
    results: Results,
}

struct Flight {
    batch: Batch,
    number: pb::BatchNumber,
    /// It was written to a stream that broke, so it may have been stored.
    in_doubt: bool,
    /// Where it ends in the stream that it was last written to.
    offset: usize,
    /// Set for an event that is larger than any stream has carried: how many were cut under it. No
    /// batch follows such an event until it is answered, so that it can fail alone.
    cuts: Option<u32>,
}

impl Flight {
    fn bytes(&self) -> usize {
        self.batch.encoded.len() + HEAD_BYTES
    }
}

impl Outbox {
    pub fn new(
        accumulator: Arc<Accumulator>,
        observer: Option<Arc<dyn Observer>>,
        shard: usize,
        shard_count: usize,
    ) -> Self {
        Self {
            shard,
            shard_count,
            ready: VecDeque::new(),
            flights: VecDeque::new(),
            fences: VecDeque::new(),
            written: 0,
            size: StreamSize::default(),
            answered: 0,
            producer_id: random_id(),
            id_since: 0,
            obstacle: None,
            full_until: None,
            cleared_from: None,
            holds: Holds::new(accumulator.clone()),
            results: Results::new(accumulator.clone(), observer),
            accumulator,
        }
    }

    /// The next request for a stream that allows `credit` unanswered ones.
    pub fn next(&mut self, credit: usize, now: Instant) -> Option<Push> {
        if self.written >= credit.min(UNSEEN_BATCHES as usize) {
            return None;
        }
        if !self.fences.is_empty() {
            let number = self.fences.get(self.written)?.clone();
            self.written += 1;
            return Some(self.request(number, Acks::Quorum, Bytes::new()));
        }
        if self.written == self.flights.len() {
            if self.flights.back().is_some_and(|flight| flight.cuts.is_some()) {
                return None;
            }
            let batch = self.next_batch(now)?;
            let number = pb::BatchNumber {
                producer_id: self.producer_id.clone(),
                sequence: self.sent() + 1 - self.id_since,
                seen: self.answered - self.id_since,
            };
            let cuts = (batch.encoded.len() > self.most_bytes()).then_some(0);
            self.flights.push_back(Flight { batch, number, in_doubt: false, offset: 0, cuts });
        }
        if self.is_stream_full() {
            return None;
        }
        let flight = &mut self.flights[self.written];
        flight.offset = self.size.wrote(flight.bytes());
        self.written += 1;
        let (number, events) = (flight.number.clone(), flight.batch.encoded.clone());
        Some(self.request(number, self.accumulator.options.acks, events))
    }

    fn request(&self, number: pb::BatchNumber, acks: Acks, events: Bytes) -> Push {
        let head = pb::PushStreamRequest {
            queue: self.accumulator.options.queue.clone(),
            events: Vec::new(),
            acks: acks.to_wire().into(),
            batch: Some(number),
            shard: (self.shard_count > 1).then_some(pb::ShardChoice {
                index: self.shard as u32,
                count: self.shard_count as u32,
            }),
        };
        Push { head, events }
    }

    /// The size of events that is known to get through any proxy on the way.
    fn most_bytes(&self) -> usize {
        self.size.proven() - HEAD_BYTES
    }

    fn is_stream_full(&self) -> bool {
        let next = self.flights.get(self.written);
        !self.size.is_unused() && next.is_some_and(|next| next.bytes() > self.size.room())
    }

    /// True if the stream is full and all on it is answered. The caller must then open the next.
    pub fn leaves_full_stream(&mut self) -> bool {
        let leaves = self.written == 0 && self.is_stream_full();
        if leaves {
            self.size.filled();
            self.size.restart();
        }
        leaves
    }

    /// Whether there are fences, and the server has not just refused them.
    pub fn can_fence(&self) -> bool {
        !self.fences.is_empty() && self.obstacle.as_ref().is_none_or(Error::is_outage)
    }

    pub fn is_empty(&self) -> bool {
        self.flights.is_empty() && self.ready.is_empty() && self.holds.first_ordinal().is_none()
    }

    /// Whether only sending a batch again can tell what became of it.
    pub fn owes_resend(&self) -> bool {
        self.fences.len() > self.written
            || self.flights.iter().skip(self.written).any(|flight| flight.in_doubt)
    }

    pub fn awaits_answer(&self) -> bool {
        self.written > 0 || self.owes_resend()
    }

    /// Gives up all its events, and those of its tray, to be sorted anew. It must await no answer.
    pub fn recall(mut self, tray: VecDeque<Batch>) -> Vec<Part> {
        let mut parts = self.holds.take_from(0);
        self.holds.tidy(u64::MAX);
        let batches = self.flights.into_iter().map(|flight| flight.batch);
        parts.extend(batches.chain(self.ready).chain(tray).flat_map(Batch::into_parts));
        let vet = |part: Part| self.results.vet(&Lane::of(&part.event), part);
        parts.into_iter().filter_map(vet).collect()
    }

    /// Takes on recalled events, which are by ordinal.
    pub fn adopt(&mut self, parts: Vec<Part>) {
        let options = &self.accumulator.options;
        let mut parts = parts.into_iter().peekable();
        while let Some(first) = parts.next() {
            let latest = first.deadline + options.linger + LONGEST_FILL;
            let (mut bytes, mut batch) = (first.bytes, vec![first]);
            while batch.len() < options.batch_events
                && bytes < options.batch_bytes
                && let Some(part) = parts.next_if(|part| part.deadline <= latest)
            {
                bytes += part.bytes;
                batch.push(part);
            }
            self.ready.extend(Batch::from_parts(batch));
        }
    }

    fn sent(&self) -> u64 {
        self.answered + self.flights.len() as u64
    }

    fn next_batch(&mut self, now: Instant) -> Option<Batch> {
        if self.full_until.is_some_and(|until| until > now || !self.flights.is_empty()) {
            return None;
        }
        let most_bytes = self.most_bytes();
        let retries = self.holds.due(now, self.answered, self.sent() + 1, most_bytes);
        if !retries.is_empty() {
            return Batch::from_parts(retries);
        }
        if self.ready.is_empty() && self.flights.len() < BUSY_BATCHES.div_ceil(self.shard_count) {
            self.accumulator.take(self.shard, &mut self.ready, Duration::ZERO);
        }
        while let Some(batch) = self.ready.pop_front() {
            if batch.encoded.len() > most_bytes && batch.count() > 1 {
                batch.split(most_bytes).into_iter().rev().for_each(|it| self.ready.push_front(it));
            } else if let Some(batch) = self.sift(batch) {
                return Some(batch);
            }
        }
        None
    }

    /// Takes out of an unnumbered batch the events that would overtake a refused or failed one.
    fn sift(&mut self, batch: Batch) -> Option<Batch> {
        if self.holds.is_empty() && !self.results.has_failures() {
            return Some(batch);
        }
        let keep = |part: Part| {
            let lane = Lane::of(&part.event);
            let part = self.results.vet(&lane, part)?;
            self.holds.divert(&lane, part)
        };
        Batch::from_parts(batch.into_parts().into_iter().filter_map(keep).collect())
    }

    /// An error means that the stream can no longer be trusted.
    pub fn answer(&mut self, answer: pb::PushStreamResponse, now: Instant) -> Result<(), Error> {
        if self.fences.pop_front_if(|number| number.sequence == answer.sequence).is_some() {
            (self.written, self.obstacle) = (self.written.saturating_sub(1), None);
            return Ok(());
        }
        let expected = |flight: &mut Flight| flight.number.sequence == answer.sequence;
        let Some(Flight { batch, offset, .. }) = self.flights.pop_front_if(expected) else {
            let message = format!("the server answered batch {} out of turn", answer.sequence);
            return Err(Error::new(ErrorKind::Unavailable, message));
        };
        self.written = self.written.saturating_sub(1);
        self.answered += 1;
        self.size.answered(offset);
        self.obstacle = None;
        self.full_until.take_if(|until| *until <= now);
        let ids = Ids { first: answer.first_id, step: answer.id_step.max(1).into() };
        if answer.exceptions.is_empty() {
            self.results.stored(batch, ids);
            return Ok(());
        }
        let mut exceptions = answer.exceptions.into_iter().peekable();
        for (position, part) in batch.into_parts().into_iter().enumerate() {
            let exception = exceptions.next_if(|next| next.position as usize == position);
            match exception.and_then(|exception| exception.result) {
                None => self.results.settle(part, Ok(ids.receipt(position))),
                Some(pb::PushResult { id, duplicate, error: None }) => {
                    self.results.settle(part, Ok(Receipt { id, duplicate }));
                }
                Some(pb::PushResult { error: Some(error), .. }) => {
                    self.refused(part, Error::from_refusal(error), now);
                }
            }
        }
        Ok(())
    }

    fn refused(&mut self, part: Part, error: Error, now: Instant) {
        if let Some(error) = self.results.verdict(&Lane::of(&part.event), &part) {
            return self.results.settle(part, Err(error));
        }
        let retry_at = now + error.retry_after().unwrap_or(RETRY_WAIT);
        let retry = self.accumulator.options.retry_refused && error.is_retryable();
        // A ban that outlasts the event's time is reported now, though it may be lifted early.
        let in_time = retry_at < part.deadline;
        if (retry && in_time) || error.kind() == ErrorKind::BehindRefused {
            if error.kind() == ErrorKind::QueueFull {
                (self.full_until, self.obstacle) = (Some(retry_at), Some(error.clone()));
            }
            self.holds.refused(part, error, retry_at, self.sent());
        } else {
            self.results.fail(part, &error);
        }
    }

    /// The stream has ended with this error, or could not be opened.
    pub fn broke(&mut self, error: &Error) {
        let options = &self.accumulator.options;
        let (retry_refused, acks) = (options.retry_refused, options.acks);
        let too_large = if error.is_from_server() { None } else { self.note_cut(error) };
        self.stream_ended(error.is_outage() || !error.is_from_server());
        self.obstacle = Some(error.clone());
        if let Some(too_large) = too_large {
            self.start_over(&too_large);
        } else if !self.fences.is_empty()
            && matches!(error.kind(), ErrorKind::OutOfSequence | ErrorKind::Invalid)
        {
            // The server would refuse the originals too, or it is too old to take an empty batch.
            self.fences.clear();
        } else if error.kind() == ErrorKind::OutOfSequence {
            // With lesser acks the server may have lost what it confirmed, and so all that followed.
            if matches!(acks, Acks::None | Acks::Leader) {
                self.flights.iter_mut().for_each(|flight| flight.in_doubt = false);
            }
            self.start_over(error);
        } else if !(error.is_outage() || (retry_refused && error.is_retryable())) {
            self.fail_all(error);
        }
    }

    /// Gives an error if the one event on the stream seems too large ever to get through.
    fn note_cut(&mut self, cause: &Error) -> Option<Error> {
        self.size.cut();
        let flight = self.flights.front_mut().filter(|_| self.written == 1)?;
        let bytes = flight.batch.encoded.len();
        let cuts = flight.cuts.as_mut()?;
        *cuts += 1;
        (*cuts >= CUTS_PER_EVENT).then(|| {
            let message = format!(
                "an event of {bytes} bytes does not reach the server: {cuts} streams in a row were \
                 cut while they carried it. If a proxy limits the size of requests, raise its limit \
                 (in nginx, client_max_body_size). The last error: {cause}"
            );
            Error::new(ErrorKind::Invalid, message)
        })
    }

    pub fn stream_ended(&mut self, in_doubt: bool) {
        self.size.restart();
        let written = self.flights.iter_mut().take(std::mem::take(&mut self.written));
        written.for_each(|flight| flight.in_doubt |= in_doubt);
    }

    /// Goes on under a new id. Batches in doubt fail, and are fenced.
    fn start_over(&mut self, error: &Error) {
        if self.flights.iter().any(|flight| flight.in_doubt) {
            self.fences.extend(self.flights.iter().map(|flight| flight.number.clone()));
        }
        self.answered = self.sent();
        (self.producer_id, self.id_since) = (random_id(), self.answered);
        let unknown = error.clone().with_unknown_fate();
        let mut unsent = VecDeque::new();
        for Flight { batch, in_doubt, .. } in std::mem::take(&mut self.flights) {
            if in_doubt {
                self.results.fail_batch(batch, &unknown);
            } else {
                // Sifted now, before a held lane can be tried again without its events in here.
                unsent.extend(self.sift(batch));
            }
        }
        unsent.append(&mut self.ready);
        self.ready = unsent;
    }

    pub fn fail_all(&mut self, error: &Error) {
        // Taken first: whatever is sent by one who has seen the failure gets a try of its own.
        self.accumulator.take_all(self.shard, &mut self.ready);
        self.start_over(error);
        for (part, _) in self.holds.take_if(|_, _| true) {
            self.results.fail(part, error);
        }
        while let Some(batch) = self.ready.pop_front() {
            self.results.fail_batch(batch, error);
        }
    }

    /// Gives up what is out of time or behind a failure. True if the stream must be given up too.
    pub fn sweep(&mut self, now: Instant) -> bool {
        self.accumulator.take(self.shard, &mut self.ready, LONGEST_FILL);
        self.results.follow_stop();
        let behind_fences =
            self.ready.front().filter(|_| self.written > 0 && !self.fences.is_empty());
        let mut waiting = self.flights.iter().map(|flight| &flight.batch).chain(behind_fences);
        let overdue = waiting.any(|batch| batch.deadline <= now);
        if overdue {
            self.stream_ended(true);
            self.start_over(&self.timed_out(self.obstacle.as_ref()));
        }
        for (part, refusal) in self.holds.take_if(|_, first| first.deadline <= now) {
            let error = self.results.verdict(&Lane::of(&part.event), &part);
            self.results.fail(part, &error.unwrap_or(refusal));
        }
        self.clear_stopped();
        while let Some(batch) = self.ready.pop_front_if(|batch| batch.deadline <= now) {
            self.results.fail_batch(batch, &self.timed_out(self.obstacle.as_ref()));
            self.clear_stopped();
        }
        if self.results.has_failures() {
            let behind =
                self.holds.take_if(|lane, first| self.results.verdict(lane, first).is_some());
            for (part, refusal) in behind {
                let error = self.results.verdict(&Lane::of(&part.event), &part);
                self.results.fail(part, &error.unwrap_or(refusal));
            }
            self.results.tidy(self.settled_below());
        }
        self.holds.tidy(self.answered);
        overdue
    }

    /// Fails at once what a stop keeps from being sent, without waiting for a stream.
    fn clear_stopped(&mut self) {
        let stopped = self.results.stopped_from();
        let Some(from) = stopped.filter(|_| stopped != self.cleared_from) else { return };
        self.cleared_from = stopped;
        self.accumulator.take_all(self.shard, &mut self.ready);
        for part in self.holds.take_from(from) {
            self.results.vet(&Lane::of(&part.event), part);
        }
        let ready = std::mem::take(&mut self.ready);
        self.ready = ready.into_iter().filter_map(|batch| self.sift(batch)).collect();
    }

    /// Every event of this shard before this one has its result.
    fn settled_below(&self) -> u64 {
        let batches = self.flights.iter().map(|flight| &flight.batch).chain(&self.ready);
        let firsts = batches.map(Batch::first_ordinal).chain(self.holds.first_ordinal());
        firsts.fold(self.accumulator.outlook(self.shard).waiting_from, u64::min)
    }

    /// A refusal keeps its kind: it says more than that time ran out.
    fn timed_out(&self, obstacle: Option<&Error>) -> Error {
        let timeout = self.accumulator.options.delivery_timeout;
        let message = format!("not confirmed within {timeout:?}");
        match obstacle {
            Some(refusal) if !refusal.is_outage() => refusal.clone(),
            Some(outage) => Error::new(ErrorKind::TimedOut, format!("{message}: {outage}")),
            None => Error::new(ErrorKind::TimedOut, message),
        }
    }

    /// When `sweep` or `next` may have something to do, if nothing else happens.
    pub fn next_wake(&mut self, now: Instant) -> Option<Instant> {
        // Sifting may have added to the holds since the sweep.
        self.holds.tidy(self.answered);
        let batches = self.flights.iter().map(|flight| &flight.batch).chain(self.ready.front());
        let retries =
            self.holds.next_wake(now).into_iter().chain(self.full_until.filter(|at| *at > now));
        batches.map(|batch| batch.deadline).chain(retries).min()
    }
}
