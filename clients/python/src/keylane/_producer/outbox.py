"""The producer's side of `PushStream`: batches, resends, refusals and timeouts. No I/O, no clock.

Every event that is added comes out of `settled` exactly once. A key's events are stored in the
order in which they were added, and when one fails, those that wait behind it fail too. A batch
that is given up unanswered is fenced before anything newer is sent, so that it cannot land later.
"""

import math
import os
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice

from .. import _limits
from .._errors import Error, ErrorKind, from_refusal, is_outage, with_fate
from .._proto import producer_pb2 as pb
from .._transport.stream import Wish, send_window
from .batch import FIRST_WINDOW, Batch, Entry, Fence, Stall, encode
from .event import Receipt

# How often stalled keys are looked at. Timeouts are, at most, 100 times in their length.
_TICK = 0.05
# A batch that has just been sent gets this long for its answer, whatever its deadline.
_ANSWER_GRACE = 5.0
# A ban may be lifted before its time.
_LONGEST_STALL = 5.0
# Shards divide this number among them. With its share in flight, a shard's next batch goes on
# filling, since each costs the server a sync however small it is.
_BUSY_BATCHES = 4
# A large event fails when this many streams have broken with nothing else to carry.
_MOST_BREAKS = 5


@dataclass(frozen=True)
class Options:
    """How one producer batches. docs/python.md describes the fields."""

    queue: str
    acks: pb.Acks
    linger: float
    batch_events: int
    batch_bytes: int
    delivery_timeout: float


class Outbox:
    """The events for one of `count` shards that have no outcome yet."""

    def __init__(self, options: Options, shard: int = 0, count: int = 1) -> None:
        self._options = options
        self._choice = pb.ShardChoice(index=shard, count=count) if count > 1 else None
        self._busy_at = math.ceil(_BUSY_BATCHES / count) if count > 1 else math.inf
        self._waiting: deque[Entry] = deque()
        self._waiting_bytes = 0
        self._stalls: dict[str, Stall] = {}
        self._batches: deque[Batch] = deque()
        self._fences: deque[Fence] = deque()
        # What the present stream has had answered.
        self._answered_bytes = 0
        self._producer_id = os.urandom(16)
        self._sequence = 0
        self._seen = 0
        self._credit = 0
        self._hurry_until = -math.inf
        self._polled_at = 0.0
        self._expire_at = 0.0
        self._full_until = 0.0
        self._reset = False
        self._last_error: Error | None = None
        self._failed_keys: dict[str, Error] = {}
        self.is_over = False
        # Once set, it sends only what it must to learn the fate of its batches.
        self.winds_down = False
        # The server has had to sort a batch by shard.
        self.was_split = False
        self.settled: list[tuple[Entry, Receipt | Error]] = []

    def add(self, entry: Entry, now: float) -> bool:
        """Takes an event, and says whether that calls for a poll."""
        entry.accepted_at = now
        self._waiting.append(entry)
        self._waiting_bytes += entry.size
        count, limit = len(self._waiting), self._options.batch_bytes
        filled = limit <= self._waiting_bytes < limit + entry.size
        return count == 1 or count == self._options.batch_events or filled

    @property
    def stalled_keys(self) -> Collection[str]:
        """The keys whose events wait after a refusal."""
        return self._stalls

    @property
    def awaits_answer(self) -> bool:
        """Whether the server may have stored a batch that it has not answered."""
        return bool(self._fences) or any(batch.in_doubt for batch in self._batches)

    def recall(self) -> list[Entry]:
        """Ends this outbox, which must await no answer. Gives its events, each key's in order."""
        self._start_over(Error(ErrorKind.OTHER, "the queue has another number of shards"))
        entries = [entry for stall in self._stalls.values() for entry in stall.in_order()]
        entries += self._waiting
        self._stalls, self._waiting, self._waiting_bytes, self.is_over = {}, deque(), 0, True
        return entries

    def hurry(self, now: float) -> bool:
        """What has been added so far does not linger. Says whether that calls for a poll."""
        self._hurry_until = now
        return bool(self._waiting) and not self._is_busy()

    def opened(self) -> None:
        self._credit = self._answered_bytes = 0
        for fence in self._fences:
            fence.is_sent = False

    def received(self, response: pb.PushStreamResponse, now: float) -> None:
        if self.is_over:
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
        if not batch.abandoned:
            self._settle(batch, response, now)
        self._seen = batch.sequence

    def ended(self, error: Error) -> None:
        is_too_large = self._note_break(error)
        self._credit, self._last_error = 0, error
        for batch in self._batches:
            batch.unanswered |= batch.in_doubt and is_outage(error)
            batch.sent_at = math.inf
        if self._fences and error.kind in (ErrorKind.OUT_OF_SEQUENCE, ErrorKind.INVALID):
            # The batches would be refused as their fences were, or the server knows no fences.
            self._fences.clear()
        elif error.kind is ErrorKind.OUT_OF_SEQUENCE:
            self._start_over(error)
            self._fences.clear()
            self._fail_followers()
        elif is_too_large:
            message = (
                f"{_MOST_BREAKS} streams in a row broke while they carried only this event. If a "
                f"proxy limits their size, raise that (nginx: client_max_body_size 0): {error}"
            )
            self._start_over(Error(ErrorKind.INVALID, message))
            self._fail_followers()
        elif not error.is_retryable:
            self._fail_all(error)

    def _note_break(self, error: Error) -> bool:
        """Says whether the first batch is one event that no stream can carry."""
        sent = [batch for batch in self._batches if batch.sent_at < math.inf]
        # Only Keylane itself says when to try again.
        is_break = error.kind is ErrorKind.UNAVAILABLE and error.retry_after is None
        if not (is_break and len(sent) == 1 and len(sent[0].entries) == 1):
            return False
        if self._answered_bytes or len(sent[0].encoded) <= send_window(0):
            return False
        sent[0].breaks += 1
        return sent[0].breaks >= _MOST_BREAKS

    def crashed(self, error: Error) -> None:
        self._fail_all(error)
        self.is_over = True

    def poll(self, now: float) -> list[bytes]:
        self._reset, self._polled_at = False, now
        if now >= self._expire_at:
            self._expire_at = now + self._options.delivery_timeout / 100
            self._expire(now)
        while self._may_batch() and (entries := self._gather(now)):
            self._number(entries)
        requests: list[bytes] = []
        if self.winds_down and not self.awaits_answer:
            return requests
        for fence in islice(self._fences, self._credit):
            if not fence.is_sent:
                fence.is_sent = True
                requests.append(fence.encoded)
        room = send_window(self._answered_bytes)
        for position, batch in enumerate(islice(self._batches, self._credit)):
            room -= len(batch.encoded)
            if batch.sent_at == math.inf:
                if room < 0 and position:
                    break
                batch.sent_at = now
                requests.append(batch.encoded)
        return requests

    def wish(self) -> Wish:
        if self.is_over:
            return Wish.QUIT
        if self._reset:
            return Wish.RESET
        return Wish.OPEN if self._holds_events() or self._fences else Wish.REST

    def wake_at(self) -> float:
        tick = self._polled_at + _TICK
        if self._waiting and self._may_batch() and not self._is_busy():
            return min(tick, self._waiting[0].accepted_at + self._options.linger)
        return tick if self._holds_events() else math.inf

    def _may_batch(self) -> bool:
        has_credit = len(self._batches) < self._credit and not self._fences
        return has_credit and self._polled_at >= self._full_until and not self.winds_down

    def _is_busy(self) -> bool:
        return len(self._batches) >= self._busy_at

    def _holds_events(self) -> bool:
        return bool(self._waiting or self._batches or self._stalls)

    def _gather(self, now: float) -> list[Entry]:
        """The events of the next batch, if one is due."""
        options, waiting, stalls = self._options, self._waiting, self._stalls
        entries: list[Entry] = []
        # A batch is sent again as it is, so it must fit a new stream if this one is limited.
        room = min(options.batch_bytes, send_window(self._answered_bytes))
        for key, stall in list(stalls.items()):
            if len(entries) == options.batch_events or room <= 0:
                break
            if stall.barrier <= self._seen and stall.retry_at <= now:
                # Not all at once: a deep key that is still full would fill batches with refusals.
                line, most = (
                    stall.in_order(),
                    min(len(entries) + stall.window, options.batch_events),
                )
                while line and len(entries) < most and (line[0].size <= room or not entries):
                    entries.append(line.popleft())
                    room -= entries[-1].size
                    stall.barrier = self._sequence + 1
                stall.window = min(2 * stall.window, options.batch_events)
                if not line:
                    del stalls[key]
        if entries or self._is_due(now):
            while waiting and len(entries) < options.batch_events:
                if entries and waiting[0].size > room:
                    break
                entry = self._next_waiting()
                if stalls and entry.event.key in stalls:
                    stalls[entry.event.key].later.append(entry)
                else:
                    entries.append(entry)
                    room -= entry.size
        return entries

    def _is_due(self, now: float) -> bool:
        options, waiting = self._options, self._waiting
        if len(waiting) >= options.batch_events or self._waiting_bytes >= options.batch_bytes:
            return True
        if not waiting or self._is_busy():
            return False
        first = waiting[0].accepted_at
        return first + options.linger <= now or first <= self._hurry_until

    def _next_waiting(self) -> Entry:
        entry = self._waiting.popleft()
        self._waiting_bytes -= entry.size
        return entry

    def _number(self, entries: list[Entry]) -> None:
        self._sequence += 1
        encoded = encode(self._request(self._sequence, self._seen, self._options.acks), entries)
        deadline = max(entry.accepted_at for entry in entries) + self._options.delivery_timeout
        self._batches.append(Batch(self._sequence, self._seen, entries, encoded, deadline))

    def _request(self, sequence: int, seen: int, acks: pb.Acks) -> pb.PushStreamRequest:
        number = pb.BatchNumber(producer_id=self._producer_id, sequence=sequence, seen=seen)
        return pb.PushStreamRequest(
            queue=self._options.queue, acks=acks, batch=number, shard=self._choice
        )

    def _settle(self, batch: Batch, response: pb.PushStreamResponse, now: float) -> None:
        exceptions = {each.position: each.result for each in response.exceptions}
        first, step = response.first_id, response.id_step or 1
        for position, entry in enumerate(batch.entries):
            result = exceptions.get(position)
            if result is None:
                self.settled.append((entry, Receipt(first and first + position * step)))
            elif not result.HasField("error"):
                self.settled.append((entry, Receipt(result.id, result.duplicate)))
                self.was_split |= not result.duplicate
            else:
                self._refused(entry, from_refusal(result.error), now)
        self._fail_followers()

    def _refused(self, entry: Entry, error: Error, now: float) -> None:
        stall = self._stalls.get(entry.event.key)
        if stall is None:
            stall = self._stalls[entry.event.key] = Stall(barrier=self._sequence)
        stall.window = FIRST_WINDOW
        if entry.behind:
            self.settled.append((entry, entry.behind))
        elif error.kind is ErrorKind.BEHIND_REFUSED:
            stall.refused.append(entry)
        elif error.is_retryable and now + (error.retry_after or 0) < self._deadline(entry):
            stall.refused.append(entry)
            stall.retry_at, stall.cause = now + min(error.retry_after or 0, _LONGEST_STALL), error
            if error.kind is ErrorKind.QUEUE_FULL:
                self._full_until, self._last_error = stall.retry_at, error
        else:
            self._fail([entry], error)

    def _deadline(self, entry: Entry) -> float:
        return entry.accepted_at + self._options.delivery_timeout

    def _expire(self, now: float) -> None:
        late = [
            batch
            for batch in self._batches
            if batch.deadline <= now and not batch.sent_at <= now < batch.sent_at + _ANSWER_GRACE
        ]
        for batch in late:
            if batch.in_doubt:
                self._abandon(batch, self._timed_out(None))
        # While a batch may have been stored, only its own number makes a resend safe.
        if late and all(batch.abandoned or not batch.in_doubt for batch in self._batches):
            self._start_over(self._timed_out(None))
        while self._waiting and self._deadline(self._waiting[0]) <= now:
            self._fail([self._next_waiting()], self._timed_out(None))
        for stall in self._stalls.values():
            while stall.barrier <= self._seen and stall.in_order():
                if self._deadline(stall.later[0]) > now:
                    break
                self._fail([stall.later.popleft()], self._timed_out(stall.cause))
        self._fail_followers()

    def _timed_out(self, cause: Error | None) -> Error:
        cause = cause or self._last_error
        if cause and not is_outage(cause):
            # A refusal says more than that time ran out.
            return cause
        why = cause or "the server is too slow, or does not answer"
        message = f"the event was not confirmed in {self._options.delivery_timeout} s: {why}"
        return Error(ErrorKind.TIMED_OUT, message)

    def _abandon(self, batch: Batch, error: Error) -> None:
        if not batch.abandoned:
            batch.abandoned = True
            self._fail(batch.entries, with_fate(error, unknown=True))

    def _start_over(self, error: Error) -> None:
        """Goes on under a new id. Events that were surely not stored are batched anew."""
        last = max((batch.sequence for batch in self._batches if batch.in_doubt), default=0)
        for batch in self._batches:
            if batch.sequence <= last:
                request = self._request(batch.sequence, batch.seen, pb.ACKS_QUORUM)
                self._fences.append(Fence(batch.sequence, request.SerializeToString()))
        back = []
        for batch in self._batches:
            if batch.in_doubt:
                self._abandon(batch, error)
                continue
            for entry in batch.entries:
                if entry.behind:
                    self.settled.append((entry, entry.behind))
                elif entry.event.key in self._stalls:
                    self._stalls[entry.event.key].refused.append(entry)
                else:
                    back.append(entry)
        self._waiting.extendleft(reversed(back))
        self._waiting_bytes += sum(entry.size for entry in back)
        self._batches.clear()
        self._producer_id, self._sequence, self._seen = os.urandom(16), 0, 0
        self._credit, self._reset = 0, True
        for stall in self._stalls.values():
            stall.barrier = 0

    def _fail_all(self, error: Error) -> None:
        self._start_over(error)
        for stall in self._stalls.values():
            self._fail(stall.in_order(), error)
        self._fail(self._waiting, error)
        self._stalls, self._waiting, self._waiting_bytes = {}, deque(), 0
        self._failed_keys.clear()

    def _fail(self, entries: Iterable[Entry], error: Error) -> None:
        for entry in entries:
            self.settled.append((entry, error))
            if entry.event.key:
                self._failed_keys[entry.event.key] = error

    def _fail_followers(self) -> None:
        """Keeps events from being stored without those that were sent before them."""
        if not self._failed_keys:
            return
        behind = {
            key: Error(ErrorKind.BEHIND_REFUSED, f"an earlier event of its key failed: {cause}")
            for key, cause in self._failed_keys.items()
        }
        self._failed_keys.clear()
        for batch in self._batches:
            for entry in batch.entries:
                entry.behind = entry.behind or behind.get(entry.event.key)
        for key in behind.keys() & self._stalls.keys():
            line = self._stalls[key].in_order()
            self.settled += [(entry, behind[key]) for entry in line]
            line.clear()
        self.settled += [(e, behind[e.event.key]) for e in self._waiting if e.event.key in behind]
        self._waiting = deque(entry for entry in self._waiting if entry.event.key not in behind)
        self._waiting_bytes = sum(entry.size for entry in self._waiting)
