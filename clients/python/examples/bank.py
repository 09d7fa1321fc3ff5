"""A bank balance in key state: it changes atomically with the ack, so a replay never counts twice.

Run `keylane serve`, then this.
"""

import asyncio
import uuid

import keylane

TRANSFERS = [("alice", 100), ("bob", 20), ("alice", -30), ("bob", -50), ("alice", -70), ("bob", 5)]


async def apply(event: keylane.Delivery) -> None:
    balance = int(event.state or b"0") + event.json()["amount"]
    if balance < 0:
        raise keylane.Failure.give_up("insufficient funds")
    event.set_state(b"%d" % balance)


async def main() -> None:
    client, queue = keylane.aio.Client(), f"bank-{uuid.uuid4().hex[:8]}"
    admin = client.admin()
    # A refused transfer goes to the dead letters, and its account goes on.
    await admin.create_queue(queue, {"on_exhausted": "skip"})
    async with client.producer(queue) as producer:
        for number, (account, amount) in enumerate(TRANSFERS):
            await producer.send(account, {"amount": amount}, dedup_id=f"transfer-{number}")

    stop = keylane.Stop()
    worker = asyncio.create_task(client.worker(queue, stop=stop).run(apply))
    while (await admin.queue(queue)).pending:
        await asyncio.sleep(0.05)
    stop.drain()
    await worker

    for account in ("alice", "bob"):
        print(account, "has", int((await admin.key(queue, account)).state))
    async for letter in admin.dead_letters(queue):
        print(letter.key, "was refused:", letter.reason)
    await admin.delete_queue(queue)


asyncio.run(main())
