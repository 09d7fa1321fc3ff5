"""The results of `Admin`'s methods. proto/keylane/v1/admin.proto describes each field.

Durations are in seconds. A status or a limit is the lower-case end of its name there, such as
"held" or "tenant_rate".
"""

from dataclasses import dataclass
from datetime import datetime

__all__ = [
    "Assignment",
    "DeadLetter",
    "Growth",
    "Key",
    "KeyLease",
    "OutboxTarget",
    "Queue",
    "QueueCounters",
    "Schedule",
    "Source",
    "StoredEvent",
    "StoredTimer",
    "Tenant",
    "Worker",
]


@dataclass(frozen=True, kw_only=True)
class QueueCounters:
    """Counts since this server became the queue's leader."""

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
    fired: int
    superseded: int
    throttles: int
    emitted: int
    forwarded: int


@dataclass(frozen=True, kw_only=True)
class OutboxTarget:
    """The emitted or fanned-out events that wait for one queue, and why it has not taken them."""

    queue: str
    events: int
    bytes: int
    oldest_age: float
    last_error: str


@dataclass(frozen=True, kw_only=True)
class Growth:
    """A queue's move to more shards. `percent` counts once keys are `moving`."""

    from_shards: int
    to_shards: int
    moving: bool
    percent: int
    waits_for: str


@dataclass(frozen=True, kw_only=True)
class Queue:
    """A queue's settings and statistics. `pending` counts unfinished events, even leased ones."""

    name: str
    settings: dict[str, str]
    paused: bool
    pending: int
    in_flight: int
    delayed: int
    timers: int
    schedules: int
    tenants: int
    outbox: int
    targets: list[OutboxTarget]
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
    # How many shards did not answer, and so are not counted. Only `Admin.queues` sets it.
    unavailable_shards: int
    # Set while the queue is getting more shards.
    growth: Growth | None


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
    """A key's current lease."""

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
    tenant: str
    # Set while the status is "limited".
    limit: str | None


@dataclass(frozen=True, kw_only=True)
class Tenant:
    """A tenant's backlog and settings. `overridden` names the settings that are its own."""

    name: str
    settings: dict[str, str]
    overridden: list[str]
    paused: bool
    pending: int
    keys: int
    leased_keys: int
    oldest_age: float
    delivery_rate: float | None
    limit: str | None
    wait: float | None


@dataclass(frozen=True, kw_only=True)
class StoredTimer:
    """A timer that has not fired. `id` is the one in its receipt."""

    key: str
    name: str
    id: int
    due_time: datetime
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Pushes an event at each occurrence of a cron expression."""

    name: str
    cron: str
    time_zone: str
    key: str
    payload: bytes
    type: str
    next_time: datetime | None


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
    """An event that was skipped or ran out of attempts. `Admin.dead_letter` gives its payload."""

    key: str
    id: int
    attempts: int
    reason: str
    dead_time: datetime
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Source:
    """For an external log that is copied into the queue, the highest offset on one shard."""

    name: str
    offset: int
    shard: int
    shards: int
