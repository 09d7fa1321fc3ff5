"""Maps an event to one of its queue's shards, by the rule in docs/shards.md."""

from zlib import crc32

from .. import _limits
from .._errors import Error, ErrorKind


def shard_of(key: str, dedup_id: str, count: int) -> int | None:
    """Returns the event's shard among `count`, or `None` if it may go to any."""
    if key[:1] == "{" and (end := key.find("}")) > 1:
        key = key[1:end]
    text = key or dedup_id
    return crc32(text.encode()) % count if text else None


def with_group(group: str, key: str) -> str:
    """Returns `{group}key`. The group is part of the key, so a key cannot be in two groups."""
    _limits.check_text("the group", group, _limits.KEY_BYTES)
    _limits.check_text("the key", key, _limits.KEY_BYTES)
    if not group:
        message = "the group is empty: name one, or leave it out"
    elif "}" in group:
        message = "the group has a `}`, which would end it: take that out"
    elif not key:
        message = "an event with an empty key cannot have a group: give it a key"
    else:
        return f"{{{group}}}{key}"
    raise Error(ErrorKind.INVALID, message)
