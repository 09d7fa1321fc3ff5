"""What an ack does besides finishing events: it cancels timers, and emits events.

The server applies an ack's effects only if that ack finishes an event. So an ack with effects is
kept until it is confirmed, and every stream repeats it as it was first sent.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from .. import _limits
from .._errors import Error, ErrorKind
from .._proto import worker_pb2 as pb

# An unsent ack takes in the emits of later events up to this size.
_MERGED_BYTES = 128 * _limits.KIB
# A worker starts no more events while its unconfirmed emits have this size.
_BUFFER_BYTES = 32 * _limits.MIB
# The memory that an emitted event takes beyond its size.
_EMIT_OVERHEAD = 48


@dataclass(slots=True)
class Effects:
    """The timers to cancel and the events to emit, for one event or for several in a row."""

    # An ordered set.
    cancels: dict[str, None] = field(default_factory=dict)
    # Encoded elements of `Ack.emit`, and their total size.
    emits: list[bytes] = field(default_factory=list)
    size: int = 0
    # Those that set a timer of the handled key in its own queue, by the timer's name.
    own_timers: dict[str, set[bytes]] = field(default_factory=dict)

    @property
    def memory(self) -> int:
        return self.size + _EMIT_OVERHEAD * len(self.emits)

    def cancel(self, name: str) -> None:
        self.cancels[name] = None
        # An ack cancels before it emits, so the server would set these timers after all.
        if dropped := self.own_timers.pop(name, None):
            self.emits = [it for it in self.emits if it not in dropped]
            self.size = sum(map(len, self.emits))

    def emit(self, encoded: bytes, own_timer: str) -> None:
        """Adds an event. Raises if that is more than one handled event may emit."""
        if len(self.emits) >= _limits.EMITS:
            limit = f"{_limits.EMITS} events"
        elif self.size + len(encoded) > _limits.EMIT_BYTES:
            limit = f"{_limits.EMIT_BYTES} bytes"
        else:
            self.emits.append(encoded)
            self.size += len(encoded)
            if own_timer:
                self.own_timers.setdefault(own_timer, set()).add(encoded)
            return
        message = f"a handler may emit at most {limit} for one event: send the rest with a producer"
        raise Error(ErrorKind.INVALID, message)

    def merge(self, later: "Effects") -> bool:
        """Takes in a later event's effects, if one ack can have both. Returns whether it did."""
        # An ack cancels before it emits, so a merged cancel would miss an earlier event's timer.
        if self.emits and later.cancels:
            return False
        count, size = len(self.emits) + len(later.emits), self.size + later.size
        if count > _limits.EMITS or size > _MERGED_BYTES:
            return False
        self.cancels |= later.cancels
        self.emits += later.emits
        self.size = size
        return True


@dataclass(slots=True)
class AckWithEffects:
    """An unconfirmed ack, which finishes a lease's events before the position `end`."""

    effects: Effects
    end: int
    through_id: int
    # The key's state after those events, if the lease has changed it.
    state: bytes | None
    # Some stream has carried it, so it must not change any more.
    was_sent: bool = False

    def add_to(self, request: pb.WorkRequest, key: str, token: int) -> int:
        """Returns an estimate of the size that it has added."""
        self.was_sent, effects = True, self.effects
        ack = request.acks.add(key=key, token=token, through_id=self.through_id)
        size = 32 + 4 * len(key) + effects.size
        if self.state is not None:
            ack.state = self.state
            size += len(self.state)
        if effects.cancels:
            ack.cancel_timers.extend(effects.cancels)
            size += sum(len(name.encode()) + 3 for name in effects.cancels)
        ack.MergeFromString(b"".join(effects.emits))
        return size


class EffectBuffer:
    """What the leases of one inbox share: their queue, a count of unconfirmed emits, and a lock.

    A thread that a handler has left behind may emit just as the handler's result is recorded. With
    the lock, that event is either in the ack, or refused.
    """

    __slots__ = ("_size", "is_full", "lock", "pid", "queue")

    def __init__(
        self, queue: str, lock: AbstractContextManager[Any], pid: int | None = None
    ) -> None:
        self.queue, self.lock = queue, lock
        self.pid = os.getpid() if pid is None else pid
        self._size, self.is_full = 0, False

    def add(self, size: int) -> None:
        """Counts this many more bytes, or fewer if `size` is negative."""
        self._size += size
        self.is_full = self._size >= _BUFFER_BYTES

    def __reduce__(self) -> tuple[Any, ...]:
        # A `Delivery` may be pickled for a process pool. The copy belongs to no worker's process.
        return EffectBuffer, (self.queue, nullcontext(), 0)
