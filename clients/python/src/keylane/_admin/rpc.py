"""Unary calls to the admin service, and their answers as plain dataclasses."""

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
from .._errors import Error, ErrorKind, from_status, is_outage, with_fate
from .._proto import admin_pb2
from .._transport.servers import Connection, Servers, backoff

T = TypeVar("T")


class Calls:
    """Calls one server after another. The answer to `FooRequest` is a `FooResponse`."""

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._connection: Connection | None = None
        self._pid = os.getpid()

    def repeatable(self, request: Message) -> Any:
        """For a call that is safe to repeat. It waits out an election, but not dead servers."""
        deadline = time.monotonic() + self._servers.timeout
        # One more than there are servers, since the connection may merely have been old.
        breaks_left = len(self._servers) + 1
        tries = 0
        while True:
            try:
                return self._call(request, deadline - time.monotonic())
            except Error as error:
                # Only Keylane itself says when to try again.
                breaks_left -= error.retry_after is None
                wait = backoff(tries)
                late = time.monotonic() + wait >= deadline
                if error.kind is not ErrorKind.UNAVAILABLE or not breaks_left or late:
                    raise
            time.sleep(wait)
            tries += 1

    def once(self, request: Message) -> Any:
        """For a call that must not happen twice: a read finds a server, and it is sent there."""
        try:
            self.repeatable(admin_pb2.ListQueuesRequest(page_size=1))
        except Error as error:
            if is_outage(error):
                raise
        try:
            return self._call(request, self._servers.timeout)
        except Error as error:
            raise with_fate(error, unknown=is_outage(error)) from None

    def pages(self, request: Any, field: str, kind: type[T]) -> Iterator[T]:
        """Every entry of a list, fetched as it is needed."""
        request.page_size = _limits.PAGE_SIZE
        while True:
            page = self.repeatable(request)
            for entry in getattr(page, field):
                yield convert(entry, kind)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _call(self, request: Message, timeout: float) -> Any:
        name = request.DESCRIPTOR.name.removesuffix("Request")
        servers = self._servers
        if self._pid != os.getpid():
            _fork.keep(self._connection)
            self._connection, self._pid = None, os.getpid()
        connection = self._connection = self._connection or servers.dial(servers.preferred)
        method: grpc.UnaryUnaryMultiCallable[bytes, Any] = connection.channel.unary_unary(
            f"/keylane.v1.AdminService/{name}",
            response_deserializer=getattr(admin_pb2, f"{name}Response").FromString,
        )
        try:
            return method(request.SerializeToString(), timeout, self._servers.metadata)
        except grpc.RpcError as failure:
            error = from_status(failure, connection.address)
        if is_outage(error):
            self._servers.pass_over(connection, error)
            # Not closed, since other threads may be using it. It closes when the last is done.
            self._connection = None
        raise error


def convert(message: Message, kind: type[T]) -> T:
    """The dataclass `kind`, filled from the message's fields of the same names."""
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
