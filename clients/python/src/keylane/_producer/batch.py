"""The records that a send queue keeps: events, the batches that carry them, and refused keys."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from .._errors import Error
from .._proto import producer_pb2
from .event import Event, Receipt

# How many events of a refused key go into its first retry. The number doubles with each batch.
INITIAL_RETRY_SIZE = 16


@dataclass(slots=True, eq=False)
class Entry:
    """An event that a producer has accepted, from `send` until its outcome."""

    event: Event
    payload: bytes
    # What it counts for in the buffer and in a batch.
    size: int
    accepted_at: float = 0.0
    # Set if an earlier event of its key failed while this one was in a batch. If the server does
    # not store this one, it fails with this error instead of being retried.
    earlier_failure: Error | None = None
    # Set after the interceptors have seen the outcome. The callbacks are called then.
    outcome: Receipt | Error | None = None
    callbacks: list[Callable[[], None]] | None = None
    # Whether its failure has been raised to the code that sent it.
    is_reported: bool = False


@dataclass(slots=True, eq=False)
class Batch:
    """A numbered request. It is encoded once, so that a resend is identical."""

    sequence: int
    # The last batch whose response the producer had read when it made this one.
    seen: int
    entries: list[Entry]
    encoded: bytes
    # When the delivery timeout of its newest event expires.
    deadline: float
    # When it was sent on the current stream. Infinite if it has not been.
    sent_at: float = math.inf
    # It was sent on an earlier stream, which ended without a response to it.
    is_unanswered: bool = False
    # Its events have failed with `fate_unknown`. It is kept, since the server accepts the later
    # batches only after this one.
    is_abandoned: bool = False
    # How many streams have broken while this was the only batch on them.
    breaks: int = 0

    @property
    def in_doubt(self) -> bool:
        """Whether the server may have stored it."""
        return self.is_unanswered or self.sent_at < math.inf


@dataclass(slots=True, eq=False)
class Fence:
    """An empty batch with the number of an abandoned batch, which may still be in the network.

    The server stores each number once. So when it has answered the fence, the abandoned batch is
    either stored already or never will be.
    """

    sequence: int
    encoded: bytes
    is_sent: bool = False


@dataclass(slots=True, eq=False)
class RefusedKey:
    """The events of a key that the server has refused. They wait here while other keys go on."""

    # Events that came back from batches, in order. All of them precede those in `queued`.
    returned: list[Entry] = field(default_factory=list)
    queued: deque[Entry] = field(default_factory=deque)
    # The last batch that may hold events of this key. Those may come back too, so nothing is
    # retried until that batch is answered.
    barrier: int = 0
    retry_at: float = 0.0
    retry_size: int = INITIAL_RETRY_SIZE
    cause: Error | None = None

    def in_order(self) -> deque[Entry]:
        """Returns all of its events. Take some only after the barrier has been answered."""
        self.queued.extendleft(reversed(self.returned))
        self.returned.clear()
        return self.queued


def encode(request: producer_pb2.PushStreamRequest, entries: list[Entry]) -> bytes:
    """Adds the events to `request`, and encodes it."""
    add = request.events.add
    for entry in entries:
        event = entry.event
        added = add(key=event.key, payload=entry.payload)
        # Testing a field is much faster than setting it to its default.
        if event.type:
            added.type = event.type
        if event.headers:
            added.headers.update(event.headers)
        if event.dedup_id:
            added.dedup_id = event.dedup_id
        if event.delay:
            added.delay.FromNanoseconds(int(event.delay * 1e9))
    return request.SerializeToString()
