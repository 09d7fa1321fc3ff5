"""An outbox for each of a queue's shards: one, until a server has said how many there are.

When the count turns out to be another, nothing new is sent until every batch under way has been
answered. Only then can events move to other streams without overtaking. No I/O, no clock.
"""

import random

from .._errors import Error
from .batch import Entry
from .event import Receipt
from .outbox import Options, Outbox
from .routing import shard_of

# While the server splits the batches, the queue is located again this often.
_RELOCATE_WAIT = 1.0


class Partitioner:
    """Sorts a producer's events by shard."""

    def __init__(self, options: Options, now: float) -> None:
        self._options = options
        self.outboxes = [Outbox(options)]
        self._sorted_at = now
        self._recount: int | None = None
        self._turn = 0
        self._settled: list[tuple[Entry, Receipt | Error]] = []
        self._is_over = False

    def pick(self, entry: Entry) -> int:
        """The event's shard. Those for which any will do take turns."""
        count = len(self.outboxes)
        if count == 1:
            return 0
        shard = shard_of(entry.event.key, entry.event.dedup_id, count)
        if shard is None:
            shard = self._turn = (self._turn + 1) % count
        return shard

    def located(self, count: int) -> None:
        """A server says that the queue has this many shards."""
        if count != len(self.outboxes):
            self._wind_down(count)

    def _wind_down(self, count: int) -> None:
        self._recount = count
        for outbox in self.outboxes:
            outbox.winds_down = True

    def sort_anew(self, now: float) -> bool:
        """Replaces the outboxes if that is called for and safe, and says whether it did."""
        old = self.outboxes
        may_relocate = self._recount is None and now >= self._sorted_at + _RELOCATE_WAIT
        if may_relocate and any(outbox.was_split for outbox in old):
            # New outboxes get new streams, and each of those begins by locating the queue.
            self._wind_down(len(old))
        count = self._recount
        if count is None or self._is_over or any(outbox.awaits_answer for outbox in old):
            return False
        entries = [entry for outbox in old for entry in outbox.recall()]
        self._settled = self.take_settled()
        self.outboxes = [Outbox(self._options, shard, count) for shard in range(count)]
        # At random, or else producers that send only one event would all pick the same shard.
        self._recount, self._sorted_at, self._turn = None, now, random.randrange(count)
        # The sort is stable, and a key's events all come from one outbox.
        for entry in sorted(entries, key=lambda entry: entry.accepted_at):
            self.outboxes[self.pick(entry)].add(entry, entry.accepted_at)
        for outbox in self.outboxes:
            outbox.hurry(now)
        return True

    def has_stalls(self) -> bool:
        """Whether any key's events wait after a refusal."""
        return any(outbox.stalled_keys for outbox in self.outboxes)

    def take_settled(self) -> list[tuple[Entry, Receipt | Error]]:
        settled, self._settled = self._settled, []
        for outbox in self.outboxes:
            settled += outbox.settled
            outbox.settled.clear()
        return settled

    def shut_down(self, error: Error) -> None:
        self._is_over = True
        for outbox in self.outboxes:
            outbox.crashed(error)
