"""Helpers that wait for conditions, and that run a worker of either kind beside a test."""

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
from keylane._producer.block import Prepared
from keylane._producer.encoding import encode_event
from keylane.testing import Server

# How long a test waits for something that should happen at once, even on an overloaded machine.
TIMEOUT = 60
T = TypeVar("T")


def eventually(what: str, probe: Callable[[], T]) -> T:
    """Calls `probe` until it returns a true value, and returns that."""
    start = time.monotonic()
    while not (value := probe()):
        waited = time.monotonic() - start
        assert waited < TIMEOUT, f"timed out waiting for {what}"
        # Most probes call the server, so a long wait asks less often.
        time.sleep(min(0.01 + waited / 4, 0.25))
    return value


def push(client: keylane.Client, events: list[tuple[str, Any]]) -> None:
    """Stores (key, value) pairs in the queue "q"."""
    with client.producer("q") as producer:
        for key, value in events:
            producer.send(key, value)


def prepared(key: str, name: str) -> Prepared:
    """An event for a send queue, with `name` as its payload and its value."""
    return key, "", encode_event(key, name.encode(), "", {}, "", 0), keylane.Event(key, name)


def wait_until_empty(client: keylane.Client) -> None:
    admin = client.admin()
    # This fails only if the backlog stops shrinking, since the total time depends on the machine.
    while left := admin.queue("q").pending:
        eventually(f"fewer than {left} events", lambda: admin.queue("q").pending < left)


def wait_until_draining(admin: keylane.Admin) -> None:
    eventually("the drain", lambda: any(it.status == "draining" for it in admin.workers("q")))


def wait_for_shard_count(producer: keylane.Producer, count: int) -> None:
    """Sends events to keys named "probe N" until the producer knows its queue's number of shards.

    It usually asks before its first batch. If the server is slow to answer, it goes ahead, and
    asks again only after the server has had to split a batch.
    """

    def has_learned() -> bool:
        for n in range(20):
            producer.send(f"probe {n}", 0)
        producer.flush()
        return len(producer._sender._partitioner.send_queues) == count

    eventually(f"the producer to use {count} shards", has_learned)


def reserve_address() -> str:
    """Returns an address for a server that must know it before it starts.

    The port is left in TIME_WAIT. The system then gives it to nobody who asks for a free port, but
    a server can still bind it by number.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        with socket.create_connection((host, port)):
            listener.accept()[0].close()
    return f"{host}:{port}"


@contextmanager
def three_nodes() -> Iterator[list[Server]]:
    """Runs a cluster."""
    addresses = [reserve_address() for _ in range(3)]
    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:

        def start(address: str) -> Server:
            return stack.enter_context(Server("--cluster", ",".join(addresses), address=address))

        yield list(pool.map(start, addresses))


def run_program(code: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=2 * TIMEOUT)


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
            running.result(TIMEOUT)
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
    """Blocks a handler until the test calls `open`."""

    def __init__(self) -> None:
        self._reached, self._open = threading.Event(), threading.Event()

    def block(self) -> None:
        self._reached.set()
        assert self._open.wait(TIMEOUT)

    def wait_until_reached(self) -> None:
        assert self._reached.wait(TIMEOUT)

    def open(self) -> None:
        self._open.set()
