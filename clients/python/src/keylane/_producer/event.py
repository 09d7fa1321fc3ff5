"""The producer's public types, and the default serializer."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from google.protobuf.message import Message

from .._errors import Error

_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


@dataclass(frozen=True, slots=True, kw_only=True)
class Timer:
    """Makes an event wait outside its lane, `after` some seconds or until `at`.

        producer.send("order-1", {}, timer=keylane.Timer(name="remind", after=3600))

    Set exactly one of the two. `at` needs a time zone, and a time in the past means now. A timer
    with a `name` replaces its key's timer of that name, and can be cancelled.
    """

    name: str = ""
    after: float | None = None
    at: datetime | None = None


@dataclass(slots=True)
class Event:
    """An event as interceptors see it. `value` has not been serialized yet."""

    key: str
    value: Any
    type: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    dedup_id: str = ""
    delay: float = 0.0
    timer: Timer | None = None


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
