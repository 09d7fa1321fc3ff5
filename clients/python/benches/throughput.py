"""Measures how fast one Python process pushes events one by one, and then handles them.

Without --server, it starts its own server, from $KEYLANE_BINARY or the PATH. Use a release build.
On a busy machine, compare the processor time per event, which varies less than the rate.
"""

import argparse
import asyncio
import contextlib
import json
import os
import struct
import time
from collections.abc import Callable

import keylane
from keylane.testing import Server

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--server", metavar="HOST:PORT", help="use this server")
parser.add_argument("--events", type=int, default=300_000, help="how many, in each step")
parser.add_argument("--keys", type=int, default=1000)
parser.add_argument("--size", type=int, default=128, help="of a payload, at least 4")
parser.add_argument("--headers", type=int, default=0, help="how many each event has")
parser.add_argument("--dedup", action="store_true", help="give each event a dedup id")
parser.add_argument("--json", action="store_true", help="print each step as a line of JSON")
parser.add_argument(
    "--modes",
    nargs="+",
    choices=["threads", "asyncio", "batches"],
    default=["threads", "asyncio", "batches"],
)
args = parser.parse_args()
KEYS = [f"key-{n}" for n in range(args.keys)]
# A payload starts with its event's number, so that the order can be checked.
PAYLOADS = tuple(n.to_bytes(4, "big") + bytes(args.size - 4) for n in range(args.events))
HEADERS = {f"header-{n}": f"{n:032}" for n in range(args.headers)}
# The numbers of the handled events. A list of them would add work for the garbage collector.
handled = bytearray()


def counter(stop: keylane.Stop) -> Callable[[keylane.Delivery], None]:
    """A handler that stops its worker at the last event."""

    def count(event: keylane.Delivery) -> None:
        handled.extend(event.payload[:4])
        if len(handled) == 4 * args.events:
            stop.drain()

    return count


def push(address: str, queue: str) -> None:
    with keylane.Client(address).producer(queue) as producer:
        for n, payload in enumerate(PAYLOADS):
            dedup_id = f"id-{n}" if args.dedup else ""
            producer.send(KEYS[n % args.keys], payload, headers=HEADERS, dedup_id=dedup_id)


async def push_async(address: str, queue: str) -> None:
    async with keylane.aio.Client(address).producer(queue) as producer:
        for n, payload in enumerate(PAYLOADS):
            dedup_id = f"id-{n}" if args.dedup else ""
            await producer.send(KEYS[n % args.keys], payload, headers=HEADERS, dedup_id=dedup_id)


def handle(address: str, queue: str) -> None:
    stop = keylane.Stop()
    keylane.Client(address).worker(queue, stop=stop).run(counter(stop))


async def handle_async(address: str, queue: str) -> None:
    stop = keylane.Stop()
    count = counter(stop)

    async def handler(event: keylane.Delivery) -> None:
        count(event)

    await keylane.aio.Client(address).worker(queue, stop=stop).run(handler)


def handle_batches(address: str, queue: str) -> None:
    stop = keylane.Stop()
    count = counter(stop)

    def handler(events: list[keylane.Delivery]) -> None:
        for event in events:
            count(event)

    keylane.Client(address).worker(queue, stop=stop).run_batches(500, handler)


def check_order() -> None:
    """Checks that each key's events were handled once each, and in order."""
    expected = list(range(args.keys))
    for (number,) in struct.iter_unpack(">I", handled):
        assert number == expected[number % args.keys], f"event {number} came out of order"
        expected[number % args.keys] += args.keys
    assert len(handled) == 4 * args.events
    handled.clear()


def measure(step: Callable[[str, str], object], address: str, queue: str) -> None:
    start, cpu_start = time.perf_counter(), time.process_time()
    if asyncio.iscoroutine(running := step(address, queue)):
        asyncio.run(running)
    rate = args.events / (time.perf_counter() - start)
    cpu = (time.process_time() - cpu_start) / args.events * 1e6
    pending = keylane.Client(address).admin().queue(queue).pending
    assert pending == (args.events if step in (push, push_async) else 0)
    name = step.__name__
    if args.json:
        print(json.dumps({"step": name, "events_per_second": rate, "cpu_us_per_event": cpu}))
    else:
        print(f"{name:14} {rate:9,.0f} events/s {cpu:6.1f} us of CPU each")


STEPS = {
    "threads": (push, handle),
    "asyncio": (push_async, handle_async),
    "batches": (push, handle_batches),
}

with contextlib.ExitStack() as stack:
    address = args.server or stack.enter_context(Server()).address
    for mode in args.modes:
        # In a queue that was used before, the dedup ids would be known already.
        queue = f"bench-{os.urandom(4).hex()}"
        for step in STEPS[mode]:
            measure(step, address, queue)
        check_order()
        keylane.Client(address).admin().delete_queue(queue)
