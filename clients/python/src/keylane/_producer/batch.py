"""The records that a send queue keeps: batches, their fences, and refused keys."""

import math
from collections import deque
from dataclasses import dataclass, field

from .._errors import Error
from .block import Entry

# How many events of a refused key go into its first retry. The number doubles with each batch.
INITIAL_RETRY_SIZE = 16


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
    """The events of a key that the server has refused. Each waits here in an entry of its own."""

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
