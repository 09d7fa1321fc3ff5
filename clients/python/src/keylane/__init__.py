"""Keylane is a work queue in which every key is its own lane.

    client = keylane.Client("127.0.0.1:7420")
    with client.producer("orders") as producer:
        producer.send("customer-1", {"total": 42})
    client.worker("orders").run(lambda event: print(event.key, event.json()))

`keylane.aio` has the same for asyncio, and `keylane.testing` starts a server for tests.
"""

import pkgutil

from . import admin, aio
from ._admin.threads import Admin
from ._client import Client
from ._errors import Error, ErrorKind
from ._producer.event import Event, Interceptor, Receipt, Timer
from ._producer.producer import Producer
from ._producer.sender import Confirmation
from ._transport.servers import Tls
from ._worker.delivery import Delivery
from ._worker.failure import Failure
from ._worker.listener import Listener
from ._worker.stop import Stop
from ._worker.threads import Worker

# Stubs that users generate from the .proto files are named `keylane.v1`. Without this line, this
# package would hide them.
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
    "Timer",
    "Tls",
    "Worker",
    "admin",
    "aio",
]
