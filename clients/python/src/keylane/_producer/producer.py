"""The public producers, for threads and for asyncio. They differ only in how they wait."""

import asyncio
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from .._wakeup import on_running_loop
from .block import EventRef, Prepared
from .event import Timer
from .sender import Confirmation, Sender


class Producer:
    """Sends events to one queue. `Client.producer` makes one, and threads may share it.

        with keylane.Client().producer("orders") as producer:
            producer.send("customer-1", {"total": 42})

    A key's events are stored once each, in the order of the `send` calls. The producer retries
    through outages and refusals until the delivery timeout.
    """

    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    def send(
        self,
        key: str,
        value: Any,
        *,
        type: str = "",
        headers: Mapping[str, str] | None = None,
        dedup_id: str = "",
        delay: float = 0.0,
        timer: Timer | None = None,
        group: str | None = None,
    ) -> Confirmation:
        """Queues an event. Blocks only while the buffer is full.

        Raises if the event is over a limit. With `group="acme"`, the key `k` becomes `{acme}k`.
        The keys of one group are stored on the same shard.
        """
        sender = self._sender
        event = sender.prepare(key, value, type, headers, dedup_id, delay, timer, group)
        if (sent := sender.offer(event)) is None:
            while (sent := sender.offer(event, (room := sender.new_waiter()).set)) is None:
                room.wait()
        return Confirmation(sender, sent)

    def cancel_timer(self, key: str, name: str, *, group: str | None = None) -> bool:
        """Cancels a key's timer. Returns false if there is none, or a worker was sent its event.

        It first waits for every event sent so far, and leaves their failures to `flush`. The call
        is not repeated: if it gets no answer, it raises an error with `fate_unknown`.
        """
        return self._sender.cancel_timer(self._sender.prepare_cancel(key, name, group))

    def flush(self) -> None:
        """Waits for every event sent so far. Raises the first failure that nobody has read."""
        self._sender.flush()

    def close(self) -> None:
        """Flushes, and stops the producer's threads. An open producer is also closed at exit."""
        self._sender.flush(closing=True)

    def __enter__(self) -> "Producer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncProducer:
    """`keylane.Producer` for asyncio. `aio.Client.producer` makes one.

        async with keylane.aio.Client().producer("orders") as producer:
            confirmation = await producer.send("customer-1", {"total": 42})
            receipt = await confirmation

    The tasks of one event loop may share it.
    """

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        # A lock for each key whose events wait for room. asyncio's locks are fair, so the events
        # keep their order. The process id keeps a forked child from queuing behind its parent.
        self._key_locks: dict[tuple[int, str], asyncio.Lock] = {}
        self._waiters: Counter[tuple[int, str]] = Counter()

    async def send(
        self,
        key: str,
        value: Any,
        *,
        type: str = "",
        headers: Mapping[str, str] | None = None,
        dedup_id: str = "",
        delay: float = 0.0,
        timer: Timer | None = None,
        group: str | None = None,
    ) -> Confirmation:
        """Queues an event, as `keylane.Producer.send` does. Waits only while the buffer is full."""
        sender = self._sender
        event = sender.prepare(key, value, type, headers, dedup_id, delay, timer, group)
        is_behind = self._key_locks and (os.getpid(), event[0]) in self._key_locks
        if is_behind or (sent := sender.offer(event)) is None:
            sent = await self._wait_for_room(event)
        return Confirmation(sender, sent)

    async def _wait_for_room(self, event: Prepared) -> EventRef:
        key = os.getpid(), event[0]
        self._waiters[key] += 1
        try:
            async with self._key_locks.setdefault(key, asyncio.Lock()):
                while True:
                    room = asyncio.Event()
                    if sent := self._sender.offer(event, on_running_loop(room.set)):
                        return sent
                    await room.wait()
        finally:
            self._waiters[key] -= 1
            if not self._waiters[key]:
                del self._waiters[key], self._key_locks[key]

    async def cancel_timer(self, key: str, name: str, *, group: str | None = None) -> bool:
        """Cancels a key's timer, as `keylane.Producer.cancel_timer` does."""
        request = self._sender.prepare_cancel(key, name, group)
        if lock := self._key_locks.get((os.getpid(), request.key)):
            # The timer may be among the key's events that still wait for room.
            await lock.acquire()
            lock.release()
        return await self._sender.cancel_timer_async(request)

    async def flush(self) -> None:
        """Waits for every event sent so far. Raises the first failure that nobody has read."""
        await self._sender.flush_async()

    async def close(self) -> None:
        """Flushes, and stops the producer's threads. An open producer is also closed at exit."""
        await self._sender.flush_async(closing=True)

    async def __aenter__(self) -> "AsyncProducer":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
