"""The clients, which hold the servers' addresses and make producers, workers and admins."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, TypeVar

from . import _limits
from ._admin.aio import AsyncAdmin
from ._admin.threads import Admin
from ._errors import Error, ErrorKind
from ._producer.event import Interceptor, serialize
from ._producer.producer import AsyncProducer, Producer
from ._producer.send_queue import ProducerOptions
from ._producer.sender import Sender
from ._proto import producer_pb2 as pb
from ._transport.servers import Servers, Tls
from ._worker.aio import AsyncWorker
from ._worker.options import WorkerOptions
from ._worker.stop import Stop
from ._worker.threads import Worker

_ACKS = {
    "none": pb.ACKS_NONE,
    "leader": pb.ACKS_LEADER,
    "quorum": pb.ACKS_QUORUM,
    "all": pb.ACKS_ALL,
}

P = TypeVar("P")
W = TypeVar("W")
A = TypeVar("A")


class _Client(Generic[P, W, A]):
    """Everything that the two clients share. They differ only in these three classes."""

    _producer: Callable[[Sender], P]
    _worker: Callable[[WorkerOptions], W]
    _admin: Callable[[Servers], A]

    def __init__(
        self,
        addresses: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float = 30.0,
    ) -> None:
        """Makes a client for a server or a cluster. It connects on first use.

        `addresses` is `HOST:PORT`, or several, in a list or separated by commas. It defaults to
        `$KEYLANE_SERVER`, and then to `127.0.0.1:7420`. `timeout` is how many seconds an admin
        call, or the opening of a stream, may take.
        """
        self._servers = Servers(addresses, token, tls, timeout)

    def producer(
        self,
        queue: str,
        *,
        acks: Literal["none", "leader", "quorum", "all"] = "quorum",
        linger: float = 0.001,
        batch_events: int = 2000,
        batch_bytes: int = _limits.MIB,
        buffer_bytes: int = 32 * _limits.MIB,
        delivery_timeout: float = 120.0,
        serializer: Callable[[Any], bytes] = serialize,
        interceptors: Sequence[Interceptor] = (),
    ) -> P:
        """Makes a producer for one queue. Reuse it: each has its own threads and connections.

        A batch is sent when it is full, or when its first event has waited `linger` seconds. `send`
        waits while the buffer is full. After an outage, or while the queue or the key is full, an
        event is retried for up to `delivery_timeout` seconds.
        """
        _limits.check_queue(queue)
        if acks not in _ACKS:
            raise Error(ErrorKind.CONFIG, f"acks is {acks!r}, and must be one of {list(_ACKS)}")
        # The server recognizes a resend only for as long as it remembers the producer.
        _limits.check_range(
            "delivery_timeout", delivery_timeout, 0.001, _limits.PRODUCER_MEMORY // 2
        )
        _limits.check_range("linger", linger, 0, delivery_timeout / 2)
        _limits.check_range("batch_events", batch_events, 1, _limits.BATCH_EVENTS)
        _limits.check_range("batch_bytes", batch_bytes, 1, _limits.REQUEST_BYTES // 2)
        _limits.check_range("buffer_bytes", buffer_bytes, 2, 1 << 40)
        options = ProducerOptions(
            queue, _ACKS[acks], linger, batch_events, batch_bytes, delivery_timeout
        )
        return self._producer(
            Sender(self._servers, options, buffer_bytes, serializer, interceptors)
        )

    def worker(
        self,
        queue: str,
        *,
        name: str | None = None,
        concurrency: int | None = None,
        max_inbox: int = 20_000,
        min_priority: int = 0,
        stop: Stop | None = None,
    ) -> W:
        """Makes a worker for one queue.

        It runs up to `concurrency` handlers at once: by default 16, or 1 with `run_batches`.
        Without `stop`, the first SIGTERM or SIGINT drains it and the second cancels it.
        """
        return self._worker(
            WorkerOptions(self._servers, queue, name, concurrency, max_inbox, min_priority, stop)
        )

    def admin(self) -> A:
        """Makes an admin client, which inspects and manages queues."""
        return self._admin(self._servers)


class Client(_Client[Producer, Worker, Admin]):
    """A Keylane server or cluster, for programs that use threads."""

    _producer, _worker, _admin = Producer, Worker, Admin


class AsyncClient(_Client[AsyncProducer, AsyncWorker, AsyncAdmin]):
    """A Keylane server or cluster, for programs that use asyncio."""

    _producer, _worker, _admin = AsyncProducer, AsyncWorker, AsyncAdmin
