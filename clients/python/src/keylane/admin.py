"""What `Admin` returns. proto/keylane/v1/admin.proto describes each field.

Durations are in seconds. A status is the lower-case end of its name there, such as "held".
"""

from dataclasses import dataclass
from datetime import datetime

__all__ = [
    "Assignment",
    "DeadLetter",
    "Key",
    "KeyLease",
    "Queue",
    "QueueCounters",
    "Source",
    "StoredEvent",
    "Worker",
]


@dataclass(frozen=True, kw_only=True)
class QueueCounters:
    """What has happened since this server began to lead the queue."""

    pushed: int
    duplicates: int
    refused: int
    delivered: int
    acked: int
    nacked: int
    lost: int
    dead_lettered: int
    leases: int
    moves: int
    sweep_wakes: int


@dataclass(frozen=True, kw_only=True)
class Queue:
    """A queue's settings and figures. `pending` counts unfinished events, leased ones included."""

    name: str
    settings: dict[str, str]
    paused: bool
    pending: int
    bytes: int
    dead: int
    keys: int
    ready_keys: int
    leased_keys: int
    held_keys: int
    held_events: int
    workers: int
    oldest_age: float
    counters: QueueCounters
    # Shards that did not answer, and are missing from the figures. Only in a list of queues.
    unavailable_shards: int


@dataclass(frozen=True, kw_only=True)
class StoredEvent:
    """An event as operators see it."""

    key: str
    id: int
    payload: bytes
    type: str
    headers: dict[str, str]
    attempt: int
    push_time: datetime
    dedup_id: str


@dataclass(frozen=True, kw_only=True)
class KeyLease:
    """The lease that is out for a key."""

    token: int
    events: int
    age: float
    expires_in: float


@dataclass(frozen=True, kw_only=True)
class Key:
    """A key, and what it is waiting for."""

    key: str
    status: str
    state: bytes
    pending: int
    bytes: int
    first_id: int
    age: float
    failures: int
    last_failure: str
    worker: str
    lease: KeyLease | None
    wait: float | None
    priority: int
    banned: bool
    ban_left: float | None


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """The worker that a key belongs to."""

    key: str
    worker: str
    status: str
    pending: int


@dataclass(frozen=True, kw_only=True)
class Worker:
    """A worker as the server sees it."""

    name: str
    status: str
    streaming: bool
    concurrency: int
    min_priority: int
    inbox: int
    inbox_capacity: int
    leased_keys: int
    assigned_keys: int
    acked: int
    pace: float
    age: float


@dataclass(frozen=True, kw_only=True)
class DeadLetter:
    """An event that was given up on, without its payload."""

    key: str
    id: int
    attempts: int
    reason: str
    dead_time: datetime
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Source:
    """The highest offset that one shard has stored of a log that is copied into the queue."""

    name: str
    offset: int
    shard: int
    shards: int
