"""Keylane is a work queue in which every key is its own lane.

    client = keylane.Client("127.0.0.1:7420")
    with client.producer("orders") as producer:
        producer.send("customer-1", {"total": 42})
    client.worker("orders").run(lambda event: print(event.key, event.json()))

`keylane.aio` has the same for asyncio, and `keylane.testing` starts a server for tests.
"""

import pkgutil

from . import admin, aio
from ._admin import Admin
from ._client import Client
from ._delivery import Delivery, Failure
from ._errors import Error, ErrorKind
from ._event import Event, Interceptor, Receipt
from ._listener import Listener
from ._producer import Producer
from ._sender import Confirmation
from ._servers import Tls
from ._stop import Stop
from ._worker import Worker

# Stubs that a user generates from the .proto files are `keylane.v1`, which this would hide.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "Admin",
    "Client",
    "Confirmation",
    "Delivery",
    "Error",
    "ErrorKind",
    "Event",
    "Failure",
    "Interceptor",
    "Listener",
    "Producer",
    "Receipt",
    "Stop",
    "Tls",
    "Worker",
    "admin",
    "aio",
]
