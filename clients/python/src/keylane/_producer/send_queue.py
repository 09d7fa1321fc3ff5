"""The producer's side of `PushStream` for one shard: batches, resends, refusals and timeouts.

This is a state machine for `StreamDriver`. It does no I/O and reads no clock. It guarantees that:

- Every event that is added appears in `outcomes` exactly once.
- A key's events are stored in the order in which they were added.
- When an event fails, the events of its key that wait behind it fail too.
- A batch that timed out is never stored after a newer one. See `Fence`.
"""

import math
import os
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice

from .. import _limits
from .._errors import Error, ErrorKind, from_refusal, is_network_failure, is_outage, with_fate
from .._proto import producer_pb2 as pb
from .._transport.stream import Action, send_window
from .batch import INITIAL_RETRY_SIZE, Batch, Fence, RefusedKey
from .block import Block, Entry, Outcome, Prepared, split
from .event import Receipt

# How often a send queue that holds events is polled, to retry refused keys and check timeouts.
_POLL_INTERVAL = 0.05
# A batch that was just sent gets this long for its response, even past its deadline.
_RESPONSE_GRACE = 5.0
# A refused key is retried at least this often, since an operator may lift a ban early.
_MAX_RETRY_DELAY = 5.0
# The shards of a queue divide this number of batches in flight among them. A shard that has used
# its share sends only full batches, because even a small one costs the server a disk sync.
_PARTIAL_BATCHES = 4
# A large event fails once this many streams have broken while carrying nothing else.
_MAX_BREAKS = 5
# A block takes at most this many events, since a batch that ends within it splits it. It takes them
# for at most this long, since the delivery timeouts of all of them count from the first.
_BLOCK_EVENTS = 64
_BLOCK_TIME = 0.001


@dataclass(frozen=True)
class ProducerOptions:
    """The options of `Client.producer` that a send queue needs. docs/python.md describes them."""

    queue: str
    acks: pb.Acks
    linger: float
    batch_events: int
    batch_bytes: int
    delivery_timeout: float


class SendQueue:
    """Holds the events for one of `count` shards until they have an outcome."""

    METHOD = "/keylane.v1.ProducerService/PushStream"
    RESPONSE = pb.PushStreamResponse

    def __init__(self, options: ProducerOptions, shard: int = 0, count: int = 1) -> None:
        self._options = options
        self._shard = pb.ShardChoice(index=shard, count=count) if count > 1 else None
        self._max_partial_batches = math.ceil(_PARTIAL_BATCHES / count) if count > 1 else math.inf

        # An event is in exactly one of these three.
        self._waiting: deque[Entry] = deque()
        self._batches: deque[Batch] = deque()
        self._refused_keys: dict[str, RefusedKey] = {}
        self._waiting_events = self._waiting_bytes = 0
        # The entry of the newest block. It takes more events only while it is last in `_waiting`.
        self._newest: Entry | None = None
        self._fences: deque[Fence] = deque()

        self._producer_id = os.urandom(16)
        # The numbers of the last batch that was made, and of the last that was answered.
        self._sequence = self._seen = 0
        # For the current stream: how many batches may be in flight, and what has been answered.
        self._credit = self._answered_bytes = 0
        self._must_reset = False

        self._polled_at = self._expire_at = 0.0
        # Events that were added up to this time do not linger.
        self._flushed_at = -math.inf
        # No batch is made before this time, because the queue is full.
        self._full_until = 0.0
        self._last_error: Error | None = None
        # Keys with an event that has just failed. `_fail_followers` empties this.
        self._failed_keys: dict[str, Error] = {}

        self.is_closed = False
        # Set by the partitioner. The send queue then only finishes the batches that are in doubt.
        self.is_retiring = False
        # The server had to split a batch among shards, so the number of shards here is wrong.
        self.was_split = False
        # The caller takes these.
        self.outcomes: list[tuple[Entry, Outcome]] = []

    # For the sender and the partitioner.

    def add(self, event: Prepared, size: int, now: float) -> tuple[Block, bool]:
        """Queues an event at the end of a block. Returns the block, and whether to poll now."""
        entry = self._newest
        if (
            not self._waiting
            or entry is not self._waiting[-1]
            or len(entry.events) == _BLOCK_EVENTS
            or now > entry.block.accepted_at + _BLOCK_TIME
        ):
            block = Block(now)
            entry = self._newest = Entry(block, 0, block.events)
            self._waiting.append(entry)
        entry.events.append(event)
        entry.size += size
        count = self._waiting_events = self._waiting_events + 1
        self._waiting_bytes += size
        reached_limit = 0 <= self._waiting_bytes - self._options.batch_bytes < size
        return entry.block, count == 1 or count == self._options.batch_events or reached_limit

    def add_entry(self, entry: Entry) -> None:
        """Queues events that were taken from another send queue."""
        self._waiting.append(entry)
        self._waiting_events += len(entry.events)
        self._waiting_bytes += entry.size

    def skip_linger(self, now: float) -> bool:
        """Makes the events added so far due at once. Returns whether that needs a poll."""
        self._flushed_at = now
        return bool(self._waiting) and self._may_send_partial_batch()

    @property
    def refused_keys(self) -> Collection[str]:
        """The keys whose events wait after a refusal."""
        return self._refused_keys

    @property
    def in_doubt(self) -> bool:
        """Whether the server may have stored a batch that it has not answered."""
        return bool(self._fences) or any(batch.in_doubt for batch in self._batches)

    def take_events(self) -> list[Entry]:
        """Closes the send queue, which must not be in doubt. Returns each key's events in order."""
        self._start_over(Error(ErrorKind.OTHER, "the queue has another number of shards"))
        self.is_closed = True
        return self._take_unbatched()

    # For the stream driver.

    def on_connect(self) -> None:
        self._credit = self._answered_bytes = 0
        for fence in self._fences:
            fence.is_sent = False

    def on_response(self, response: pb.PushStreamResponse, now: float) -> None:
        if self.is_closed:
            return
        self._credit = min(response.credit or self._credit, _limits.UNSEEN_BATCHES)
        if not response.sequence:
            return
        expected = self._fences or self._batches
        if not expected or expected[0].sequence != response.sequence:
            raise ValueError(f"the server answered batch {response.sequence} out of turn")
        self._last_error = None
        if self._fences:
            self._fences.popleft()
            return
        batch = self._batches.popleft()
        self._answered_bytes += len(batch.encoded)
        if not batch.is_abandoned:
            self._record_results(batch, response, now)
        self._seen = batch.sequence

    def on_disconnect(self, error: Error) -> None:
        is_too_large = self._count_break(error)
        self._credit, self._last_error = 0, error
        for batch in self._batches:
            batch.is_unanswered |= batch.in_doubt and is_outage(error)
            batch.sent_at = math.inf
        if self._fences and error.kind in (ErrorKind.OUT_OF_SEQUENCE, ErrorKind.INVALID):
            # The server would refuse the abandoned batches as it refused their fences. Or it is
            # too old to accept an empty batch.
            self._fences.clear()
        elif error.kind is ErrorKind.OUT_OF_SEQUENCE:
            self._start_over(error)
            self._fences.clear()
            self._fail_followers()
        elif is_too_large:
            message = (
                f"{_MAX_BREAKS} streams in a row broke while they carried only this event. If a "
                f"proxy limits their size, raise that (nginx: client_max_body_size 0): {error}"
            )
            self._start_over(Error(ErrorKind.INVALID, message))
            self._fail_followers()
        elif not error.is_retryable:
            self._fail_all(error)

    def shut_down(self, error: Error) -> None:
        self._fail_all(error)
        self.is_closed = True

    def poll(self, now: float) -> list[bytes]:
        self._must_reset, self._polled_at = False, now
        if now >= self._expire_at:
            self._expire_at = now + self._options.delivery_timeout / 100
            self._expire(now)
        while self._may_batch() and (entries := self._gather(now)):
            self._add_batch(entries)
        requests: list[bytes] = []
        if self.is_retiring and not self.in_doubt:
            return requests
        for fence in islice(self._fences, self._credit):
            if not fence.is_sent:
                fence.is_sent = True
                requests.append(fence.encoded)
        room = send_window(self._answered_bytes)
        for position, batch in enumerate(islice(self._batches, self._credit)):
            room -= len(batch.encoded)
            if batch.sent_at == math.inf:
                # The first batch is sent even if it is larger than the window.
                if room < 0 and position:
                    break
                batch.sent_at = now
                requests.append(batch.encoded)
        return requests

    def action(self) -> Action:
        if self.is_closed:
            return Action.STOP
        if self._must_reset:
            return Action.RESET
        return Action.CONNECT if self._has_events() or self._fences else Action.IDLE

    def poll_at(self) -> float:
        next_tick = self._polled_at + _POLL_INTERVAL
        if self._waiting and self._may_batch() and self._may_send_partial_batch():
            return min(next_tick, self._waiting[0].block.accepted_at + self._options.linger)
        return next_tick if self._has_events() else math.inf

    # Making batches.

    def _has_events(self) -> bool:
        return bool(self._waiting or self._batches or self._refused_keys)

    def _may_batch(self) -> bool:
        has_credit = len(self._batches) < self._credit and not self._fences
        return has_credit and self._polled_at >= self._full_until and not self.is_retiring

    def _may_send_partial_batch(self) -> bool:
        return len(self._batches) < self._max_partial_batches

    def _gather(self, now: float) -> list[Entry]:
        """Takes the events of the next batch, if one is due: first retries, then new events."""
        options, refused_keys = self._options, self._refused_keys
        entries: list[Entry] = []
        # A resend is identical, so the batch must be small enough to pass a proxy on a new stream.
        room = min(options.batch_bytes, send_window(self._answered_bytes))
        for key, refused in list(refused_keys.items()):
            if len(entries) == options.batch_events or room <= 0:
                break
            if refused.barrier <= self._seen and refused.retry_at <= now:
                # Only a few at first. If the key is still full, all of them are refused again.
                limit = min(len(entries) + refused.retry_size, options.batch_events)
                events = refused.in_order()
                while events and len(entries) < limit and (events[0].size <= room or not entries):
                    entries.append(events.popleft())
                    room -= entries[-1].size
                    refused.barrier = self._sequence + 1
                refused.retry_size = min(2 * refused.retry_size, options.batch_events)
                if not events:
                    del refused_keys[key]
        if entries or self._is_batch_due(now):
            self._take_waiting(entries, room)
        return entries

    def _take_waiting(self, entries: list[Entry], room: int) -> None:
        """Fills `entries` with new events, and sets aside those whose key is refused."""
        waiting, refused_keys, limit = self._waiting, self._refused_keys, self._options.batch_events
        count = len(entries)
        while waiting and count < limit:
            entry = waiting[0]
            fits = entry.size <= room and count + len(entry.events) <= limit
            # Splitting a block is slow, so a batch may stay short by up to an eighth.
            if not fits and count >= 8 * len(entry.events):
                break
            if len(entry.events) > 1 and (refused_keys or not fits):
                waiting.extendleft(reversed(split([waiting.popleft()])))
            elif entries and not fits:
                break
            elif refused_keys and entry.key in refused_keys:
                refused_keys[entry.key].queued.append(self._pop_waiting())
            else:
                entries.append(self._pop_waiting())
                count += len(entry.events)
                room -= entry.size

    def _is_batch_due(self, now: float) -> bool:
        options, waiting = self._options, self._waiting
        if (
            self._waiting_events >= options.batch_events
            or self._waiting_bytes >= options.batch_bytes
        ):
            return True
        if not (waiting and self._may_send_partial_batch()):
            return False
        oldest = waiting[0].block.accepted_at
        return oldest + options.linger <= now or oldest <= self._flushed_at

    def _pop_waiting(self) -> Entry:
        entry = self._waiting.popleft()
        self._waiting_events -= len(entry.events)
        self._waiting_bytes -= entry.size
        return entry

    def _set_waiting(self, entries: list[Entry]) -> None:
        self._waiting = deque(entries)
        self._waiting_events = sum(len(entry.events) for entry in entries)
        self._waiting_bytes = sum(entry.size for entry in entries)

    def _take_unbatched(self) -> list[Entry]:
        entries = [entry for refused in self._refused_keys.values() for entry in refused.in_order()]
        entries += split(self._waiting)
        self._refused_keys = {}
        self._set_waiting([])
        return entries

    def _add_batch(self, entries: list[Entry]) -> None:
        self._sequence += 1
        request = self._request(self._sequence, self._seen, self._options.acks)
        events = [encoded for entry in entries for _, _, encoded, _ in entry.events]
        # Joining encoded messages merges them.
        encoded = b"".join([request.SerializeToString(), *events])
        deadline = max(map(self._deadline, entries))
        self._batches.append(Batch(self._sequence, self._seen, entries, encoded, deadline))

    def _request(self, sequence: int, seen: int, acks: pb.Acks) -> pb.PushStreamRequest:
        number = pb.BatchNumber(producer_id=self._producer_id, sequence=sequence, seen=seen)
        return pb.PushStreamRequest(
            queue=self._options.queue, acks=acks, batch=number, shard=self._shard
        )

    # Results and failures.

    def _record_results(self, batch: Batch, response: pb.PushStreamResponse, now: float) -> None:
        exceptions = {each.position: each.result for each in response.exceptions}
        first, step = response.first_id, response.id_step or 1
        position = 0
        for entry in split(batch.entries) if exceptions else batch.entries:
            end = position + len(entry.events)
            if position not in exceptions:
                ids = range(first + position * step, first + end * step, step)
                self.outcomes.append((entry, ids if first else Receipt(0)))
            elif (result := exceptions[position]).HasField("error"):
                self._record_refusal(entry, from_refusal(result.error), now)
            else:
                self.outcomes.append((entry, Receipt(result.id, result.duplicate)))
                self.was_split |= not result.duplicate
            position = end
        self._fail_followers()

    def _record_refusal(self, entry: Entry, error: Error, now: float) -> None:
        """Marks the key as refused, and either keeps the event for a retry or fails it."""
        refused = self._refused_keys.get(entry.key)
        if refused is None:
            refused = self._refused_keys[entry.key] = RefusedKey(barrier=self._sequence)
        refused.retry_size = INITIAL_RETRY_SIZE
        delay = error.retry_after or 0
        if entry.earlier_failure:
            self.outcomes.append((entry, entry.earlier_failure))
        elif error.kind is ErrorKind.BEHIND_REFUSED:
            refused.returned.append(entry)
        elif error.is_retryable and now + delay < self._deadline(entry):
            refused.returned.append(entry)
            refused.retry_at, refused.cause = now + min(delay, _MAX_RETRY_DELAY), error
            if error.kind is ErrorKind.QUEUE_FULL:
                self._full_until, self._last_error = refused.retry_at, error
        else:
            self._fail([entry], error)

    def _count_break(self, error: Error) -> bool:
        """Counts a broken stream against a large event that was alone on it.

        Returns whether that has happened so often that a proxy must be refusing the event.
        """
        sent = [batch for batch in self._batches if batch.sent_at < math.inf]
        is_break = error.kind is ErrorKind.UNAVAILABLE and is_network_failure(error)
        if not (is_break and len(sent) == 1 and len(split(sent[0].entries)) == 1):
            return False
        if self._answered_bytes or len(sent[0].encoded) <= send_window(0):
            return False
        sent[0].breaks += 1
        return sent[0].breaks >= _MAX_BREAKS

    def _deadline(self, entry: Entry) -> float:
        return entry.block.accepted_at + self._options.delivery_timeout

    def _expire(self, now: float) -> None:
        """Fails the events whose delivery timeout has passed."""
        late = [
            batch
            for batch in self._batches
            if batch.deadline <= now and not batch.sent_at <= now < batch.sent_at + _RESPONSE_GRACE
        ]
        for batch in late:
            if batch.in_doubt:
                self._abandon(batch, self._timeout_error())
        # A batch that is in doubt can be resent safely only under its own number. So the numbering
        # starts over only when every such batch has been abandoned.
        if late and all(batch.is_abandoned or not batch.in_doubt for batch in self._batches):
            self._start_over(self._timeout_error())
        while self._waiting and self._deadline(self._waiting[0]) <= now:
            self._fail([self._pop_waiting()], self._timeout_error())
        for refused in self._refused_keys.values():
            while refused.barrier <= self._seen and refused.in_order():
                if self._deadline(refused.queued[0]) > now:
                    break
                self._fail([refused.queued.popleft()], self._timeout_error(refused.cause))
        self._fail_followers()

    def _timeout_error(self, cause: Error | None = None) -> Error:
        cause = cause or self._last_error
        if cause and not is_outage(cause):
            # A refusal, such as a full queue, tells the user more than a timeout does.
            return cause
        why = cause or "the server is too slow, or does not answer"
        message = f"the event was not confirmed in {self._options.delivery_timeout} s: {why}"
        return Error(ErrorKind.TIMED_OUT, message)

    def _abandon(self, batch: Batch, error: Error) -> None:
        if not batch.is_abandoned:
            batch.is_abandoned = True
            self._fail(batch.entries, with_fate(error, unknown=True))

    def _start_over(self, error: Error) -> None:
        """Takes a new producer id, and a new stream.

        Batches that are in doubt fail with `error`, and are fenced. The events of the other batches
        were certainly not stored, so they are batched again.
        """
        last = max((batch.sequence for batch in self._batches if batch.in_doubt), default=0)
        unsent = []
        for batch in self._batches:
            if batch.sequence <= last:
                request = self._request(batch.sequence, batch.seen, pb.ACKS_QUORUM)
                self._fences.append(Fence(batch.sequence, request.SerializeToString()))
            if batch.in_doubt:
                self._abandon(batch, error)
                continue
            for entry in split(batch.entries):
                if entry.earlier_failure:
                    self.outcomes.append((entry, entry.earlier_failure))
                elif entry.key in self._refused_keys:
                    self._refused_keys[entry.key].returned.append(entry)
                else:
                    unsent.append(entry)
        self._set_waiting([*unsent, *self._waiting])
        self._batches.clear()
        self._producer_id, self._sequence, self._seen = os.urandom(16), 0, 0
        self._credit, self._must_reset = 0, True
        for refused in self._refused_keys.values():
            refused.barrier = 0

    def _fail_all(self, error: Error) -> None:
        self._start_over(error)
        self._fail(self._take_unbatched(), error)
        self._failed_keys.clear()

    def _fail(self, entries: Iterable[Entry], error: Error) -> None:
        for entry in split(entries):
            self.outcomes.append((entry, error))
            if entry.key:
                self._failed_keys[entry.key] = error

    def _fail_followers(self) -> None:
        """Fails the later events of each key that has just had a failure, so that it has no gap."""
        if not self._failed_keys:
            return
        errors = {
            key: Error(ErrorKind.BEHIND_REFUSED, f"an earlier event of its key failed: {cause}")
            for key, cause in self._failed_keys.items()
        }
        self._failed_keys.clear()
        for batch in self._batches:
            batch.entries = split(batch.entries)
            for entry in batch.entries:
                entry.earlier_failure = entry.earlier_failure or errors.get(entry.key)
        for key in errors.keys() & self._refused_keys.keys():
            events = self._refused_keys[key].in_order()
            self.outcomes += [(entry, errors[key]) for entry in events]
            events.clear()
        waiting = split(self._waiting)
        self.outcomes += [(entry, errors[entry.key]) for entry in waiting if entry.key in errors]
        self._set_waiting([entry for entry in waiting if entry.key not in errors])
