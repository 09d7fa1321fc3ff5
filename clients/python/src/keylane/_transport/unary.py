"""Sends the unary calls of admin clients and producers, with failover."""

import os
import time
from typing import Any

import grpc
from google.protobuf.message import Message

from .. import _fork
from .._clock import monotonic
from .._errors import Error, ErrorKind, from_status, is_network_failure, is_outage, with_fate
from .._proto import admin_pb2, producer_pb2
from .servers import Connection, Servers, backoff

# By the file that defines a request: its service, and the module that has its response.
_SERVICES = {
    admin_pb2.DESCRIPTOR.name: ("AdminService", admin_pb2),
    producer_pb2.DESCRIPTOR.name: ("ProducerService", producer_pb2),
}


class UnaryCalls:
    """Sends requests, with failover. `FooRequest` goes to `Foo`, which returns `FooResponse`."""

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._connection: Connection | None = None
        self._pid = os.getpid()

    def call(self, request: Message) -> Any:
        """Sends a request that is safe to repeat.

        It retries until the timeout while the cluster has no leader. If no server can be reached,
        it gives up after trying each.
        """
        deadline = monotonic() + self._servers.timeout
        # One more than the number of servers, since the first connection may just be stale.
        connections_left = len(self._servers) + 1
        tries = 0
        while True:
            try:
                return self._send(request, deadline - monotonic())
            except Error as error:
                connections_left -= is_network_failure(error)
                wait = backoff(tries)
                late = monotonic() + wait >= deadline
                if error.kind is not ErrorKind.UNAVAILABLE or not connections_left or late:
                    raise
            time.sleep(wait)
            tries += 1

    def call_once(self, request: Message, probe: Message | None = None) -> Any:
        """Sends a request that must not be repeated, after a read has found a working server.

        `probe` is that read, if a cheaper one than the list of queues will do.
        """
        try:
            self.call(probe or admin_pb2.ListQueuesRequest(page_size=1))
        except Error as error:
            if is_outage(error):
                raise
        try:
            return self._send(request, self._servers.timeout)
        except Error as error:
            raise with_fate(error, unknown=is_outage(error)) from None

    def cancel_timer(self, request: producer_pb2.CancelTimerRequest) -> bool:
        """Sends the request only once, because a repeat would find nothing to cancel."""
        # This read involves only the key's shard, and is retried until that shard has a leader.
        probe = admin_pb2.ListTimersRequest(queue=request.queue, key=request.key, page_size=1)
        return bool(self.call_once(request, probe).cancelled)

    def disconnect(self) -> None:
        """Drops the channel. Other threads may still use it, so it closes when it is collected."""
        self._connection = None

    def _send(self, request: Message, timeout: float) -> Any:
        name = request.DESCRIPTOR.name.removesuffix("Request")
        service, module = _SERVICES[request.DESCRIPTOR.file.name]
        servers = self._servers
        if self._pid != os.getpid():
            _fork.leak(self._connection)
            self._connection, self._pid = None, os.getpid()
        connection = self._connection = self._connection or servers.connect(servers.preferred)
        method = f"/keylane.v1.{service}/{name}"
        decode = getattr(module, f"{name}Response").FromString
        try:
            return connection.channel.call(method, request.SerializeToString(), decode, timeout)
        except grpc.RpcError as failure:
            error = from_status(failure, connection.address)
        if is_outage(error):
            self._servers.mark_failed(connection, error)
            self.disconnect()
        raise error
