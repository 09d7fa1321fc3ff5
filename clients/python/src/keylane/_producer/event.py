"""The producer's public types, and the default serializer."""

import json
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import Message

from .._errors import Error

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
    if isinstance(value, bytes):
        return value
    if isinstance(value, (bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, Message):
        return value.SerializeToString()
    return _to_json(value).encode()
