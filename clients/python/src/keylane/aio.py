"""Keylane for asyncio. Events, errors, `Stop` and the rest come from `keylane` itself.

async with keylane.aio.Client().producer("orders") as producer:
    await producer.send("customer-1", {"total": 42})
"""

from ._admin.aio import AsyncAdmin as Admin
from ._client import AsyncClient as Client
from ._producer.producer import AsyncProducer as Producer
from ._worker.aio import AsyncWorker as Worker

__all__ = ["Admin", "Client", "Producer", "Worker"]
