"""A lease as the worker holds it: its events, its key's state, and what to report about them."""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter

from .. import _fork, _limits
from .._errors import Error, ErrorKind
from .._proto import worker_pb2 as pb
from .effects import AckWithEffects, EffectBuffer, Effects
from .failure import Failure

_position = itemgetter(0)
# A protobuf object that stays alive burdens the garbage collector, and protobuf's table of objects.
# So a lease makes the objects of its events only this far ahead.
_READ_AHEAD = 32
# An ack that cancels this many timers still fits a request.
_MAX_CANCELS = _limits.REQUEST_BYTES // 2 // _limits.NAME_BYTES


@dataclass(slots=True, eq=False)
class Lease:
    """The right to handle one key, with the events that the server has sent under it.

    An event's position counts from the first event of the lease, which is at 0.
    """

    key: str
    token: int
    ttl: float
    # The key's state after the last event that succeeded.
    state: bytes
    buffer: EffectBuffer
    # No other worker has had the key since this worker last did.
    is_returning: bool = False
    # The server started or renewed the lease no earlier than this. Its deadlines count from here.
    valid_from: float = -math.inf
    # When a renewal was last due. That renewal may not be confirmed.
    renewed_at: float = -math.inf

    # The events that have not succeeded yet: the next few, and the rest still in their messages.
    # While any is unread, `events` has at least two.
    events: deque[pb.LeasedEvent] = field(default_factory=deque)
    unread: list[Sequence[pb.LeasedEvent]] = field(default_factory=list)
    # How many events of `unread[0]` have been read.
    read_count: int = 0
    # The attempt of the event at position 0. The later ones have never failed.
    first_attempt: int = 1
    # The id of the last event received, which the next extension must follow.
    last_id: int = 0
    # The server wants this lease to go ahead of the others.
    keep_running: bool = False
    # How many events have succeeded, which is the position of `events[0]`.
    succeeded: int = 0

    # Until this time, a handler that finishes one of its events goes on with the next.
    turn_ends_at: float = -math.inf
    # How many of `events` a handler has now, and what it has set and failed, by position.
    running: int = 0
    state_changes: list[tuple[int, bytes]] = field(default_factory=list)
    failures: dict[int, Failure] = field(default_factory=dict)
    running_effects: dict[int, Effects] | None = None
    # The timers that any of those events has cancelled.
    running_cancels: set[str] | None = None
    # The handler of the events before this position has returned, but waits for its sends.
    returned_before: int = 0

    # The server wants it back, so no more of its events may start.
    is_recalled: bool = False
    # It may be invalid. A confirmed renewal clears this, unless `loss_seen` is set.
    is_lost: bool = False
    # The handler has learned of the loss and may have stopped early, so its result does not count.
    loss_seen: bool = False
    # It is certainly invalid.
    is_revoked: bool = False
    # It was nacked, released or abandoned, so it accepts no more events or results.
    is_ended: bool = False
    loss_watchers: list[Callable[[], None]] = field(default_factory=list)

    # The ids of the events that a handler has seen. A new stream must name them.
    unconfirmed_acks: list[int] = field(default_factory=list)
    handed_back: list[int] = field(default_factory=list)
    # Some ack has changed the state, so a repeated ack must carry the state too.
    has_new_state: bool = False
    # The unconfirmed acks that cancel or emit, in order, and how many this stream has sent.
    acks_with_effects: list[AckWithEffects] | None = None
    effects_sent: int = 0
    # One of them cancels a timer. No event starts until all acks are confirmed, since a timer that
    # its handler sent could overtake that ack, and be cancelled by it.
    unconfirmed_cancels: bool = False
    # All of `unconfirmed_acks` went out on a stream that broke before the worker began to drain.
    # Losing them is then an ordinary redelivery, and `run` does not raise.
    acks_predate_drain: bool = False

    # What the next request must report.
    must_send_ack: bool = False
    must_send_state: bool = False
    ending: pb.Nack | pb.Release | None = None
    ending_is_sent: bool = False
    # The sequence number of the last request that reported on it.
    reported_in: int = 0

    def add_events(self, events: Sequence[pb.LeasedEvent]) -> None:
        if events:
            self.unread.append(events)
            self.read_events(2)
            self.last_id = events[-1].id

    def read_events(self, count: int) -> None:
        """Fills `events` up to `count`, as far as there are events."""
        while self.unread and len(self.events) < count:
            start, end = self.read_count, self.read_count + count - len(self.events)
            self.events += self.unread[0][start:end]
            self.read_count = end
            if end >= len(self.unread[0]):
                del self.unread[0]
                self.read_count = 0

    def drop_events(self, keep: int) -> None:
        """Drops all events but the first `keep`."""
        self.unread, self.read_count = [], 0
        while len(self.events) > keep:
            self.events.pop()

    def state_before(self, position: int) -> bytes:
        """Returns the state as the events before this position have left it."""
        count = bisect_left(self.state_changes, position, key=_position)
        return self.state_changes[count - 1][1] if count else self.state

    def report_of(self, failure: Failure, shared: bool) -> pb.Nack | pb.Release:
        """Returns the report that ends the lease, because its first event has failed."""
        return failure._ending(self.key, self.token, self.events[0].id, shared)

    def is_running(self, position: int) -> bool:
        """Whether a handler has this event now. A `Delivery` may outlive its handler."""
        return self.succeeded <= position < self.succeeded + self.running

    def set_state(self, position: int, state: bytes) -> None:
        if self.is_running(position):
            insort(self.state_changes, (position, state), key=_position)

    def cancel_timer(self, position: int, name: str) -> None:
        self._check_process()
        with self.buffer.lock:
            # An event without a key has no named timers.
            if not (self.key and self.is_running(position)):
                return
            cancels = self.running_cancels = self.running_cancels or set()
            if len(cancels) >= _MAX_CANCELS and name not in cancels:
                message = f"one ack may cancel at most {_MAX_CANCELS} timers"
                raise Error(ErrorKind.INVALID, message)
            cancels.add(name)
            self._effects_of(position).cancel(name)

    def emit(self, position: int, encoded: bytes, own_timer: str) -> None:
        """`own_timer` is the timer's name, if the event is a timer of this key and queue."""
        self._check_process()
        with self.buffer.lock:
            if position < self.returned_before or not self.is_running(position):
                message = "the event's handler has ended: emit before it returns, or use a producer"
                raise Error(ErrorKind.CLOSED, message)
            self._effects_of(position).emit(encoded, own_timer)

    def _check_process(self) -> None:
        if self.buffer.pid != _fork.getpid():
            message = "this is a copy of the event: use it in the process that runs the worker"
            raise Error(ErrorKind.CLOSED, message)

    def _effects_of(self, position: int) -> Effects:
        effects = self.running_effects = self.running_effects or {}
        return effects.get(position) or effects.setdefault(position, Effects())

    def ack(self, count: int) -> None:
        """Records that the first `count` events have succeeded, with their state and effects."""
        if self.running_effects:
            self._ack_effects(self.running_effects, count)
        self.succeeded += count
        while count:
            self.unconfirmed_acks.append(self.events.popleft().id)
            count -= 1
        if self.unread and len(self.events) < 2:
            self.read_events(_READ_AHEAD)
        self.must_send_ack, self.acks_predate_drain = True, False
        if self.state_changes:
            state = self.state_before(self.succeeded)
            self.must_send_state |= state is not self.state
            self.has_new_state |= self.must_send_state
            self.state = state
            self.state_changes.clear()

    def _ack_effects(self, running: dict[int, Effects], count: int) -> None:
        """Puts the effects of the first `count` events in acks, and drops those of the others."""
        self.running_effects = self.running_cancels = None
        acks = self.acks_with_effects = self.acks_with_effects or []
        for position, event in enumerate(islice(self.events, count), self.succeeded):
            if (effects := running.get(position)) is None:
                continue
            self.buffer.add(effects.memory)
            self.unconfirmed_cancels |= bool(effects.cancels)
            if acks and not acks[-1].was_sent and acks[-1].effects.merge(effects):
                effects = acks.pop().effects
            state = self.state_before(position + 1)
            is_new = self.has_new_state or state is not self.state
            # A later event of the list may bring the old state back, which must then be sent too.
            self.has_new_state = is_new
            acks.append(AckWithEffects(effects, position + 1, event.id, state if is_new else None))
        self.must_send_state |= self.has_new_state

    def hand_back(self, count: int) -> None:
        """Records that a handler has seen the first `count` events, which will not be acked."""
        self.handed_back += [event.id for event in islice(self.events, count)]
        self.running_effects = self.running_cancels = None

    def confirm(self, succeeded: int) -> None:
        """Records that the acks of the events before this position are durable."""
        later = self.succeeded - succeeded
        del self.unconfirmed_acks[: -later or None]
        if self.acks_with_effects:
            self._drop_effects(succeeded)
        if not later:
            self.unconfirmed_cancels = False

    def _drop_effects(self, end: int) -> None:
        """Forgets the acks with effects for the events before this position."""
        acks = self.acks_with_effects
        while acks and acks[0].end <= end:
            self.buffer.add(-acks.pop(0).effects.memory)
            self.effects_sent = max(self.effects_sent - 1, 0)

    def mark_lost(self) -> None:
        self.is_lost = True
        for callback in self.loss_watchers.copy():
            callback()

    @contextmanager
    def watch_loss(self, callback: Callable[[], None]) -> Iterator[None]:
        """Calls back at least once if the lease is lost before the block ends. Needs no lock."""
        self.loss_watchers.append(callback)
        try:
            if self.is_lost:
                callback()
            yield
        finally:
            self.loss_watchers.remove(callback)

    def revoke(self) -> None:
        """Drops the unconfirmed acks and nack, which the server may or may not have applied."""
        self.is_revoked = True
        self.handed_back += self.unconfirmed_acks
        self.unconfirmed_acks.clear()
        self._drop_effects(self.succeeded)
        self.unconfirmed_cancels = self.must_send_ack = False
        if isinstance(self.ending, pb.Nack):
            self.ending = None

    def reset_for_new_stream(self) -> bool:
        """Drops the events that have not started, and marks unconfirmed reports to be sent again.

        Returns whether the next stream needs the lease at all.
        """
        self.drop_events(keep=self.running)
        if self.unconfirmed_acks:
            self.last_id = self.unconfirmed_acks[-1]
            self.must_send_ack, self.must_send_state = True, self.has_new_state
        if self.events:
            self.last_id = self.events[-1].id
        if self.ending is not None and not self.handed_back:
            # It would release only unstarted events, which the server takes back by itself.
            self.ending, self.is_ended = None, self.is_revoked
        self.ending_is_sent, self.reported_in, self.effects_sent = False, 0, 0
        return bool(self.running or self.unconfirmed_acks or self.handed_back)

    def as_held(self) -> pb.HeldLease:
        """Describes the lease for the hello of a new stream."""
        held = pb.HeldLease(key=self.key, token=self.token)
        seen = [*self.unconfirmed_acks, *(self.handed_back or [it.id for it in self.events])]
        if seen and not self.is_revoked:
            held.ids.extend(seen)
            starts_at_first = len(self.unconfirmed_acks) == self.succeeded
            held.attempt = self.first_attempt if starts_at_first else 1
        return held

    @property
    def has_report(self) -> bool:
        """Whether `report` would add anything."""
        return self.must_send_ack or not (self.ending is None or self.ending_is_sent)

    def report(self, request: pb.WorkRequest, room: int) -> tuple[int, int]:
        """Adds the unsent acks and ending to `request`, but stops once they have filled `room`.

        Returns an estimate of their size, and the position that the acks have reached.
        """
        size, self.reported_in = 64 + 8 * len(self.key), request.sequence
        if acks := self.acks_with_effects:
            while self.effects_sent < len(acks):
                unsent = acks[self.effects_sent]
                size += unsent.add_to(request, self.key, self.token)
                self.effects_sent += 1
                if size >= room and self.effects_sent < len(acks):
                    return size, unsent.end
            self.must_send_ack &= acks[-1].end < self.succeeded
        if self.must_send_ack:
            through_id = self.unconfirmed_acks[-1]
            ack = request.acks.add(key=self.key, token=self.token, through_id=through_id)
            if self.must_send_state:
                ack.state = self.state
                size += len(self.state)
        ending = None if self.ending_is_sent else self.ending
        if isinstance(ending, pb.Nack):
            request.nacks.append(ending)
            size += ending.ByteSize()
        elif ending is not None:
            request.releases.append(ending)
        self.must_send_ack, self.must_send_state, self.ending_is_sent = False, False, True
        return size, self.succeeded
