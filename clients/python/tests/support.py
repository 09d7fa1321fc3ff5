"""Waiting for conditions, and running a worker of either kind beside a test."""

import asyncio
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import keylane

PATIENCE = 60
T = TypeVar("T")


def eventually(what: str, probe: Callable[[], T]) -> T:
    """The first true value of `probe`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := probe()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.01)
    return value


def push(client: keylane.Client, events: list[tuple[str, Any]]) -> None:
    """Stores (key, value) pairs in the queue "q"."""
    with client.producer("q") as producer:
        for key, value in events:
            producer.send(key, value)


def drained(client: keylane.Client) -> None:
    admin = client.admin()
    # It gives up only if the backlog stops shrinking: how long it all takes depends on the machine.
    while left := admin.queue("q").pending:
        eventually(f"fewer than {left} events", lambda: admin.queue("q").pending < left)


def wait_for_shard_count(producer: keylane.Producer, count: int) -> None:
    """Sends events without a key until the producer has learned its queue's number of shards.

    It usually learns that before its first batch, but gives up asking if the server is slow.
    """

    def has_learned() -> bool:
        producer.send("", 0).result(PATIENCE)
        return len(producer._sender._shards.outboxes) == count

    eventually(f"the producer to use {count} shards", has_learned)


def free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def run_program(code: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)


def by_key(events: list[tuple[str, T]]) -> dict[str, list[T]]:
    lanes: dict[str, list[T]] = {}
    for key, value in events:
        lanes.setdefault(key, []).append(value)
    return lanes


@contextmanager
def in_background(stop: keylane.Stop, run: Callable[[], None]) -> Iterator[Callable[[], bool]]:
    """Runs a worker, and drains it at the end. Yields a probe for whether it has returned."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            yield running.done
            stop.drain()
            running.result(PATIENCE)
        finally:
            stop.cancel()


class Workers:
    """Runs blocking handlers under the worker for threads, or under the one for asyncio."""

    def __init__(self, address: str, use_asyncio: bool) -> None:
        self.address, self.use_asyncio = address, use_asyncio
        self.stop = keylane.Stop()

    def running(
        self, handler: Callable[[Any], object], how: str = "run", *first: int, **options: Any
    ):
        stop = self.stop = keylane.Stop()

        async def awaitable(event: Any) -> object:
            running = asyncio.ensure_future(asyncio.to_thread(handler, event))
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                # A thread cannot be cancelled, so the handler is not over until it returns.
                await asyncio.wait([running])
                raise

        def run() -> None:
            client = (keylane.aio.Client if self.use_asyncio else keylane.Client)(self.address)
            method = getattr(client.worker("q", stop=stop, **options), how)
            if self.use_asyncio:
                asyncio.run(method(*first, awaitable))
            else:
                method(*first, handler)

        return in_background(stop, run)


class Gate:
    """Holds a handler until the test lets it go."""

    def __init__(self) -> None:
        self._reached, self._open = threading.Event(), threading.Event()

    def pass_through(self) -> None:
        self._reached.set()
        assert self._open.wait(PATIENCE)

    def wait_until_reached(self) -> None:
        assert self._reached.wait(PATIENCE)

    def open(self) -> None:
        self._open.set()
