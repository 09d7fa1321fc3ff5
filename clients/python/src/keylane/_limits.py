"""The server's limits, and checks against them.

Checking in the client makes a bad value fail at once, without failing the rest of its batch. The
constants have the same names as in the server's limits.rs, and a test compares them.
"""

import re

from ._errors import Error, ErrorKind

KIB = 1 << 10
MIB = 1 << 20

QUEUE_NAME_BYTES = 128
KEY_BYTES = KIB
NAME_BYTES = 256
PAYLOAD_BYTES = MIB
HEADERS = 64
HEADER_BYTES = 16 * KIB
STATE_BYTES = 16 * KIB
REASON_BYTES = KIB
BATCH_EVENTS = 100_000
REQUEST_BYTES = 16 * MIB
LONGEST_DURATION = 10 * 366 * 24 * 3600
TOP_PRIORITY = 9
PAGE_SIZE = 1000
UNSEEN_BATCHES = 64
PRODUCER_MEMORY = 3600
SHARDS = 64
INBOX_EVENTS = 100_000
IDLE_ASSIGNMENTS = 100_000
EMITS = 1000
EMIT_BYTES = 4 * MIB


def check_size(what: str, size: int, limit: int) -> int:
    """Returns `size`. Raises if it is over the limit."""
    if size > limit:
        raise Error(ErrorKind.INVALID, f"{what} is {size} bytes, and may be at most {limit}")
    return size


def check_text(what: str, text: str, limit: int) -> int:
    """Returns the size of `text` as UTF-8. Raises if it is not valid text, or is over the limit."""
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not {type(text).__name__}")
    try:
        return check_size(what, len(text.encode()), limit)
    except UnicodeEncodeError:
        message = f"{what} holds a lone surrogate, which UTF-8 cannot carry"
        raise Error(ErrorKind.INVALID, message) from None


def check_range(
    what: str, value: float, least: float, most: float, kind: ErrorKind = ErrorKind.CONFIG
) -> None:
    """Raises if the number is out of range, or is NaN."""
    try:
        is_in_range = least <= value <= most
    except TypeError:
        raise TypeError(f"{what} must be a number, not {type(value).__name__}") from None
    if not is_in_range:
        raise Error(kind, f"{what} is {value}, and must be from {least} to {most}")


def check_delay(what: str, seconds: float) -> None:
    """Raises if the server would refuse this duration."""
    check_range(f"{what}, in seconds,", seconds, 0, LONGEST_DURATION, ErrorKind.INVALID)


def check_timer_name(name: str) -> None:
    """Raises if no timer can have this name."""
    if not check_text("the timer's name", name, NAME_BYTES):
        raise Error(
            ErrorKind.INVALID, "the timer's name is empty: only named timers can be cancelled"
        )


def check_queue(name: str) -> None:
    """Raises if this is not a valid queue name."""
    if not re.fullmatch(r"\w[\w.:-]*", name, re.ASCII) or len(name) > QUEUE_NAME_BYTES:
        rule = f"use up to {QUEUE_NAME_BYTES} letters, digits and _, and after the first also - . :"
        raise Error(ErrorKind.INVALID, f"{name[:200]!r} is not a queue name: {rule}")
