"""Sends unary calls, and converts the admin service's responses to dataclasses."""

import dataclasses
import os
import re
import time
import typing
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from .. import _fork, _limits
from .._clock import monotonic
from .._errors import Error, ErrorKind, from_status, is_network_failure, is_outage, with_fate
from .._proto import admin_pb2, producer_pb2
from .._transport.servers import Connection, Servers, backoff

T = TypeVar("T")

# By the file that defines a request: its service, and the module that has its response.
_SERVICES = {
    admin_pb2.DESCRIPTOR.name: ("AdminService", admin_pb2),
    producer_pb2.DESCRIPTOR.name: ("ProducerService", producer_pb2),
}


class AdminRpc:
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

    def pages(self, request: Any, field: str, kind: type[T]) -> Iterator[T]:
        """Yields the entries of a list, and fetches each page when it is needed."""
        request.page_size = _limits.PAGE_SIZE
        while True:
            page = self.call(request)
            for entry in getattr(page, field):
                yield convert(entry, kind)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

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


def convert(message: Message, kind: type[T]) -> T:
    """Returns the dataclass `kind`, filled from the message's fields of the same names."""
    fields = dataclasses.fields(typing.cast(Any, kind))
    return kind(**{field.name: _value(message, field.name, field.type) for field in fields})


def _value(message: Message, name: str, kind: Any) -> Any:
    value = getattr(message, name)
    enum = message.DESCRIPTOR.fields_by_name[name].enum_type
    if type(None) in typing.get_args(kind):
        is_set = value != 0 if enum else message.HasField(name)
        return _value(message, name, typing.get_args(kind)[0]) if is_set else None
    if enum:
        known = enum.values_by_number.get(value)
        return re.sub(r"^(\w+?_STATUS|LIMIT)_", "", known.name).lower() if known else "unknown"
    if kind is datetime:
        return value.ToDatetime(timezone.utc)
    if dataclasses.is_dataclass(kind):
        return convert(value, typing.cast(Any, kind))
    if kind is float and not isinstance(value, float):
        return value.ToNanoseconds() / 1e9
    container = typing.get_origin(kind)
    if container is list and dataclasses.is_dataclass(item := typing.get_args(kind)[0]):
        return [convert(each, typing.cast(Any, item)) for each in value]
    return container(value) if container in (dict, list) else value
