"""Follows the admin service's lists, and converts its responses to dataclasses."""

import dataclasses
import re
import typing
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any, TypeVar

from google.protobuf.message import Message

from .. import _limits
from .._transport.unary import UnaryCalls

T = TypeVar("T")


class AdminRpc(UnaryCalls):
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
