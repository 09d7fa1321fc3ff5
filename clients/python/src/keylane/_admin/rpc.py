"""Sends unary calls to the admin service, and converts their responses to dataclasses."""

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
from .._proto import admin_pb2
from .._transport.servers import Connection, Servers, backoff

T = TypeVar("T")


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

    def call_once(self, request: Message) -> Any:
        """Sends a request that must not be repeated, after a read has found a working server."""
        try:
            self.call(admin_pb2.ListQueuesRequest(page_size=1))
        except Error as error:
            if is_outage(error):
                raise
        try:
            return self._send(request, self._servers.timeout)
        except Error as error:
            raise with_fate(error, unknown=is_outage(error)) from None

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

    def _send(self, request: Message, timeout: float) -> Any:
        name = request.DESCRIPTOR.name.removesuffix("Request")
        servers = self._servers
        if self._pid != os.getpid():
            _fork.leak(self._connection)
            self._connection, self._pid = None, os.getpid()
        connection = self._connection = self._connection or servers.connect(servers.preferred)
        method: grpc.UnaryUnaryMultiCallable[bytes, Any] = connection.channel.unary_unary(
            f"/keylane.v1.AdminService/{name}",
            response_deserializer=getattr(admin_pb2, f"{name}Response").FromString,
        )
        try:
            return method(request.SerializeToString(), timeout, self._servers.metadata)
        except grpc.RpcError as failure:
            error = from_status(failure, connection.address)
        if is_outage(error):
            self._servers.mark_failed(connection, error)
            # Other threads may still use the channel, so leave it to be closed when collected.
            self._connection = None
        raise error


def convert(message: Message, kind: type[T]) -> T:
    """Returns the dataclass `kind`, filled from the message's fields of the same names."""
    fields = dataclasses.fields(typing.cast(Any, kind))
    return kind(**{field.name: _value(message, field.name, field.type) for field in fields})


def _value(message: Message, name: str, kind: Any) -> Any:
    value = getattr(message, name)
    if type(None) in typing.get_args(kind):
        return _value(message, name, typing.get_args(kind)[0]) if message.HasField(name) else None
    if enum := message.DESCRIPTOR.fields_by_name[name].enum_type:
        known = enum.values_by_number.get(value)
        return re.sub(r"^\w+?_STATUS_", "", known.name).lower() if known else "unknown"
    if kind is datetime:
        return value.ToDatetime(timezone.utc)
    if dataclasses.is_dataclass(kind):
        return convert(value, typing.cast(Any, kind))
    if kind is float and not isinstance(value, float):
        return value.ToNanoseconds() / 1e9
    return dict(value) if typing.get_origin(kind) is dict else value
