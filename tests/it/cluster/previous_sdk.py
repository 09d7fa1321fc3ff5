"""A program that follows the previous release's manual. It prints where its SDK came from."""

import asyncio
import sys
from collections import defaultdict

import keylane

ADDRESS = sys.argv[1]
KEYS, EACH = 5, 8
SENT = {f"key-{key}": list(range(EACH)) for key in range(KEYS)}


class Handled:
    """Fails one event once, counts each key's events in its state, and stops at the last."""

    def __init__(self) -> None:
        self.stop = keylane.Stop()
        self.events: dict[str, list[int]] = defaultdict(list)

    def handle(self, event: keylane.Delivery) -> None:
        if event.key == "key-3" and event.json() == 5 and event.attempt == 1:
            raise keylane.Failure("once", retry_in=0.01)
        assert int(event.state or b"0") == event.json()
        event.set_state(str(event.json() + 1).encode())
        self.events[event.key].append(event.json())
        if sum(map(len, list(self.events.values()))) == KEYS * EACH:
            self.stop.drain()


def with_threads(queue: str) -> Handled:
    client, handled = keylane.Client(ADDRESS), Handled()
    with client.producer(queue) as producer:
        for number in range(EACH):
            for key in SENT:
                producer.send(key, number, dedup_id=f"{key}/{number}")
        assert producer.send("key-0", 0, dedup_id="key-0/0").result().duplicate
    client.worker(queue, stop=handled.stop).run(handled.handle)
    return handled


async def with_asyncio(queue: str) -> Handled:
    client, handled = keylane.aio.Client(ADDRESS), Handled()
    async with client.producer(queue) as producer:
        for number in range(EACH):
            for key in SENT:
                await producer.send(key, number)

    async def handle(event: keylane.Delivery) -> None:
        handled.handle(event)

    await client.worker(queue, stop=handled.stop).run(handle)
    return handled


admin = keylane.Client(ADDRESS).admin()
for shards in (1, 3):
    threads, tasks = f"threads-{shards}", f"asyncio-{shards}"
    for name in (threads, tasks):
        admin.create_queue(name, {"shards": shards})
    assert with_threads(threads).events == SENT
    assert asyncio.run(with_asyncio(tasks)).events == SENT
    for name in (threads, tasks):
        assert admin.queue(name).pending == 0
        admin.update_queue(name, {"handover": "on-disconnect"})
        admin.delete_queue(name)
print(keylane.__file__)
