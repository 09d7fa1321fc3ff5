"""Keylane for asyncio. Events, errors, `Stop` and the rest come from `keylane` itself.

async with keylane.aio.Client().producer("orders") as producer:
    await producer.send("customer-1", {"total": 42})
"""

from ._async_admin import AsyncAdmin as Admin
from ._async_worker import AsyncWorker as Worker
from ._client import AsyncClient as Client
from ._producer import AsyncProducer as Producer

__all__ = ["Admin", "Client", "Producer", "Worker"]
