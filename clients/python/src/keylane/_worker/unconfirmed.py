"""Tracks the reports and renewals that a worker has sent on one stream, until they are confirmed.

Each shard confirms on its own, so that a slow shard does not delay the leases of the others. This
module does no I/O and reads no clock.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from .._proto import worker_pb2 as pb
from .._transport.stream import send_window
from .lease import Lease


@dataclass(slots=True)
class Update:
    """The part of one request that concerns one lease: a report or a renewal."""

    lease: Lease
    sequence: int
    sent_at: float
    size: int = 0
    # For a report, the position that its acks reach. `None` for a renewal.
    succeeded: int | None = None


class Unconfirmed:
    """Numbers a stream's requests, and matches the server's confirmations to their updates."""

    def __init__(self) -> None:
        self.hello_sent_at = -math.inf
        # The numbers of the last request that was sent, and of the last that all shards confirmed.
        self._sequence = self._confirmed = 0
        self._shards = 1
        # By shard. A lease's shard is its token modulo the number of shards.
        self._updates: defaultdict[int, deque[Update]] = defaultdict(deque)
        self._last_confirmed: dict[int, float] = {}
        self._unconfirmed_bytes = self._confirmed_bytes = 0

    def new_request(self, drain: bool) -> pb.WorkRequest:
        self._sequence += 1
        return pb.WorkRequest(sequence=self._sequence, drain=drain)

    def add(self, update: Update) -> None:
        self._updates[update.lease.token % self._shards].append(update)
        self._unconfirmed_bytes += update.size

    def confirm(self, response: pb.WorkResponse) -> Iterator[Update]:
        """Removes and yields the updates that the response confirms."""
        by_shard = response.confirmed_by_shard
        if by_shard and len(by_shard) != self._shards:
            self._set_shard_count(len(by_shard))
        self._confirmed = max(self._confirmed, response.confirmed)
        for shard, updates in self._updates.items():
            through = max(self._confirmed, by_shard[shard] if by_shard else 0)
            while updates and updates[0].sequence <= through:
                update = updates.popleft()
                self._last_confirmed[shard] = update.sent_at
                self._unconfirmed_bytes -= update.size
                self._confirmed_bytes += update.size
                yield update

    def last_confirmed(self, token: int) -> float:
        """Returns the send time of the last request that this token's shard has confirmed.

        If the shard has confirmed none, that is the send time of the hello.
        """
        return self._last_confirmed.get(token % self._shards, self.hello_sent_at)

    @property
    def is_empty(self) -> bool:
        return self._confirmed >= self._sequence

    @property
    def has_room(self) -> bool:
        """Whether the stream's window allows more reports."""
        return self._unconfirmed_bytes < send_window(self._confirmed_bytes)

    @property
    def oldest_sent_at(self) -> float:
        return min((it[0].sent_at for it in self._updates.values() if it), default=math.inf)

    def _set_shard_count(self, shards: int) -> None:
        updates = [update for each in self._updates.values() for update in each]
        self._shards, self._updates, self._last_confirmed = shards, defaultdict(deque), {}
        for update in sorted(updates, key=lambda update: update.sequence):
            self._updates[update.lease.token % shards].append(update)
