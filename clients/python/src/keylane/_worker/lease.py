"""A lease as the worker holds it: its events, its key's state, and what to report about them."""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter

from .._proto import worker_pb2 as pb
from .failure import Failure

_position = itemgetter(0)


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
    # No other worker has had the key since this worker last did.
    is_returning: bool = False
    # The server started or renewed the lease no earlier than this. Its deadlines count from here.
    valid_from: float = -math.inf
    # When a renewal was last due. That renewal may not be confirmed.
    renewed_at: float = -math.inf

    # The events that have not succeeded yet.
    events: deque[pb.LeasedEvent] = field(default_factory=deque)
    # The id of the last event received, which the next extension must follow.
    last_id: int = 0
    # The server wants this lease to go ahead of the others.
    keep_running: bool = False
    # How many events have succeeded, which is the position of `events[0]`.
    succeeded: int = 0

    # How many of `events` a handler has now, and what it has set and failed, by position.
    running: int = 0
    state_changes: list[tuple[int, bytes]] = field(default_factory=list)
    failures: dict[int, Failure] = field(default_factory=dict)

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

    # The id and attempt of each event that a handler has seen. A new stream must name them.
    unconfirmed_acks: deque[tuple[int, int]] = field(default_factory=deque)
    handed_back: list[tuple[int, int]] = field(default_factory=list)
    # Some ack has changed the state, so a repeated ack must carry the state too.
    has_new_state: bool = False
    # All of `unconfirmed_acks` went out on a stream that broke before the worker began to drain.
    # Losing them is then an ordinary redelivery, and `run` does not raise.
    acks_predate_drain: bool = False

    # What the next request must report.
    ack_through: int = 0
    must_send_state: bool = False
    ending: pb.Nack | pb.Release | None = None
    ending_is_sent: bool = False
    # The sequence number of the last request that reported on it.
    reported_in: int = 0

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

    def ack(self, count: int) -> None:
        """Records that the first `count` events have succeeded, with the state that they leave."""
        for _ in range(count):
            last = self.events.popleft()
            self.unconfirmed_acks.append((last.id, last.attempt))
        self.ack_through, self.acks_predate_drain = last.id, False
        self.succeeded += count
        if self.state_changes:
            state = self.state_before(self.succeeded)
            self.must_send_state |= state is not self.state
            self.has_new_state |= self.must_send_state
            self.state = state
            self.state_changes.clear()

    def hand_back(self, count: int) -> None:
        """Records that a handler has seen the first `count` events, which will not be acked."""
        self.handed_back += [(event.id, event.attempt) for event in islice(self.events, count)]

    def confirm(self, succeeded: int) -> None:
        """Records that the acks of the events before this position are durable."""
        while len(self.unconfirmed_acks) > self.succeeded - succeeded:
            self.unconfirmed_acks.popleft()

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
        self.ack_through = 0
        if isinstance(self.ending, pb.Nack):
            self.ending = None

    def reset_for_new_stream(self) -> bool:
        """Drops the events that have not started, and marks unconfirmed reports to be sent again.

        Returns whether the next stream needs the lease at all.
        """
        while len(self.events) > self.running:
            self.events.pop()
        if self.unconfirmed_acks:
            self.last_id = self.ack_through = self.unconfirmed_acks[-1][0]
            self.must_send_state = self.has_new_state
        if self.events:
            self.last_id = self.events[-1].id
        if self.ending is not None and not self.handed_back:
            # It would release only unstarted events, which the server takes back by itself.
            self.ending, self.is_ended = None, self.is_revoked
        self.ending_is_sent, self.reported_in = False, 0
        return bool(self.running or self.unconfirmed_acks or self.handed_back)

    def as_held(self) -> pb.HeldLease:
        """Describes the lease for the hello of a new stream."""
        held = pb.HeldLease(key=self.key, token=self.token)
        running = [(event.id, event.attempt) for event in self.events]
        seen = [*self.unconfirmed_acks, *(self.handed_back or running)]
        if seen and not self.is_revoked:
            held.ids.extend(id for id, _ in seen)
            held.attempt = seen[0][1]
        return held

    @property
    def has_report(self) -> bool:
        """Whether `report` would add anything."""
        return bool(self.ack_through) or not (self.ending is None or self.ending_is_sent)

    def report(self, request: pb.WorkRequest) -> int:
        """Adds the unsent ack and ending to `request`. Returns an estimate of their size."""
        size = 64 + 8 * len(self.key)
        if self.ack_through:
            ack = request.acks.add(key=self.key, token=self.token, through_id=self.ack_through)
            if self.must_send_state:
                ack.state = self.state
                size += len(self.state)
        ending = None if self.ending_is_sent else self.ending
        if isinstance(ending, pb.Nack):
            request.nacks.append(ending)
            size += ending.ByteSize()
        elif ending is not None:
            request.releases.append(ending)
        self.ack_through, self.must_send_state, self.ending_is_sent = 0, False, True
        self.reported_in = request.sequence
        return size
