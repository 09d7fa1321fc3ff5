"""An event on its way to the server, and what comes back for it."""

import json
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import Message

from .. import _limits
from .._errors import Error, ErrorKind

# What an event costs beyond its fields: its objects here, which also covers its framing.
_OVERHEAD = 400
_HEADER_OVERHEAD = 16

_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


@dataclass(slots=True)
class Event:
    """An event as interceptors see it. `value` has not been serialized yet."""

    key: str
    value: Any
    type: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    dedup_id: str = ""
    delay: float = 0.0


@dataclass(frozen=True, slots=True)
class Receipt:
    """An event was stored. `id` is 0 if `acks` is too weak for the server to know it yet."""

    id: int
    duplicate: bool = False


class Interceptor:
    """Sees every event of a producer. Override the hooks that you need."""

    def configure(self, queue: str) -> None:
        """The producer is being made."""

    def on_send(self, event: Event) -> None:
        """May change the event, or raise to keep it from being sent. Runs inside `send`."""

    def on_acknowledgement(self, event: Event, outcome: Receipt | Error) -> None:
        """The event was stored or has failed. Runs on the producer's thread: do not block."""

    def on_close(self) -> None:
        """The producer has closed, and every event has been acknowledged."""


def serialize(value: Any) -> bytes:
    """The default: bytes as they are, str as UTF-8, protobuf encoded, and the rest as JSON."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, Message):
        return value.SerializeToString()
    return _to_json(value).encode()


def measure(event: Event, payload: bytes) -> int:
    """The room that an event takes in a buffer. Raises if it is over a limit."""
    if not isinstance(payload, bytes):
        raise TypeError(f"the serializer must return bytes, not {type(payload).__name__}")
    size = _OVERHEAD + _limits.check_size("the payload", len(payload), _limits.PAYLOAD_BYTES)
    size += _limits.check_text("the key", event.key, _limits.KEY_BYTES)
    if event.type != "":
        size += _limits.check_text("the type", event.type, _limits.NAME_BYTES)
    if event.dedup_id != "":
        size += _limits.check_text("the dedup_id", event.dedup_id, _limits.NAME_BYTES)
    if event.delay:
        _limits.check_delay("the delay", event.delay)
    if event.headers:
        size += _measure_headers(event.headers)
    return size


def _measure_headers(headers: dict[str, str]) -> int:
    limit = _limits.HEADER_BYTES
    count = len(headers)
    _limits.check_range("the number of headers", count, 0, _limits.HEADERS, ErrorKind.INVALID)
    size = sum(
        _limits.check_text("a header's name", name, limit)
        + _limits.check_text(f"the header {name[:100]!r}", value, limit)
        for name, value in headers.items()
    )
    return _limits.check_size("the headers' total size", size, limit) + count * _HEADER_OVERHEAD
