"""Checks an event against the limits, and encodes it as an `Event` of producer.proto.

Building a protobuf message costs more than all the rest of `send`, so this module joins the bytes
itself. A field is a prefix, which holds its number and its length, followed by its content. Lengths
and header names repeat, so the prefixes are cached, and a limit is checked when a prefix is made.
"""

from collections.abc import Callable, Mapping
from datetime import datetime, timedelta, timezone
from functools import lru_cache

from .. import _limits
from .._errors import Error, ErrorKind
from .._proto import producer_pb2 as pb
from .._proto.worker_pb2 import Ack, Emit
from .event import Timer

_CACHED_PREFIXES = 2048
_EPOCH = datetime.fromtimestamp(0, timezone.utc)
# A day less than the server allows, because the server's clock may be behind this one.
_FURTHEST_TIMER = timedelta(seconds=_limits.LONGEST_DURATION) - timedelta(days=1)


def encode_event(
    key: str,
    payload: bytes,
    type: str,
    headers: Mapping[str, str],
    dedup_id: str,
    delay: float,
    timer: Timer | None = None,
) -> bytes:
    """Returns one element of `PushStreamRequest.events`. Raises if the event is not valid."""
    if not isinstance(payload, bytes):
        raise TypeError(f"the serializer must return bytes, not {payload.__class__.__name__}")
    try:
        text = str.encode(key)
        parts = [_key_prefix(len(text)), text, _payload_prefix(len(payload)), payload]
        if type != "":
            text = str.encode(type)
            parts += _type_prefix(len(text)), text
        if headers:
            for name, value in headers.items():
                text = str.encode(value)
                parts += _header_prefix(name, len(text)), text
        if dedup_id != "":
            text = str.encode(dedup_id)
            parts += _dedup_id_prefix(len(text)), text
    except (TypeError, UnicodeEncodeError):
        _name_bad_text(key, type, headers, dedup_id)
        raise
    if timer is not None:
        parts.append(_encode_timer(timer, key, delay))
    elif delay:
        parts.append(_encode_delay(delay))
    event = b"".join(parts)
    # The event's size bounds that of its headers, so most events need no exact count.
    if headers and (
        len(event) - len(payload) > _limits.HEADER_BYTES or len(headers) > _limits.HEADERS
    ):
        _check_headers(headers)
    return _event_prefix(len(event)) + event


def encode_emit(queue: str, event: bytes) -> bytes:
    """Returns one element of `Ack.emit`, for a result of `encode_event`."""
    # The event's first byte is its tag in a push, and is replaced by its tag in an `Emit`.
    emit = _emit_start(queue) + event[1:]
    return _emit_prefix(len(emit)) + emit


def _prefix(number: int, length: int) -> bytes:
    """Returns the tag of a length-delimited field, and then its length as a varint."""
    prefix = [number << 3 | 2]
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length])


def _field(number: int, what: str, limit: int) -> Callable[[int], bytes]:
    """Returns a function from a field's length to its prefix, which raises over the limit."""

    @lru_cache(_CACHED_PREFIXES)
    def prefix(length: int) -> bytes:
        return _prefix(number, _limits.check_size(what, length, limit))

    return prefix


_key_prefix = _field(pb.Event.KEY_FIELD_NUMBER, "the key", _limits.KEY_BYTES)
_payload_prefix = _field(pb.Event.PAYLOAD_FIELD_NUMBER, "the payload", _limits.PAYLOAD_BYTES)
_type_prefix = _field(pb.Event.TYPE_FIELD_NUMBER, "the type", _limits.NAME_BYTES)
_dedup_id_prefix = _field(pb.Event.DEDUP_ID_FIELD_NUMBER, "the dedup_id", _limits.NAME_BYTES)
_event_prefix = _field(pb.PushStreamRequest.EVENTS_FIELD_NUMBER, "the event", _limits.REQUEST_BYTES)
_emit_prefix = _field(Ack.EMIT_FIELD_NUMBER, "the event", _limits.EMIT_BYTES)


@lru_cache(_CACHED_PREFIXES)
def _emit_start(queue: str) -> bytes:
    """Returns all of an `Emit` that precedes the length of its event."""
    length = _limits.check_text("the queue's name", queue, _limits.QUEUE_NAME_BYTES)
    _limits.check_queue(queue)
    event_tag = _prefix(Emit.EVENT_FIELD_NUMBER, 0)[:1]
    return _prefix(Emit.QUEUE_FIELD_NUMBER, length) + queue.encode() + event_tag


@lru_cache(_CACHED_PREFIXES)
def _header_prefix(name: str, value_length: int) -> bytes:
    """Returns all of a header that precedes its value."""
    name_length = _limits.check_text("a header's name", name, _limits.HEADER_BYTES)
    # An entry of a map is a message, with the key in field 1 and the value in field 2.
    start = _prefix(1, name_length) + name.encode() + _prefix(2, value_length)
    return _prefix(pb.Event.HEADERS_FIELD_NUMBER, len(start) + value_length) + start


def _encode_delay(delay: float) -> bytes:
    _limits.check_delay("the delay", delay)
    event = pb.Event()
    event.delay.FromNanoseconds(int(delay * 1e9))
    return event.SerializeToString()


def _encode_timer(timer: Timer, key: str, delay: float) -> bytes:
    if not isinstance(timer, Timer):
        raise TypeError(f"the timer must be a keylane.Timer, not {type(timer).__name__}")
    if delay:
        raise Error(ErrorKind.INVALID, "an event cannot have both a timer and a delay: drop one")
    if _limits.check_text("the timer's name", timer.name, _limits.NAME_BYTES) and not key:
        raise Error(ErrorKind.INVALID, "a timer with a name needs a key: give the event one")
    event = pb.Event(timer=pb.Timer(name=timer.name))
    if timer.after is not None and timer.at is None:
        _limits.check_delay("the timer's `after`", timer.after)
        event.timer.after.FromNanoseconds(int(timer.after * 1e9))
    elif timer.at is not None and timer.after is None:
        _check_due_time(timer.at)
        # Every time in the past means now, so none need be sent as a negative number.
        since_epoch = max(timer.at - _EPOCH, timedelta())
        event.timer.at.FromMicroseconds(since_epoch // timedelta(microseconds=1))
    else:
        raise Error(ErrorKind.INVALID, "a timer needs exactly one of `after` and `at`")
    return event.SerializeToString()


def _check_due_time(at: datetime) -> None:
    if not isinstance(at, datetime):
        raise TypeError(f"the timer's `at` must be a datetime, not {type(at).__name__}")
    if at.utcoffset() is None:
        raise Error(ErrorKind.INVALID, "the timer's `at` has no time zone: set its tzinfo")
    if at - datetime.now(timezone.utc) > _FURTHEST_TIMER:
        message = f"the timer's `at` is {at}, and may be at most ten years ahead"
        raise Error(ErrorKind.INVALID, message)


def _check_headers(headers: Mapping[str, str]) -> None:
    count, size = len(headers), sum(len((name + value).encode()) for name, value in headers.items())
    _limits.check_range("the number of headers", count, 0, _limits.HEADERS, ErrorKind.INVALID)
    _limits.check_size("the headers' total size", size, _limits.HEADER_BYTES)


def _name_bad_text(key: str, type: str, headers: Mapping[str, str], dedup_id: str) -> None:
    """Raises an error that says which field could not be encoded as UTF-8."""
    _limits.check_text("the key", key, _limits.KEY_BYTES)
    _limits.check_text("the type", type, _limits.NAME_BYTES)
    _limits.check_text("the dedup_id", dedup_id, _limits.NAME_BYTES)
    for name, value in headers.items():
        _limits.check_text("a header's name", name, _limits.HEADER_BYTES)
        _limits.check_text(f"the header {name[:100]!r}", value, _limits.HEADER_BYTES)
