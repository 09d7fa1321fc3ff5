"""The places where an event can be between `send` and its outcome: a batch, or a stalled key."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from .._errors import Error
from .._proto import producer_pb2
from .event import Event, Receipt

# How many of a stalled key's events are tried first. It doubles while they are accepted.
FIRST_WINDOW = 16


@dataclass(slots=True, eq=False)
class Entry:
    """One event that a producer has accepted."""

    event: Event
    payload: bytes
    size: int
    accepted_at: float = 0.0
    # An earlier event of its key failed while this one was in a batch: it is not tried again.
    behind: Error | None = None
    # Set once the interceptors have seen it.
    outcome: Receipt | Error | None = None
    callbacks: list[Callable[[], None]] | None = None
    # Its failure has been raised to the code that sent it.
    is_heard: bool = False


@dataclass(slots=True, eq=False)
class Batch:
    """A numbered request. It is encoded once, so that a resend cannot differ."""

    sequence: int
    seen: int
    entries: list[Entry]
    encoded: bytes
    # When its youngest event has waited for the whole delivery timeout.
    deadline: float
    # When it was sent on the present stream, if it was.
    sent_at: float = math.inf
    # It was sent on an earlier stream that ended without an answer.
    unanswered: bool = False
    # Its events were reported as of unknown fate. It stays while later numbers depend on it.
    abandoned: bool = False
    # How many streams have broken while they carried nothing else.
    breaks: int = 0

    @property
    def in_doubt(self) -> bool:
        """Whether the server may have stored it."""
        return self.unanswered or self.sent_at < math.inf


@dataclass(slots=True, eq=False)
class Fence:
    """An empty batch under the number of one that was given up, and may still be on its way.

    Once it is answered, that batch has been stored or never will be.
    """

    sequence: int
    encoded: bytes
    is_sent: bool = False


@dataclass(slots=True, eq=False)
class Stall:
    """A key of which an event was refused. Its events wait here, out of other keys' way."""

    # Those that came back from batches, in order. They are all ahead of `later`.
    refused: list[Entry] = field(default_factory=list)
    later: deque[Entry] = field(default_factory=deque)
    # Nothing is sent until this batch is answered, since up to it more may come back.
    barrier: int = 0
    retry_at: float = 0.0
    window: int = FIRST_WINDOW
    cause: Error | None = None

    def in_order(self) -> deque[Entry]:
        """All of its events. Only once the barrier is passed may some be taken."""
        self.later.extendleft(reversed(self.refused))
        self.refused.clear()
        return self.later


def encode(request: producer_pb2.PushStreamRequest, entries: list[Entry]) -> bytes:
    """Adds the events to `request`, and encodes it."""
    add = request.events.add
    for entry in entries:
        event = entry.event
        added = add(key=event.key, payload=entry.payload)
        if event.type:
            added.type = event.type
        if event.headers:
            added.headers.update(event.headers)
        if event.dedup_id:
            added.dedup_id = event.dedup_id
        if event.delay:
            added.delay.FromNanoseconds(int(event.delay * 1e9))
    return request.SerializeToString()
