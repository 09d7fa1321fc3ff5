"""Measures how fast one Python process pushes events one by one, and then handles them.

It starts its own server, from $KEYLANE_BINARY or the PATH. Use a release build. On a busy machine,
compare the processor time per event, which varies less than the rate.
"""

import argparse
import asyncio
import itertools
import time
from collections.abc import Callable

import keylane
from keylane.testing import Server

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--events", type=int, default=300_000)
parser.add_argument("--keys", type=int, default=1000)
parser.add_argument("--size", type=int, default=128)
args = parser.parse_args()
KEYS, PAYLOAD = [f"key-{n}" for n in range(args.keys)], bytes(args.size)


def counter(stop: keylane.Stop) -> Callable[[keylane.Delivery], None]:
    """A handler that stops its worker at the last event."""
    handled = itertools.count(1)

    def count(event: keylane.Delivery) -> None:
        if len(event.payload) == args.size and next(handled) == args.events:
            stop.drain()

    return count


def push(address: str) -> None:
    with keylane.Client(address).producer("bench") as producer:
        for n in range(args.events):
            producer.send(KEYS[n % args.keys], PAYLOAD)


def handle(address: str) -> None:
    stop = keylane.Stop()
    keylane.Client(address).worker("bench", stop=stop).run(counter(stop))


async def push_async(address: str) -> None:
    async with keylane.aio.Client(address).producer("bench") as producer:
        for n in range(args.events):
            await producer.send(KEYS[n % args.keys], PAYLOAD)


async def handle_async(address: str) -> None:
    stop = keylane.Stop()
    count = counter(stop)

    async def handler(event: keylane.Delivery) -> None:
        count(event)

    await keylane.aio.Client(address).worker("bench", stop=stop).run(handler)


with Server() as server:
    for step in (push, handle, push_async, handle_async):
        start, cpu_start = time.perf_counter(), time.process_time()
        if (running := step(server.address)) is not None:
            asyncio.run(running)
        rate = args.events / (time.perf_counter() - start)
        cpu = (time.process_time() - cpu_start) / args.events
        pending = keylane.Client(server.address).admin().queue("bench").pending
        assert pending == (args.events if step in (push, push_async) else 0)
        print(f"{step.__name__:12} {rate:9,.0f} events/s {cpu * 1e6:6.1f} us of CPU each")
