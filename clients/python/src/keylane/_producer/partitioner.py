"""Assigns a producer's events to send queues, one for each of the queue's shards.

A producer starts with one send queue, because it does not yet know the number of shards. When a
server reports a different number, the send queues stop making batches. Once every batch in flight
is answered, their events move to new send queues. Moving earlier could reorder a key's events.

This module does no I/O and reads no clock.
"""

import random

from .._errors import Error
from .block import Entry, Outcome
from .routing import shard_of
from .send_queue import ProducerOptions, SendQueue

# While the server has to split batches, the producer asks for the number of shards this often.
_RELOCATE_INTERVAL = 1.0


class Partitioner:
    """Owns a producer's send queues, and replaces them when the number of shards changes."""

    def __init__(self, options: ProducerOptions, now: float) -> None:
        self._options = options
        self.send_queues = [SendQueue(options)]
        self._partitioned_at = now
        # The number of send queues to change to, while the present ones are retiring.
        self._next_count: int | None = None
        self._round_robin = 0
        # What send queues that were replaced had not yet reported.
        self._outcomes: list[tuple[Entry, Outcome]] = []
        self._is_closed = False

    def pick(self, key: str, dedup_id: str) -> int:
        """Returns the event's shard. Events that may go to any shard are spread round-robin."""
        count = len(self.send_queues)
        if count == 1:
            return 0
        shard = shard_of(key, dedup_id, count)
        if shard is None:
            shard = self._round_robin = (self._round_robin + 1) % count
        return shard

    def set_shard_count(self, count: int) -> None:
        """Records the number of shards that a server has reported."""
        if count != len(self.send_queues):
            self._retire(count)

    def _retire(self, next_count: int) -> None:
        self._next_count = next_count
        for send_queue in self.send_queues:
            send_queue.is_retiring = True

    def repartition(self, now: float) -> bool:
        """Replaces the send queues if that is needed and safe. Returns whether it did."""
        old = self.send_queues
        may_relocate = self._next_count is None and now >= self._partitioned_at + _RELOCATE_INTERVAL
        if may_relocate and any(send_queue.was_split for send_queue in old):
            # New send queues get new streams, and each stream first asks for the number of shards.
            self._retire(len(old))
        count = self._next_count
        if count is None or self._is_closed or any(send_queue.in_doubt for send_queue in old):
            return False
        entries = [entry for send_queue in old for entry in send_queue.take_events()]
        self._outcomes = self.take_outcomes()
        self.send_queues = [SendQueue(self._options, shard, count) for shard in range(count)]
        self._next_count, self._partitioned_at = None, now
        # Without a random start, all producers that send only one event would pick the same shard.
        self._round_robin = random.randrange(count)
        # Keys stay in order: the sort is stable, and a key's events come from one send queue.
        for entry in sorted(entries, key=lambda entry: entry.block.accepted_at):
            [(key, dedup_id, _, _)] = entry.events
            self.send_queues[self.pick(key, dedup_id)].add_entry(entry)
        for send_queue in self.send_queues:
            send_queue.skip_linger(now)
        return True

    def has_refused_keys(self) -> bool:
        return any(send_queue.refused_keys for send_queue in self.send_queues)

    def take_outcomes(self) -> list[tuple[Entry, Outcome]]:
        outcomes, self._outcomes = self._outcomes, []
        for send_queue in self.send_queues:
            outcomes += send_queue.outcomes
            send_queue.outcomes.clear()
        return outcomes

    def shut_down(self, error: Error) -> None:
        """Fails every event with `error`, and closes the send queues."""
        self._is_closed = True
        for send_queue in self.send_queues:
            send_queue.shut_down(error)
