//! Decides what to send to one shard next, numbers the batches, and handles responses. It does no I/O.
//!
//! A numbered batch never changes. It is resent as it is until the server answers it, or until it
//! times out and the producer id is abandoned with it.
//!
//! A batch that has timed out may still reach the server, so it is fenced: an empty batch is sent
//! under its number, and nothing new follows until that is answered. By then the original either has
//! been stored, or will be dropped as a duplicate.
//!
//! The server forgets a producer after a time, and would then store a resent batch again. So a batch
//! that may have been stored times out before that, whatever the `delivery_timeout`.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use keylane_core::limits::{PRODUCER_MEMORY, UNSEEN_BATCHES};
use tokio::time::Instant;

use super::{
    Acks, Receipt,
    accumulator::Accumulator,
    batch::{Batch, QueuedEvent},
    completer::Completer,
    confirmation::Ids,
    push_stream::Push,
    retry_queue::RetryQueue,
};
use crate::{
    Error, ErrorKind,
    client::{random_id, stream_limit::StreamLimit},
    proto as pb,
};

/// While this many batches are in flight, the open batch keeps filling. The number is divided among
/// the shards, because each batch costs the server a sync however small it is.
const BUSY_BATCHES: usize = 4;
/// The open batch is sealed at most this long after its linger, because its events share one deadline.
pub(super) const MAX_FILL_TIME: Duration = Duration::from_millis(100);
/// The delay after a refusal that has no `retry_after`.
const RETRY_DELAY: Duration = Duration::from_millis(50);
/// No retry starts this close to an event's deadline, or in the last quarter of a shorter timeout.
const MAX_RETRY_MARGIN: Duration = Duration::from_secs(1);
/// An upper bound on the size of a request without its events.
const HEADER_BYTES: usize = 256;
/// An event fails after this many streams were cut while they carried only that event.
const MAX_CUTS: u32 = 5;
/// How long a batch that may have been stored is resent. The margin is for the time that a request
/// is on its way, and for the differences between the clocks of a cluster's nodes.
const RESEND_TIME: Duration = Duration::from_secs(PRODUCER_MEMORY.as_secs() - 10 * 60);

pub(super) struct SendQueue {
    accumulator: Arc<Accumulator>,
    shard: usize,
    shard_count: usize,
    ready: VecDeque<Batch>,
    in_flight: VecDeque<InFlight>,
    /// The numbers of timed-out batches that must be fenced. Until that is done, `in_flight` is empty.
    fences: VecDeque<pb::BatchNumber>,
    /// How many entries of `in_flight` or `fences` have been written to the current stream.
    written: usize,
    limit: StreamLimit,
    /// How many batches have been answered or abandoned. A batch's serial is its position in this
    /// count, which unlike its sequence does not restart with a new producer id.
    answered: u64,
    producer_id: Bytes,
    /// The serial of the last batch under an earlier producer id.
    id_start: u64,
    /// Why the queue is not making progress. Events that time out report it.
    last_error: Option<Error>,
    /// Set while the server's queue is full. From this time on, one batch at a time is tried.
    full_until: Option<Instant>,
    /// The ordinal from which `fail_stopped` has already failed all events.
    failed_from: Option<u64>,
    retries: RetryQueue,
    completer: Completer,
}

struct InFlight {
    batch: Batch,
    number: pb::BatchNumber,
    /// It was written to a stream that broke, so it may have been stored.
    in_doubt: bool,
    /// The earliest time at which it may have been stored, by both clocks. The monotonic clock stops
    /// while the machine is suspended, and the system's clock can be set back.
    written_at: (Instant, SystemTime),
    /// The offset at which it ends in the stream that it was last written to.
    offset: usize,
    /// Set for a single event that is larger than any stream has carried: how many streams were cut
    /// while sending it. No batch follows it until it is answered, so that it can fail alone.
    cuts: Option<u32>,
}

impl InFlight {
    fn bytes(&self) -> usize {
        self.batch.encoded.len() + HEADER_BYTES
    }

    fn deadline(&self) -> Instant {
        let (deadline, resend_by) = (self.batch.deadline, self.written_at.0 + RESEND_TIME);
        if self.in_doubt { deadline.min(resend_by) } else { deadline }
    }

    /// Whether it must not be resent, because the server may have forgotten that it stored it.
    fn is_too_old(&self, now: Instant) -> bool {
        let (instant, system_time) = self.written_at;
        self.in_doubt
            && (now - instant).max(system_time.elapsed().unwrap_or_default()) >= RESEND_TIME
    }
}

impl SendQueue {
    /// Starts with `events`, which come from a resharding and are sorted by ordinal.
    pub fn new(
        accumulator: Arc<Accumulator>,
        shard: usize,
        shard_count: usize,
        events: Vec<QueuedEvent>,
    ) -> Self {
        let options = &accumulator.options;
        let ready = Batch::pack_while(events, |batch, bytes, next| {
            batch.len() < options.batch_events
                && bytes < options.batch_bytes
                && next.deadline <= batch[0].deadline + options.linger + MAX_FILL_TIME
        });
        Self {
            shard,
            shard_count,
            ready: ready.into(),
            in_flight: VecDeque::new(),
            fences: VecDeque::new(),
            written: 0,
            limit: StreamLimit::default(),
            answered: 0,
            producer_id: random_id(),
            id_start: 0,
            last_error: None,
            full_until: None,
            failed_from: None,
            retries: RetryQueue::new(accumulator.clone()),
            completer: Completer::new(accumulator.clone()),
            accumulator,
        }
    }

    /// The next request to write to a stream that allows `credit` requests in flight.
    pub fn next_request(&mut self, credit: usize, now: Instant) -> Option<Push> {
        if self.written >= credit.min(UNSEEN_BATCHES as usize) {
            return None;
        }
        if !self.fences.is_empty() {
            let number = self.fences.get(self.written)?.clone();
            self.written += 1;
            return Some(self.request(number, Acks::Quorum, Bytes::new()));
        }
        if self.written == self.in_flight.len() {
            if self.in_flight.back().is_some_and(|sent| sent.cuts.is_some()) {
                return None;
            }
            let batch = self.next_batch(now)?;
            let number = pb::BatchNumber {
                producer_id: self.producer_id.clone(),
                sequence: self.last_serial() + 1 - self.id_start,
                seen: self.answered - self.id_start,
            };
            let cuts = (batch.encoded.len() > self.max_batch_bytes()).then_some(0);
            let (in_doubt, written_at) = (false, (now, SystemTime::UNIX_EPOCH));
            self.in_flight.push_back(InFlight {
                batch,
                number,
                in_doubt,
                written_at,
                offset: 0,
                cuts,
            });
        }
        if self.is_stream_full() {
            return None;
        }
        let sent = &mut self.in_flight[self.written];
        sent.offset = self.limit.on_write(sent.bytes());
        if !sent.in_doubt {
            sent.written_at = (now, SystemTime::now());
        }
        self.written += 1;
        let (number, events) = (sent.number.clone(), sent.batch.encoded.clone());
        Some(self.request(number, self.accumulator.options.acks, events))
    }

    fn request(&self, number: pb::BatchNumber, acks: Acks, events: Bytes) -> Push {
        let header = pb::PushStreamRequest {
            queue: self.accumulator.options.queue.clone(),
            events: Vec::new(),
            acks: acks.to_wire().into(),
            batch: Some(number),
            shard: (self.shard_count > 1).then_some(pb::ShardChoice {
                index: self.shard as u32,
                count: self.shard_count as u32,
            }),
        };
        Push { header, events }
    }

    /// The largest batch that is known to get through any proxy on the way.
    fn max_batch_bytes(&self) -> usize {
        self.limit.proven() - HEADER_BYTES
    }

    fn is_stream_full(&self) -> bool {
        let next = self.in_flight.get(self.written);
        !self.limit.is_unused() && next.is_some_and(|next| next.bytes() > self.limit.remaining())
    }

    /// Returns true if the stream has reached a proxy's limit and has nothing in flight. The caller
    /// must then open a new stream.
    pub fn close_if_full(&mut self) -> bool {
        let closes = self.written == 0 && self.is_stream_full();
        if closes {
            self.limit.on_full();
            self.limit.on_new_stream();
        }
        closes
    }

    /// Whether there are fences to send, and the server has not just refused them.
    pub fn can_fence(&self) -> bool {
        !self.fences.is_empty() && self.last_error.as_ref().is_none_or(Error::is_outage)
    }

    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty() && self.ready.is_empty() && self.retries.first_ordinal().is_none()
    }

    /// Whether a batch must be sent again to find out if it was stored.
    pub fn must_resend(&self) -> bool {
        self.fences.len() > self.written
            || self.in_flight.iter().skip(self.written).any(|sent| sent.in_doubt)
    }

    pub fn awaits_response(&self) -> bool {
        self.written > 0 || self.must_resend()
    }

    /// Returns all unconfirmed events, followed by those of `buffered`, for a resharding. No response
    /// may be outstanding.
    pub fn into_events(mut self, buffered: VecDeque<Batch>) -> Vec<QueuedEvent> {
        let refused = self.retries.take(|_| Some(0)).into_iter().map(|(queued, _)| queued);
        self.retries.prune(u64::MAX);
        let batches = self.in_flight.into_iter().map(|sent| sent.batch);
        let others = batches.chain(self.ready).chain(buffered).flat_map(Batch::unpack);
        refused.chain(others).filter_map(|queued| self.completer.filter(queued)).collect()
    }

    fn last_serial(&self) -> u64 {
        self.answered + self.in_flight.len() as u64
    }

    fn next_batch(&mut self, now: Instant) -> Option<Batch> {
        if self.full_until.is_some_and(|until| until > now || !self.in_flight.is_empty()) {
            return None;
        }
        let max_bytes = self.max_batch_bytes();
        let retries = self.retries.take_due(now, self.answered, self.last_serial() + 1, max_bytes);
        if !retries.is_empty() {
            return Batch::pack(retries);
        }
        if self.ready.is_empty() && self.in_flight.len() < BUSY_BATCHES.div_ceil(self.shard_count) {
            self.accumulator.take(self.shard, &mut self.ready, Duration::ZERO);
        }
        while let Some(batch) = self.ready.pop_front() {
            if batch.encoded.len() > max_bytes && batch.count() > 1 {
                let smaller = Batch::pack_while(batch.unpack(), |_, bytes, next| {
                    bytes + next.bytes <= max_bytes
                });
                smaller.into_iter().rev().for_each(|batch| self.ready.push_front(batch));
            } else if let Some(batch) = self.filter(batch) {
                return Some(batch);
            }
        }
        None
    }

    /// Removes the events that would overtake a refused or failed event from an unnumbered batch.
    fn filter(&mut self, batch: Batch) -> Option<Batch> {
        if self.retries.is_empty() && !self.completer.has_failures() {
            return Some(batch);
        }
        let keep = |queued| self.retries.divert(self.completer.filter(queued)?);
        Batch::pack(batch.unpack().into_iter().filter_map(keep).collect())
    }

    /// If this returns an error, the caller must abort the stream.
    pub fn on_response(
        &mut self,
        response: pb::PushStreamResponse,
        now: Instant,
    ) -> Result<(), Error> {
        if self.fences.pop_front_if(|number| number.sequence == response.sequence).is_some() {
            (self.written, self.last_error) = (self.written.saturating_sub(1), None);
            return Ok(());
        }
        let expected = |sent: &mut InFlight| sent.number.sequence == response.sequence;
        let Some(InFlight { batch, offset, .. }) = self.in_flight.pop_front_if(expected) else {
            let message = format!("the server answered batch {} out of turn", response.sequence);
            return Err(Error::new(ErrorKind::Unavailable, message));
        };
        self.written = self.written.saturating_sub(1);
        self.answered += 1;
        self.limit.on_response(offset);
        self.last_error = None;
        self.full_until.take_if(|until| *until <= now);
        let ids = Ids { first: response.first_id, step: response.id_step.max(1).into() };
        if response.exceptions.is_empty() {
            self.completer.complete_batch(batch, ids);
            return Ok(());
        }
        let mut exceptions = response.exceptions.into_iter().peekable();
        for (position, queued) in batch.unpack().into_iter().enumerate() {
            let exception = exceptions.next_if(|next| next.position as usize == position);
            match exception.and_then(|exception| exception.result) {
                None => self.completer.complete(queued, Ok(ids.receipt(position))),
                Some(pb::PushResult { id, duplicate, error: None }) => {
                    self.completer.complete(queued, Ok(Receipt { id, duplicate }));
                }
                Some(pb::PushResult { error: Some(error), .. }) => {
                    self.on_refusal(queued, Error::from_refusal(error), now);
                }
            }
        }
        Ok(())
    }

    fn on_refusal(&mut self, queued: QueuedEvent, error: Error, now: Instant) {
        let Some(queued) = self.completer.filter(queued) else { return };
        let retry_at = now + error.retry_after().unwrap_or(RETRY_DELAY);
        let retry = self.accumulator.options.retry_refused && error.is_retryable();
        // If a ban ends after the event's deadline, fail now, although it might be lifted early.
        let in_time = retry_at < queued.deadline;
        if (retry && in_time) || error.kind() == ErrorKind::BehindRefused {
            if error.kind() == ErrorKind::QueueFull {
                (self.full_until, self.last_error) = (Some(retry_at), Some(error.clone()));
            }
            // A retry that is still in flight at the deadline would turn this refusal into an unknown
            // fate. So near the deadline the event just waits, and then fails with the refusal.
            let margin = (self.accumulator.options.delivery_timeout / 4).min(MAX_RETRY_MARGIN);
            let retry_at =
                if retry_at + margin < queued.deadline { retry_at } else { queued.deadline };
            self.retries.add(queued, error, retry_at, self.last_serial());
        } else {
            self.completer.fail(queued, &error);
        }
    }

    /// Handles the error with which the stream ended or failed to open.
    pub fn on_stream_error(&mut self, error: &Error) {
        let options = &self.accumulator.options;
        let (retry_refused, acks) = (options.retry_refused, options.acks);
        let too_large = if error.is_from_server() { None } else { self.on_cut(error) };
        self.on_stream_end(error.is_outage() || !error.is_from_server());
        self.last_error = Some(error.clone());
        if let Some(too_large) = too_large {
            self.reset_producer_id(&too_large);
        } else if !self.fences.is_empty()
            && matches!(error.kind(), ErrorKind::OutOfSequence | ErrorKind::Invalid)
        {
            // The server would refuse the fenced batches too, or is too old to accept an empty batch.
            self.fences.clear();
        } else if error.kind() == ErrorKind::OutOfSequence {
            // With these acks the server can lose a confirmed batch. It then stored no later one either.
            if matches!(acks, Acks::None | Acks::Leader) {
                self.in_flight.iter_mut().for_each(|sent| sent.in_doubt = false);
            }
            self.reset_producer_id(error);
        } else if !(error.is_outage() || (retry_refused && error.is_retryable())) {
            self.fail_all(error);
        }
    }

    /// Returns an error if the only event on the stream seems too large to ever get through.
    fn on_cut(&mut self, cause: &Error) -> Option<Error> {
        self.limit.on_cut();
        let sent = self.in_flight.front_mut().filter(|_| self.written == 1)?;
        let bytes = sent.batch.encoded.len();
        let cuts = sent.cuts.as_mut()?;
        *cuts += 1;
        (*cuts >= MAX_CUTS).then(|| {
            let message = format!(
                "an event of {bytes} bytes does not reach the server: {cuts} streams in a row were \
                 cut while they carried it. If a proxy limits the size of requests, raise its limit \
                 (in nginx, client_max_body_size). The last error: {cause}"
            );
            Error::new(ErrorKind::Invalid, message)
        })
    }

    /// If `in_doubt`, the server may have stored the batches that were written to the stream.
    pub fn on_stream_end(&mut self, in_doubt: bool) {
        self.limit.on_new_stream();
        let written = self.in_flight.iter_mut().take(std::mem::take(&mut self.written));
        written.for_each(|sent| sent.in_doubt |= in_doubt);
    }

    /// Switches to a new producer id. Batches that may have been stored fail and are fenced.
    fn reset_producer_id(&mut self, error: &Error) {
        if self.in_flight.iter().any(|sent| sent.in_doubt) {
            self.fences.extend(self.in_flight.iter().map(|sent| sent.number.clone()));
        }
        self.answered = self.last_serial();
        (self.producer_id, self.id_start) = (random_id(), self.answered);
        let unknown = error.clone().with_unknown_fate();
        let mut unsent = VecDeque::new();
        for InFlight { batch, in_doubt, .. } in std::mem::take(&mut self.in_flight) {
            if in_doubt {
                self.completer.fail_batch(batch, &unknown);
            } else {
                // Filter now, or a refused key could be retried without its events from this batch.
                unsent.extend(self.filter(batch));
            }
        }
        unsent.append(&mut self.ready);
        self.ready = unsent;
    }

    pub fn fail_all(&mut self, error: &Error) {
        // Take the buffer first, so that events which are sent after seeing the error get their own try.
        self.accumulator.take_all(self.shard, &mut self.ready);
        self.reset_producer_id(error);
        for (queued, _) in self.retries.take(|_| Some(0)) {
            self.completer.fail(queued, error);
        }
        while let Some(batch) = self.ready.pop_front() {
            self.completer.fail_batch(batch, error);
        }
    }

    /// Fails the events that have timed out or are behind a failure. Returns true if the caller must
    /// abort the stream.
    pub fn expire(&mut self, now: Instant) -> bool {
        self.accumulator.take(self.shard, &mut self.ready, MAX_FILL_TIME);
        self.completer.sync_stop();
        let delivery_timeout = self.accumulator.options.delivery_timeout;
        let behind_fences =
            self.ready.front().filter(|_| self.written > 0 && !self.fences.is_empty());
        let mut waiting = self.in_flight.iter().map(|sent| &sent.batch).chain(behind_fences);
        let timed_out = waiting.any(|batch| batch.deadline <= now);
        let overdue = timed_out || self.in_flight.iter().any(|sent| sent.is_too_old(now));
        if overdue {
            let timeout = if timed_out { delivery_timeout } else { RESEND_TIME };
            self.on_stream_end(true);
            self.reset_producer_id(&self.timeout_error(timeout));
        }
        self.completer
            .fail_refused(self.retries.take(|first| (first.deadline <= now).then_some(0)));
        self.fail_stopped();
        while let Some(batch) = self.ready.pop_front_if(|batch| batch.deadline <= now) {
            self.completer.fail_batch(batch, &self.timeout_error(delivery_timeout));
            self.fail_stopped();
        }
        if self.completer.has_failures() {
            let behind =
                self.retries.take(|first| self.completer.inherited_error(first).map(|_| 0));
            self.completer.fail_refused(behind);
            self.completer.prune(self.first_incomplete());
        }
        self.retries.prune(self.answered);
        overdue
    }

    /// Fails the events that `stop_on_failure` keeps from being sent, without waiting for a stream.
    fn fail_stopped(&mut self) {
        let stopped = self.completer.stopped_from();
        let Some(from) = stopped.filter(|_| stopped != self.failed_from) else { return };
        self.failed_from = stopped;
        self.accumulator.take_all(self.shard, &mut self.ready);
        for (queued, _) in self.retries.take(|_| Some(from)) {
            self.completer.filter(queued);
        }
        let ready = std::mem::take(&mut self.ready);
        self.ready = ready.into_iter().filter_map(|batch| self.filter(batch)).collect();
    }

    /// The ordinal below which every event of this shard has a result.
    fn first_incomplete(&self) -> u64 {
        let batches = self.in_flight.iter().map(|sent| &sent.batch).chain(&self.ready);
        let firsts = batches.map(Batch::first_ordinal).chain(self.retries.first_ordinal());
        firsts.fold(self.accumulator.status(self.shard).first_ordinal, u64::min)
    }

    /// If the last error was a refusal, returns that, because it says more than `TimedOut`.
    fn timeout_error(&self, timeout: Duration) -> Error {
        let message = format!("not confirmed within {timeout:?}");
        match &self.last_error {
            Some(refusal) if !refusal.is_outage() => refusal.clone(),
            Some(outage) => Error::new(ErrorKind::TimedOut, format!("{message}: {outage}")),
            None => Error::new(ErrorKind::TimedOut, message),
        }
    }

    /// When `expire` or `next_request` next has something to do, unless something else happens first.
    pub fn next_timer(&mut self, now: Instant) -> Option<Instant> {
        // `filter` may have added to the retry queue since `expire` ran.
        self.retries.prune(self.answered);
        let next_ready = self.ready.front().map(|batch| batch.deadline);
        let retries =
            self.retries.next_timer(now).into_iter().chain(self.full_until.filter(|at| *at > now));
        self.in_flight.iter().map(InFlight::deadline).chain(next_ready).chain(retries).min()
    }
}

#[cfg(test)]
mod tests;
