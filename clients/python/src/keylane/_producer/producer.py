"""The producers for threads and for asyncio."""

import asyncio
import os
from collections.abc import Mapping
from typing import Any

from .._transport.stream import from_any_thread
from .batch import Entry
from .routing import in_group
from .sender import Confirmation, Sender


class Producer:
    """Sends events to one queue. Made by `Client.producer`; safe to share among threads.

        with keylane.Client().producer("orders") as producer:
            producer.send("customer-1", {"total": 42})

    A key's events are stored once each, in the order of the `send` calls, through outages and
    refusals, until the delivery timeout.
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
        group: str | None = None,
    ) -> Confirmation:
        """Queues an event. Blocks only while the buffer is full; raises if it is over a limit.

        A `group` puts `{group}` before the key. Keys of one group share a shard.
        """
        sender, key = self._sender, key if group is None else in_group(group, key)
        entry = sender.prepare(key, value, type, headers, dedup_id, delay)
        accepted = sender.offer(entry)
        while not accepted:
            room = sender.new_signal()
            if not (accepted := sender.offer(entry, room.set)):
                room.wait()
        return Confirmation(sender, entry)

    def flush(self) -> None:
        """Waits for all that has been sent. Raises the first failure that nobody asked about."""
        self._sender.flush()

    def close(self) -> None:
        """Flushes, and ends the producer's threads. It happens at exit too, if it is forgotten."""
        self._sender.close()

    def __enter__(self) -> "Producer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncProducer:
    """`keylane.Producer` for asyncio. Made by `aio.Client.producer`; for the tasks of one loop.

    async with keylane.aio.Client().producer("orders") as producer:
        confirmation = await producer.send("customer-1", {"total": 42})
        receipt = await confirmation
    """

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        # For each key with tasks that wait for room: their turn, and how many they are.
        self._lines: dict[str, tuple[asyncio.Lock, list[None]]] = {}
        self._pid = os.getpid()

    async def send(
        self,
        key: str,
        value: Any,
        *,
        type: str = "",
        headers: Mapping[str, str] | None = None,
        dedup_id: str = "",
        delay: float = 0.0,
        group: str | None = None,
    ) -> Confirmation:
        """Queues an event. Waits only while the buffer is full; raises if it is over a limit.

        A `group` puts `{group}` before the key. Keys of one group share a shard.
        """
        key = key if group is None else in_group(group, key)
        entry = self._sender.prepare(key, value, type, headers, dedup_id, delay)
        if self._lines and self._pid != os.getpid():
            # The tasks that wait are the parent's.
            self._lines = {}
        if key in self._lines or not self._sender.offer(entry):
            await self._wait_for_room(key, entry)
        return Confirmation(self._sender, entry)

    async def _wait_for_room(self, key: str, entry: Entry) -> None:
        # In line, so that a key's events keep the order of the calls.
        self._pid = os.getpid()
        turn, waiting = self._lines.setdefault(key, (asyncio.Lock(), []))
        waiting.append(None)
        try:
            async with turn:
                room = asyncio.Event()
                while not self._sender.offer(entry, from_any_thread(room.set)):
                    await room.wait()
                    room.clear()
        finally:
            waiting.pop()
            if not waiting:
                del self._lines[key]

    async def flush(self) -> None:
        """Waits for all that has been sent. Raises the first failure that nobody asked about."""
        for entry in self._sender.begin_flush(closing=False):
            await self._sender.wait_async(entry)
        self._sender.end_flush()

    async def close(self) -> None:
        """Flushes, and ends the producer's threads."""
        try:
            for entry in self._sender.begin_flush(closing=True):
                await self._sender.wait_async(entry)
        finally:
            await asyncio.to_thread(self._sender.shut_down)
        self._sender.end_flush()

    async def __aenter__(self) -> "AsyncProducer":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
