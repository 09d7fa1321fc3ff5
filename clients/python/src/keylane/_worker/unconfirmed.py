"""What a worker has said on one stream, and its shards have yet to confirm. No I/O, no clock."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from .._proto import worker_pb2 as pb
from .._transport.stream import send_window
from .lease import Lease


class Mention(NamedTuple):
    """What one request says of one lease."""

    lease: Lease
    sequence: int
    sent_at: float
    size: int
    # For a report, how many of the lease's events had succeeded. `None` for a renewal.
    done: int | None = None


class Unconfirmed:
    """Numbers a stream's requests, and matches the server's confirmations to them."""

    def __init__(self) -> None:
        self.sequence = 0
        self.hello_at = -math.inf
        self._confirmed = 0
        self._shards = 1
        self._mentions: defaultdict[int, deque[Mention]] = defaultdict(deque)
        self._confirmed_at: dict[int, float] = {}
        self._unconfirmed_bytes = self._confirmed_bytes = 0

    def new_request(self, drain: bool) -> pb.WorkRequest:
        self.sequence += 1
        return pb.WorkRequest(sequence=self.sequence, drain=drain)

    def add(self, mention: Mention) -> None:
        self._mentions[mention.lease.token % self._shards].append(mention)
        self._unconfirmed_bytes += mention.size

    def confirm(self, response: pb.WorkResponse) -> Iterator[Mention]:
        """Takes out what the response confirms."""
        by_shard = response.confirmed_by_shard
        if by_shard and len(by_shard) != self._shards:
            self._divide(len(by_shard))
        self._confirmed = max(self._confirmed, response.confirmed)
        for shard, mentions in self._mentions.items():
            through = max(self._confirmed, by_shard[shard] if by_shard else 0)
            while mentions and mentions[0].sequence <= through:
                mention = mentions.popleft()
                self._confirmed_at[shard] = mention.sent_at
                self._unconfirmed_bytes -= mention.size
                self._confirmed_bytes += mention.size
                yield mention

    def confirmed_at(self, token: int) -> float:
        """When the last request was sent that this token's shard has confirmed, or the hello."""
        return self._confirmed_at.get(token % self._shards, self.hello_at)

    @property
    def is_empty(self) -> bool:
        return self._confirmed >= self.sequence

    @property
    def has_room(self) -> bool:
        return self._unconfirmed_bytes < send_window(self._confirmed_bytes)

    @property
    def oldest(self) -> float:
        """When the mention was sent that has waited longest."""
        return min((it[0].sent_at for it in self._mentions.values() if it), default=math.inf)

    def _divide(self, shards: int) -> None:
        mentions = [mention for each in self._mentions.values() for mention in each]
        self._shards, self._mentions, self._confirmed_at = shards, defaultdict(deque), {}
        for mention in sorted(mentions, key=lambda mention: mention.sequence):
            self._mentions[mention.lease.token % shards].append(mention)
