"""The producer's public types, the default serializer, and the checks on an event's size."""

import json
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import Message

from .. import _limits
from .._errors import Error, ErrorKind

# The memory that an event's Python objects take. It is also more than its framing on the wire.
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
    """Confirms that an event was stored. `id` is 0 if the server answered before assigning it."""

    id: int
    duplicate: bool = False


class Interceptor:
    """Sees every event of a producer. Override the hooks that you need."""

    def configure(self, queue: str) -> None:
        """Called once, when the producer is made."""

    def on_send(self, event: Event) -> None:
        """Called inside `send`. It may change the event, or raise to keep it from being sent."""

    def on_acknowledgement(self, event: Event, outcome: Receipt | Error) -> None:
        """Called on a producer's thread when the event is stored or fails. It must not block."""

    def on_close(self) -> None:
        """Called when the producer has closed, after the last `on_acknowledgement`."""


def serialize(value: Any) -> bytes:
    """Passes bytes on, and encodes str as UTF-8, messages as protobuf, and the rest as JSON."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, Message):
        return value.SerializeToString()
    return _to_json(value).encode()


def buffer_size(event: Event, payload: bytes) -> int:
    """Returns how many bytes an event counts for in the buffer. Raises if it is over a limit."""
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
        size += _headers_size(event.headers)
    return size


def _headers_size(headers: dict[str, str]) -> int:
    limit = _limits.HEADER_BYTES
    count = len(headers)
    _limits.check_range("the number of headers", count, 0, _limits.HEADERS, ErrorKind.INVALID)
    size = sum(
        _limits.check_text("a header's name", name, limit)
        + _limits.check_text(f"the header {name[:100]!r}", value, limit)
        for name, value in headers.items()
    )
    return _limits.check_size("the headers' total size", size, limit) + count * _HEADER_OVERHEAD
