"""A lease as the worker holds it, and the guard that keeps one key from running twice at once."""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from typing import TYPE_CHECKING

from .._proto import worker_pb2 as pb

if TYPE_CHECKING:
    from .delivery import Failure

_position = itemgetter(0)


@dataclass(slots=True, eq=False)
class Lease:
    """One key's unfinished events, and what the server has yet to be told of them."""

    key: str
    token: int
    ttl: float
    # The key's state as of the last event that succeeded.
    state: bytes
    # The server's clock for it started no earlier than this.
    since: float = -math.inf
    # When a renewal was last due. It may not have been confirmed.
    renewed_at: float = -math.inf
    # No other worker has had the key since this one last did.
    returning: bool = False
    events: deque[pb.LeasedEvent] = field(default_factory=deque)
    # The last event that it was sent, which an extension must follow.
    last_id: int = 0
    keep_running: bool = False
    # How many of its first events a handler has now.
    running: int = 0
    # How many have succeeded, which is the position of the first of `events`.
    done: int = 0
    # What the running handler has set and failed, by position. The changes are sorted.
    changes: list[tuple[int, bytes]] = field(default_factory=list)
    failures: dict[int, "Failure"] = field(default_factory=dict)
    # None of its events may start.
    recalled: bool = False
    # It is not, or may not be, valid any more.
    lost: bool = False
    # Its handler has heard so, and its result does not count.
    loss_seen: bool = False
    # It is surely not valid.
    revoked: bool = False
    # Nothing more is run or said under it, beyond what is noted below.
    over: bool = False
    watchers: list[Callable[[], None]] = field(default_factory=list)
    # Cancels its handler, if that can be done.
    on_loss: Callable[[], None] | None = None

    # The id and attempt of each event whose ack is not confirmed,
    finished: deque[tuple[int, int]] = field(default_factory=deque)
    # and of each that a handler has seen and that goes back.
    started: list[tuple[int, int]] = field(default_factory=list)
    has_new_state: bool = False
    # Those acks were all sent on a stream that broke before the worker began to stop.
    has_old_acks: bool = False

    # For the next request.
    acked_through: int = 0
    state_changed: bool = False
    ending: pb.Nack | pb.Release | None = None
    ending_is_sent: bool = False
    # The last request that reported on it.
    sequence: int = 0

    def state_before(self, position: int) -> bytes:
        after = bisect_left(self.changes, position, key=_position)
        return self.changes[after - 1][1] if after else self.state

    def is_running(self, position: int) -> bool:
        """False for a `Delivery` that has outlived its handler."""
        return self.done <= position < self.done + self.running

    def set_state(self, position: int, state: bytes) -> None:
        if self.is_running(position):
            insort(self.changes, (position, state), key=_position)

    def succeed(self, count: int) -> None:
        """Notes an ack of its first `count` events, with the state that they leave."""
        for _ in range(count):
            last = self.events.popleft()
            self.finished.append((last.id, last.attempt))
        self.acked_through, self.has_old_acks = last.id, False
        self.done += count
        if self.changes:
            state = self.state_before(self.done)
            self.state_changed |= state is not self.state
            self.has_new_state |= self.state_changed
            self.state = state
            self.changes.clear()

    def note_started(self, count: int) -> None:
        """Its first `count` events were given to a handler, and will not be acked."""
        self.started += [(event.id, event.attempt) for event in islice(self.events, count)]

    def confirm(self, done: int) -> None:
        """The acks of its first `done` events are durable."""
        while len(self.finished) > self.done - done:
            self.finished.popleft()

    def mark_lost(self) -> None:
        self.lost = True
        for callback in self.watchers.copy():
            callback()
        # Last, so that a handler that waits for the loss hears of it before it is cancelled.
        if self.running and self.on_loss:
            self.on_loss()

    def revoke(self) -> None:
        """Forgets its acks and its nack, which may or may not have counted."""
        self.revoked = True
        self.started += self.finished
        self.finished.clear()
        self.acked_through = 0
        if isinstance(self.ending, pb.Nack):
            self.ending = None

    def rewind(self) -> bool:
        """The stream has broken: drops what has not started, and has the rest reported again.

        Returns whether anything is left for the next stream.
        """
        while len(self.events) > self.running:
            self.events.pop()
        if self.finished:
            self.last_id = self.acked_through = self.finished[-1][0]
            self.state_changed = self.has_new_state
        if self.events:
            self.last_id = self.events[-1].id
        if self.ending is not None and not self.started:
            # The events that it would release are dropped with the stream.
            self.ending, self.over = None, self.revoked
        self.ending_is_sent, self.sequence = False, 0
        return bool(self.running or self.finished or self.started)

    def as_held(self) -> pb.HeldLease:
        held = pb.HeldLease(key=self.key, token=self.token)
        running = [(event.id, event.attempt) for event in self.events]
        seen = [*self.finished, *(self.started or running)]
        if seen and not self.revoked:
            held.ids.extend(id for id, _ in seen)
            held.attempt = seen[0][1]
        return held

    @property
    def has_news(self) -> bool:
        """Whether `report` has anything to say."""
        return bool(self.acked_through) or not (self.ending is None or self.ending_is_sent)

    @contextmanager
    def watched(self, callback: Callable[[], None]) -> Iterator[None]:
        """Meanwhile, calls back at least once if the lease is lost. Needs no lock."""
        self.watchers.append(callback)
        try:
            if self.lost:
                callback()
            yield
        finally:
            self.watchers.remove(callback)

    def report(self, request: pb.WorkRequest) -> int:
        """Moves what is noted into `request`, and returns about how many bytes that took."""
        size = 64 + 8 * len(self.key)
        if self.acked_through:
            ack = request.acks.add(key=self.key, token=self.token, through_id=self.acked_through)
            if self.state_changed:
                ack.state = self.state
                size += len(self.state)
        ending = None if self.ending_is_sent else self.ending
        if isinstance(ending, pb.Nack):
            request.nacks.append(ending)
            size += ending.ByteSize()
        elif ending is not None:
            request.releases.append(ending)
        self.acked_through, self.state_changed, self.ending_is_sent = 0, False, True
        self.sequence = request.sequence
        return size


class RunningKeys:
    """The keys that a worker's handlers have now.

    After a lease is lost, the same key may come again while its old handler still runs.
    """

    def __init__(self) -> None:
        self._keys: set[str] = set()

    def claim(self, key: str) -> bool:
        """Whether a handler may start on the key. If so, call `free` afterwards."""
        if key in self._keys:
            return False
        if key:
            self._keys.add(key)
        return True

    def free(self, key: str) -> None:
        self._keys.discard(key)
