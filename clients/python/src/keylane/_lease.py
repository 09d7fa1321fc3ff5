"""A lease as the worker holds it, and the guard that keeps one key from running twice at once."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ._proto import worker_pb2 as pb


@dataclass(slots=True, eq=False)
class Lease:
    """One key's unfinished events, and what the server has yet to be told of them."""

    key: str
    token: int
    ttl: float
    # When its clock last started, as far as this side can tell without a renewal.
    since: float
    # The key's state as of the last event that succeeded, and as the running handler has it.
    state: bytes
    draft: bytes = b""
    # No other worker has had the key since this one last did.
    returning: bool = False
    events: deque[pb.LeasedEvent] = field(default_factory=deque)
    # The last event that it was sent, which an extension must follow.
    last_id: int = 0
    keep_running: bool = False
    # How many of its first events a handler has now.
    running: int = 0
    # How many of its first events were in a batch that failed, and are now run one by one.
    alone: int = 0
    # It is not, or may not be, valid any more. Its handler's result does not count.
    lost: bool = False
    # Nothing more is run or said under it, beyond what is noted below.
    over: bool = False
    watchers: list[Callable[[], None]] = field(default_factory=list)

    # For the next request.
    acked_through: int = 0
    state_changed: bool = False
    ending: pb.Nack | pb.Release | None = None
    # The last request that spoke of it.
    sequence: int = 0

    def mark_lost(self) -> None:
        self.lost = True
        for callback in self.watchers.copy():
            callback()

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
        if isinstance(self.ending, pb.Nack):
            request.nacks.append(self.ending)
            size += self.ending.ByteSize()
        elif self.ending is not None:
            request.releases.append(self.ending)
        self.acked_through, self.state_changed, self.ending = 0, False, None
        self.sequence = request.sequence
        return size


class RunningKeys:
    """The keys that a worker's handlers have now.

    After a lease is lost or a stream breaks, the same key may come again while its old handler
    still runs. The new lease then waits here.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, list[tuple[Lease, Callable[[Lease], None]]]] = {}

    def claim(self, lease: Lease, when_free: Callable[[Lease], None]) -> bool:
        """Whether the lease may run. If not, `when_free` is called with it later."""
        if not lease.key:
            return True
        waiting = self._waiting.get(lease.key)
        if waiting is None:
            self._waiting[lease.key] = []
            return True
        waiting[:] = [*(each for each in waiting if not each[0].over), (lease, when_free)]
        return False

    def free(self, key: str) -> None:
        for lease, when_free in self._waiting.pop(key, ()):
            when_free(lease)
