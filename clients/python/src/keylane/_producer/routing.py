"""Which of a queue's shards an event belongs to, as docs/shards.md defines it."""

from zlib import crc32

from .. import _limits
from .._errors import Error, ErrorKind


def shard_of(key: str, dedup_id: str, count: int) -> int | None:
    """From 0 to below `count`, or `None` if any will do."""
    if key[:1] == "{" and (end := key.find("}")) > 1:
        key = key[1:end]
    text = key or dedup_id
    return crc32(text.encode()) % count if text else None


def in_group(group: str, key: str) -> str:
    """The key with its routing group, which is part of it, so that it cannot be in two."""
    _limits.check_text("the group", group, _limits.KEY_BYTES)
    _limits.check_text("the key", key, _limits.KEY_BYTES)
    if not group:
        fault = "the group is empty: name one, or leave it out"
    elif "}" in group:
        fault = "the group has a `}`, which would end it: take that out"
    elif not key:
        fault = "an event with an empty key cannot have a group: give it a key"
    else:
        return f"{{{group}}}{key}"
    raise Error(ErrorKind.INVALID, fault)
