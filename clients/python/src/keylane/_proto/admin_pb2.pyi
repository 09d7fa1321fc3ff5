# Written by generate.py from proto/keylane/v1/admin.proto. Do not edit.
# ruff: noqa
# fmt: off
import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class KeyStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    KEY_STATUS_UNSPECIFIED: _ClassVar[KeyStatus]
    KEY_STATUS_EMPTY: _ClassVar[KeyStatus]
    KEY_STATUS_READY: _ClassVar[KeyStatus]
    KEY_STATUS_LEASED: _ClassVar[KeyStatus]
    KEY_STATUS_BACKOFF: _ClassVar[KeyStatus]
    KEY_STATUS_DELAYED: _ClassVar[KeyStatus]
    KEY_STATUS_HELD: _ClassVar[KeyStatus]
    KEY_STATUS_RATE_LIMITED: _ClassVar[KeyStatus]
    KEY_STATUS_PAUSED: _ClassVar[KeyStatus]
    KEY_STATUS_NO_WORKER: _ClassVar[KeyStatus]
    KEY_STATUS_DEFERRED: _ClassVar[KeyStatus]
    KEY_STATUS_HANDOVER: _ClassVar[KeyStatus]
    KEY_STATUS_SUSPECT: _ClassVar[KeyStatus]
    KEY_STATUS_IN_FLIGHT: _ClassVar[KeyStatus]
    KEY_STATUS_DEBOUNCED: _ClassVar[KeyStatus]
    KEY_STATUS_LIMITED: _ClassVar[KeyStatus]
    KEY_STATUS_OUTBOX_FULL: _ClassVar[KeyStatus]
    KEY_STATUS_MOVING: _ClassVar[KeyStatus]

class Limit(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LIMIT_UNSPECIFIED: _ClassVar[Limit]
    LIMIT_TENANT_PAUSED: _ClassVar[Limit]
    LIMIT_TENANT_THROTTLED: _ClassVar[Limit]
    LIMIT_TENANT_RATE: _ClassVar[Limit]
    LIMIT_TENANT_CONCURRENCY: _ClassVar[Limit]
    LIMIT_QUEUE_THROTTLED: _ClassVar[Limit]
    LIMIT_QUEUE_RATE: _ClassVar[Limit]
    LIMIT_QUEUE_CONCURRENCY: _ClassVar[Limit]

class KeyOrder(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    KEY_ORDER_UNSPECIFIED: _ClassVar[KeyOrder]
    KEY_ORDER_DEPTH: _ClassVar[KeyOrder]
    KEY_ORDER_AGE: _ClassVar[KeyOrder]

class TenantOrder(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TENANT_ORDER_UNSPECIFIED: _ClassVar[TenantOrder]
    TENANT_ORDER_BACKLOG: _ClassVar[TenantOrder]
    TENANT_ORDER_AGE: _ClassVar[TenantOrder]
    TENANT_ORDER_RATE: _ClassVar[TenantOrder]

class WorkerStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WORKER_STATUS_UNSPECIFIED: _ClassVar[WorkerStatus]
    WORKER_STATUS_ACTIVE: _ClassVar[WorkerStatus]
    WORKER_STATUS_DRAINING: _ClassVar[WorkerStatus]
    WORKER_STATUS_SILENT: _ClassVar[WorkerStatus]
    WORKER_STATUS_GONE: _ClassVar[WorkerStatus]
KEY_STATUS_UNSPECIFIED: KeyStatus
KEY_STATUS_EMPTY: KeyStatus
KEY_STATUS_READY: KeyStatus
KEY_STATUS_LEASED: KeyStatus
KEY_STATUS_BACKOFF: KeyStatus
KEY_STATUS_DELAYED: KeyStatus
KEY_STATUS_HELD: KeyStatus
KEY_STATUS_RATE_LIMITED: KeyStatus
KEY_STATUS_PAUSED: KeyStatus
KEY_STATUS_NO_WORKER: KeyStatus
KEY_STATUS_DEFERRED: KeyStatus
KEY_STATUS_HANDOVER: KeyStatus
KEY_STATUS_SUSPECT: KeyStatus
KEY_STATUS_IN_FLIGHT: KeyStatus
KEY_STATUS_DEBOUNCED: KeyStatus
KEY_STATUS_LIMITED: KeyStatus
KEY_STATUS_OUTBOX_FULL: KeyStatus
KEY_STATUS_MOVING: KeyStatus
LIMIT_UNSPECIFIED: Limit
LIMIT_TENANT_PAUSED: Limit
LIMIT_TENANT_THROTTLED: Limit
LIMIT_TENANT_RATE: Limit
LIMIT_TENANT_CONCURRENCY: Limit
LIMIT_QUEUE_THROTTLED: Limit
LIMIT_QUEUE_RATE: Limit
LIMIT_QUEUE_CONCURRENCY: Limit
KEY_ORDER_UNSPECIFIED: KeyOrder
KEY_ORDER_DEPTH: KeyOrder
KEY_ORDER_AGE: KeyOrder
TENANT_ORDER_UNSPECIFIED: TenantOrder
TENANT_ORDER_BACKLOG: TenantOrder
TENANT_ORDER_AGE: TenantOrder
TENANT_ORDER_RATE: TenantOrder
WORKER_STATUS_UNSPECIFIED: WorkerStatus
WORKER_STATUS_ACTIVE: WorkerStatus
WORKER_STATUS_DRAINING: WorkerStatus
WORKER_STATUS_SILENT: WorkerStatus
WORKER_STATUS_GONE: WorkerStatus

class Queue(_message.Message):
    __slots__ = ("name", "settings", "paused", "pending", "bytes", "dead", "keys", "ready_keys", "leased_keys", "held_keys", "held_events", "workers", "oldest_age", "counters", "unavailable_shards", "in_flight", "delayed", "timers", "schedules", "tenants", "outbox", "targets", "growth")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    DEAD_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    READY_KEYS_FIELD_NUMBER: _ClassVar[int]
    LEASED_KEYS_FIELD_NUMBER: _ClassVar[int]
    HELD_KEYS_FIELD_NUMBER: _ClassVar[int]
    HELD_EVENTS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    OLDEST_AGE_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    UNAVAILABLE_SHARDS_FIELD_NUMBER: _ClassVar[int]
    IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    DELAYED_FIELD_NUMBER: _ClassVar[int]
    TIMERS_FIELD_NUMBER: _ClassVar[int]
    SCHEDULES_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    OUTBOX_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    GROWTH_FIELD_NUMBER: _ClassVar[int]
    name: str
    settings: _containers.ScalarMap[str, str]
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
    oldest_age: _duration_pb2.Duration
    counters: QueueCounters
    unavailable_shards: int
    in_flight: int
    delayed: int
    timers: int
    schedules: int
    tenants: int
    outbox: int
    targets: _containers.RepeatedCompositeFieldContainer[OutboxTarget]
    growth: Growth
    def __init__(self, name: _Optional[str] = ..., settings: _Optional[_Mapping[str, str]] = ..., paused: _Optional[bool] = ..., pending: _Optional[int] = ..., bytes: _Optional[int] = ..., dead: _Optional[int] = ..., keys: _Optional[int] = ..., ready_keys: _Optional[int] = ..., leased_keys: _Optional[int] = ..., held_keys: _Optional[int] = ..., held_events: _Optional[int] = ..., workers: _Optional[int] = ..., oldest_age: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., counters: _Optional[_Union[QueueCounters, _Mapping]] = ..., unavailable_shards: _Optional[int] = ..., in_flight: _Optional[int] = ..., delayed: _Optional[int] = ..., timers: _Optional[int] = ..., schedules: _Optional[int] = ..., tenants: _Optional[int] = ..., outbox: _Optional[int] = ..., targets: _Optional[_Iterable[_Union[OutboxTarget, _Mapping]]] = ..., growth: _Optional[_Union[Growth, _Mapping]] = ...) -> None: ...

class Growth(_message.Message):
    __slots__ = ("from_shards", "to_shards", "moving", "percent", "waits_for")
    FROM_SHARDS_FIELD_NUMBER: _ClassVar[int]
    TO_SHARDS_FIELD_NUMBER: _ClassVar[int]
    MOVING_FIELD_NUMBER: _ClassVar[int]
    PERCENT_FIELD_NUMBER: _ClassVar[int]
    WAITS_FOR_FIELD_NUMBER: _ClassVar[int]
    from_shards: int
    to_shards: int
    moving: bool
    percent: int
    waits_for: str
    def __init__(self, from_shards: _Optional[int] = ..., to_shards: _Optional[int] = ..., moving: _Optional[bool] = ..., percent: _Optional[int] = ..., waits_for: _Optional[str] = ...) -> None: ...

class OutboxTarget(_message.Message):
    __slots__ = ("queue", "events", "bytes", "oldest_age", "last_error")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    OLDEST_AGE_FIELD_NUMBER: _ClassVar[int]
    LAST_ERROR_FIELD_NUMBER: _ClassVar[int]
    queue: str
    events: int
    bytes: int
    oldest_age: _duration_pb2.Duration
    last_error: str
    def __init__(self, queue: _Optional[str] = ..., events: _Optional[int] = ..., bytes: _Optional[int] = ..., oldest_age: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., last_error: _Optional[str] = ...) -> None: ...

class QueueCounters(_message.Message):
    __slots__ = ("pushed", "duplicates", "refused", "delivered", "acked", "nacked", "lost", "dead_lettered", "leases", "moves", "sweep_wakes", "since", "fired", "superseded", "throttles", "emitted", "forwarded")
    PUSHED_FIELD_NUMBER: _ClassVar[int]
    DUPLICATES_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    DELIVERED_FIELD_NUMBER: _ClassVar[int]
    ACKED_FIELD_NUMBER: _ClassVar[int]
    NACKED_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    DEAD_LETTERED_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    SWEEP_WAKES_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    FIRED_FIELD_NUMBER: _ClassVar[int]
    SUPERSEDED_FIELD_NUMBER: _ClassVar[int]
    THROTTLES_FIELD_NUMBER: _ClassVar[int]
    EMITTED_FIELD_NUMBER: _ClassVar[int]
    FORWARDED_FIELD_NUMBER: _ClassVar[int]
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
    since: _timestamp_pb2.Timestamp
    fired: int
    superseded: int
    throttles: int
    emitted: int
    forwarded: int
    def __init__(self, pushed: _Optional[int] = ..., duplicates: _Optional[int] = ..., refused: _Optional[int] = ..., delivered: _Optional[int] = ..., acked: _Optional[int] = ..., nacked: _Optional[int] = ..., lost: _Optional[int] = ..., dead_lettered: _Optional[int] = ..., leases: _Optional[int] = ..., moves: _Optional[int] = ..., sweep_wakes: _Optional[int] = ..., since: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., fired: _Optional[int] = ..., superseded: _Optional[int] = ..., throttles: _Optional[int] = ..., emitted: _Optional[int] = ..., forwarded: _Optional[int] = ...) -> None: ...

class CreateQueueRequest(_message.Message):
    __slots__ = ("queue", "settings")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    queue: str
    settings: _containers.ScalarMap[str, str]
    def __init__(self, queue: _Optional[str] = ..., settings: _Optional[_Mapping[str, str]] = ...) -> None: ...

class CreateQueueResponse(_message.Message):
    __slots__ = ("queue",)
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    queue: Queue
    def __init__(self, queue: _Optional[_Union[Queue, _Mapping]] = ...) -> None: ...

class UpdateQueueRequest(_message.Message):
    __slots__ = ("queue", "settings")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    queue: str
    settings: _containers.ScalarMap[str, str]
    def __init__(self, queue: _Optional[str] = ..., settings: _Optional[_Mapping[str, str]] = ...) -> None: ...

class UpdateQueueResponse(_message.Message):
    __slots__ = ("queue",)
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    queue: Queue
    def __init__(self, queue: _Optional[_Union[Queue, _Mapping]] = ...) -> None: ...

class GetQueueRequest(_message.Message):
    __slots__ = ("queue", "partial")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    queue: str
    partial: bool
    def __init__(self, queue: _Optional[str] = ..., partial: _Optional[bool] = ...) -> None: ...

class GetQueueResponse(_message.Message):
    __slots__ = ("queue",)
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    queue: Queue
    def __init__(self, queue: _Optional[_Union[Queue, _Mapping]] = ...) -> None: ...

class ListQueuesRequest(_message.Message):
    __slots__ = ("page_size", "page_token")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListQueuesResponse(_message.Message):
    __slots__ = ("queues", "next_page_token")
    QUEUES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    queues: _containers.RepeatedCompositeFieldContainer[Queue]
    next_page_token: str
    def __init__(self, queues: _Optional[_Iterable[_Union[Queue, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DeleteQueueRequest(_message.Message):
    __slots__ = ("queue",)
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    queue: str
    def __init__(self, queue: _Optional[str] = ...) -> None: ...

class DeleteQueueResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PauseQueueRequest(_message.Message):
    __slots__ = ("queue",)
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    queue: str
    def __init__(self, queue: _Optional[str] = ...) -> None: ...

class PauseQueueResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResumeQueueRequest(_message.Message):
    __slots__ = ("queue",)
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    queue: str
    def __init__(self, queue: _Optional[str] = ...) -> None: ...

class ResumeQueueResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PurgeQueueRequest(_message.Message):
    __slots__ = ("queue",)
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    queue: str
    def __init__(self, queue: _Optional[str] = ...) -> None: ...

class PurgeQueueResponse(_message.Message):
    __slots__ = ("purged",)
    PURGED_FIELD_NUMBER: _ClassVar[int]
    purged: int
    def __init__(self, purged: _Optional[int] = ...) -> None: ...

class StoredEvent(_message.Message):
    __slots__ = ("key", "id", "payload", "type", "headers", "attempt", "push_time", "dedup_id")
    class HeadersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    PUSH_TIME_FIELD_NUMBER: _ClassVar[int]
    DEDUP_ID_FIELD_NUMBER: _ClassVar[int]
    key: str
    id: int
    payload: bytes
    type: str
    headers: _containers.ScalarMap[str, str]
    attempt: int
    push_time: _timestamp_pb2.Timestamp
    dedup_id: str
    def __init__(self, key: _Optional[str] = ..., id: _Optional[int] = ..., payload: _Optional[bytes] = ..., type: _Optional[str] = ..., headers: _Optional[_Mapping[str, str]] = ..., attempt: _Optional[int] = ..., push_time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., dedup_id: _Optional[str] = ...) -> None: ...

class PeekRequest(_message.Message):
    __slots__ = ("queue", "key", "page_size", "page_token")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    queue: str
    key: str
    page_size: int
    page_token: str
    def __init__(self, queue: _Optional[str] = ..., key: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class PeekResponse(_message.Message):
    __slots__ = ("events", "next_page_token")
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[StoredEvent]
    next_page_token: str
    def __init__(self, events: _Optional[_Iterable[_Union[StoredEvent, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class Key(_message.Message):
    __slots__ = ("key", "status", "pending", "bytes", "first_id", "age", "failures", "last_failure", "worker", "lease", "wait", "priority", "banned", "ban_left", "state", "tenant", "limit")
    KEY_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    FIRST_ID_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    LAST_FAILURE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    BANNED_FIELD_NUMBER: _ClassVar[int]
    BAN_LEFT_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    key: str
    status: KeyStatus
    pending: int
    bytes: int
    first_id: int
    age: _duration_pb2.Duration
    failures: int
    last_failure: str
    worker: str
    lease: KeyLease
    wait: _duration_pb2.Duration
    priority: int
    banned: bool
    ban_left: _duration_pb2.Duration
    state: bytes
    tenant: str
    limit: Limit
    def __init__(self, key: _Optional[str] = ..., status: _Optional[_Union[KeyStatus, str]] = ..., pending: _Optional[int] = ..., bytes: _Optional[int] = ..., first_id: _Optional[int] = ..., age: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., failures: _Optional[int] = ..., last_failure: _Optional[str] = ..., worker: _Optional[str] = ..., lease: _Optional[_Union[KeyLease, _Mapping]] = ..., wait: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., priority: _Optional[int] = ..., banned: _Optional[bool] = ..., ban_left: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., state: _Optional[bytes] = ..., tenant: _Optional[str] = ..., limit: _Optional[_Union[Limit, str]] = ...) -> None: ...

class KeyLease(_message.Message):
    __slots__ = ("token", "events", "age", "expires_in")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_IN_FIELD_NUMBER: _ClassVar[int]
    token: int
    events: int
    age: _duration_pb2.Duration
    expires_in: _duration_pb2.Duration
    def __init__(self, token: _Optional[int] = ..., events: _Optional[int] = ..., age: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., expires_in: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class GetKeyRequest(_message.Message):
    __slots__ = ("queue", "key")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    queue: str
    key: str
    def __init__(self, queue: _Optional[str] = ..., key: _Optional[str] = ...) -> None: ...

class GetKeyResponse(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: Key
    def __init__(self, key: _Optional[_Union[Key, _Mapping]] = ...) -> None: ...

class ListKeysRequest(_message.Message):
    __slots__ = ("queue", "status", "order", "page_size", "page_token")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    queue: str
    status: KeyStatus
    order: KeyOrder
    page_size: int
    page_token: str
    def __init__(self, queue: _Optional[str] = ..., status: _Optional[_Union[KeyStatus, str]] = ..., order: _Optional[_Union[KeyOrder, str]] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListKeysResponse(_message.Message):
    __slots__ = ("keys", "next_page_token")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedCompositeFieldContainer[Key]
    next_page_token: str
    def __init__(self, keys: _Optional[_Iterable[_Union[Key, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class ResumeKeyRequest(_message.Message):
    __slots__ = ("queue", "key", "all")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELD_NUMBER: _ClassVar[int]
    queue: str
    key: str
    all: bool
    def __init__(self, queue: _Optional[str] = ..., key: _Optional[str] = ..., all: _Optional[bool] = ...) -> None: ...

class ResumeKeyResponse(_message.Message):
    __slots__ = ("resumed",)
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    resumed: int
    def __init__(self, resumed: _Optional[int] = ...) -> None: ...

class SkipKeyRequest(_message.Message):
    __slots__ = ("queue", "key", "id")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    queue: str
    key: str
    id: int
    def __init__(self, queue: _Optional[str] = ..., key: _Optional[str] = ..., id: _Optional[int] = ...) -> None: ...

class SkipKeyResponse(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class ReplaceEventRequest(_message.Message):
    __slots__ = ("queue", "key", "id", "payload", "type", "headers")
    class HeadersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    queue: str
    key: str
    id: int
    payload: bytes
    type: str
    headers: _containers.ScalarMap[str, str]
    def __init__(self, queue: _Optional[str] = ..., key: _Optional[str] = ..., id: _Optional[int] = ..., payload: _Optional[bytes] = ..., type: _Optional[str] = ..., headers: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ReplaceEventResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PurgeKeyRequest(_message.Message):
    __slots__ = ("queue", "key")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    queue: str
    key: str
    def __init__(self, queue: _Optional[str] = ..., key: _Optional[str] = ...) -> None: ...

class PurgeKeyResponse(_message.Message):
    __slots__ = ("purged",)
    PURGED_FIELD_NUMBER: _ClassVar[int]
    purged: int
    def __init__(self, purged: _Optional[int] = ...) -> None: ...

class BanKeyRequest(_message.Message):
    __slots__ = ("queue", "key", "duration")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    DURATION_FIELD_NUMBER: _ClassVar[int]
    queue: str
    key: str
    duration: _duration_pb2.Duration
    def __init__(self, queue: _Optional[str] = ..., key: _Optional[str] = ..., duration: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class BanKeyResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class UnbanKeyRequest(_message.Message):
    __slots__ = ("queue", "key")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    queue: str
    key: str
    def __init__(self, queue: _Optional[str] = ..., key: _Optional[str] = ...) -> None: ...

class UnbanKeyResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class MoveKeyRequest(_message.Message):
    __slots__ = ("queue", "key", "worker")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    queue: str
    key: str
    worker: str
    def __init__(self, queue: _Optional[str] = ..., key: _Optional[str] = ..., worker: _Optional[str] = ...) -> None: ...

class MoveKeyResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ClearKeyStateRequest(_message.Message):
    __slots__ = ("queue", "key")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    queue: str
    key: str
    def __init__(self, queue: _Optional[str] = ..., key: _Optional[str] = ...) -> None: ...

class ClearKeyStateResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Tenant(_message.Message):
    __slots__ = ("name", "settings", "overridden", "paused", "pending", "keys", "leased_keys", "oldest_age", "delivery_rate", "limit", "wait")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    OVERRIDDEN_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    LEASED_KEYS_FIELD_NUMBER: _ClassVar[int]
    OLDEST_AGE_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_RATE_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    name: str
    settings: _containers.ScalarMap[str, str]
    overridden: _containers.RepeatedScalarFieldContainer[str]
    paused: bool
    pending: int
    keys: int
    leased_keys: int
    oldest_age: _duration_pb2.Duration
    delivery_rate: float
    limit: Limit
    wait: _duration_pb2.Duration
    def __init__(self, name: _Optional[str] = ..., settings: _Optional[_Mapping[str, str]] = ..., overridden: _Optional[_Iterable[str]] = ..., paused: _Optional[bool] = ..., pending: _Optional[int] = ..., keys: _Optional[int] = ..., leased_keys: _Optional[int] = ..., oldest_age: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., delivery_rate: _Optional[float] = ..., limit: _Optional[_Union[Limit, str]] = ..., wait: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class GetTenantRequest(_message.Message):
    __slots__ = ("queue", "tenant")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    queue: str
    tenant: str
    def __init__(self, queue: _Optional[str] = ..., tenant: _Optional[str] = ...) -> None: ...

class GetTenantResponse(_message.Message):
    __slots__ = ("tenant",)
    TENANT_FIELD_NUMBER: _ClassVar[int]
    tenant: Tenant
    def __init__(self, tenant: _Optional[_Union[Tenant, _Mapping]] = ...) -> None: ...

class ListTenantsRequest(_message.Message):
    __slots__ = ("queue", "order", "tracked_only", "page_size", "page_token")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    TRACKED_ONLY_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    queue: str
    order: TenantOrder
    tracked_only: bool
    page_size: int
    page_token: str
    def __init__(self, queue: _Optional[str] = ..., order: _Optional[_Union[TenantOrder, str]] = ..., tracked_only: _Optional[bool] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListTenantsResponse(_message.Message):
    __slots__ = ("tenants", "next_page_token")
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    tenants: _containers.RepeatedCompositeFieldContainer[Tenant]
    next_page_token: str
    def __init__(self, tenants: _Optional[_Iterable[_Union[Tenant, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class UpdateTenantRequest(_message.Message):
    __slots__ = ("queue", "tenant", "settings")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    queue: str
    tenant: str
    settings: _containers.ScalarMap[str, str]
    def __init__(self, queue: _Optional[str] = ..., tenant: _Optional[str] = ..., settings: _Optional[_Mapping[str, str]] = ...) -> None: ...

class UpdateTenantResponse(_message.Message):
    __slots__ = ("tenant",)
    TENANT_FIELD_NUMBER: _ClassVar[int]
    tenant: Tenant
    def __init__(self, tenant: _Optional[_Union[Tenant, _Mapping]] = ...) -> None: ...

class PauseTenantRequest(_message.Message):
    __slots__ = ("queue", "tenant")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    queue: str
    tenant: str
    def __init__(self, queue: _Optional[str] = ..., tenant: _Optional[str] = ...) -> None: ...

class PauseTenantResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResumeTenantRequest(_message.Message):
    __slots__ = ("queue", "tenant")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    queue: str
    tenant: str
    def __init__(self, queue: _Optional[str] = ..., tenant: _Optional[str] = ...) -> None: ...

class ResumeTenantResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StoredTimer(_message.Message):
    __slots__ = ("key", "name", "id", "due_time", "bytes")
    KEY_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    DUE_TIME_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    key: str
    name: str
    id: int
    due_time: _timestamp_pb2.Timestamp
    bytes: int
    def __init__(self, key: _Optional[str] = ..., name: _Optional[str] = ..., id: _Optional[int] = ..., due_time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., bytes: _Optional[int] = ...) -> None: ...

class ListTimersRequest(_message.Message):
    __slots__ = ("queue", "key", "page_size", "page_token")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    queue: str
    key: str
    page_size: int
    page_token: str
    def __init__(self, queue: _Optional[str] = ..., key: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListTimersResponse(_message.Message):
    __slots__ = ("timers", "next_page_token")
    TIMERS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    timers: _containers.RepeatedCompositeFieldContainer[StoredTimer]
    next_page_token: str
    def __init__(self, timers: _Optional[_Iterable[_Union[StoredTimer, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class Schedule(_message.Message):
    __slots__ = ("name", "cron", "time_zone", "key", "payload", "type", "next_time")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CRON_FIELD_NUMBER: _ClassVar[int]
    TIME_ZONE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    NEXT_TIME_FIELD_NUMBER: _ClassVar[int]
    name: str
    cron: str
    time_zone: str
    key: str
    payload: bytes
    type: str
    next_time: _timestamp_pb2.Timestamp
    def __init__(self, name: _Optional[str] = ..., cron: _Optional[str] = ..., time_zone: _Optional[str] = ..., key: _Optional[str] = ..., payload: _Optional[bytes] = ..., type: _Optional[str] = ..., next_time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class CreateScheduleRequest(_message.Message):
    __slots__ = ("queue", "schedule")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    queue: str
    schedule: Schedule
    def __init__(self, queue: _Optional[str] = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ...) -> None: ...

class CreateScheduleResponse(_message.Message):
    __slots__ = ("schedule",)
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    schedule: Schedule
    def __init__(self, schedule: _Optional[_Union[Schedule, _Mapping]] = ...) -> None: ...

class ListSchedulesRequest(_message.Message):
    __slots__ = ("queue", "name", "page_size", "page_token")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    queue: str
    name: str
    page_size: int
    page_token: str
    def __init__(self, queue: _Optional[str] = ..., name: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListSchedulesResponse(_message.Message):
    __slots__ = ("schedules", "next_page_token")
    SCHEDULES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    schedules: _containers.RepeatedCompositeFieldContainer[Schedule]
    next_page_token: str
    def __init__(self, schedules: _Optional[_Iterable[_Union[Schedule, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DeleteScheduleRequest(_message.Message):
    __slots__ = ("queue", "name")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    queue: str
    name: str
    def __init__(self, queue: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class DeleteScheduleResponse(_message.Message):
    __slots__ = ("deleted",)
    DELETED_FIELD_NUMBER: _ClassVar[int]
    deleted: bool
    def __init__(self, deleted: _Optional[bool] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("key", "worker", "status", "pending")
    KEY_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    key: str
    worker: str
    status: KeyStatus
    pending: int
    def __init__(self, key: _Optional[str] = ..., worker: _Optional[str] = ..., status: _Optional[_Union[KeyStatus, str]] = ..., pending: _Optional[int] = ...) -> None: ...

class ListAssignmentsRequest(_message.Message):
    __slots__ = ("queue", "worker", "key", "page_size", "page_token")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    queue: str
    worker: str
    key: str
    page_size: int
    page_token: str
    def __init__(self, queue: _Optional[str] = ..., worker: _Optional[str] = ..., key: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListAssignmentsResponse(_message.Message):
    __slots__ = ("assignments", "next_page_token")
    ASSIGNMENTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    assignments: _containers.RepeatedCompositeFieldContainer[Assignment]
    next_page_token: str
    def __init__(self, assignments: _Optional[_Iterable[_Union[Assignment, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class Worker(_message.Message):
    __slots__ = ("name", "status", "streaming", "concurrency", "min_priority", "inbox", "inbox_capacity", "leased_keys", "assigned_keys", "acked", "pace", "age")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    STREAMING_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    MIN_PRIORITY_FIELD_NUMBER: _ClassVar[int]
    INBOX_FIELD_NUMBER: _ClassVar[int]
    INBOX_CAPACITY_FIELD_NUMBER: _ClassVar[int]
    LEASED_KEYS_FIELD_NUMBER: _ClassVar[int]
    ASSIGNED_KEYS_FIELD_NUMBER: _ClassVar[int]
    ACKED_FIELD_NUMBER: _ClassVar[int]
    PACE_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    name: str
    status: WorkerStatus
    streaming: bool
    concurrency: int
    min_priority: int
    inbox: int
    inbox_capacity: int
    leased_keys: int
    assigned_keys: int
    acked: int
    pace: float
    age: _duration_pb2.Duration
    def __init__(self, name: _Optional[str] = ..., status: _Optional[_Union[WorkerStatus, str]] = ..., streaming: _Optional[bool] = ..., concurrency: _Optional[int] = ..., min_priority: _Optional[int] = ..., inbox: _Optional[int] = ..., inbox_capacity: _Optional[int] = ..., leased_keys: _Optional[int] = ..., assigned_keys: _Optional[int] = ..., acked: _Optional[int] = ..., pace: _Optional[float] = ..., age: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class ListWorkersRequest(_message.Message):
    __slots__ = ("queue", "page_size", "page_token")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    queue: str
    page_size: int
    page_token: str
    def __init__(self, queue: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListWorkersResponse(_message.Message):
    __slots__ = ("workers", "next_page_token")
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[Worker]
    next_page_token: str
    def __init__(self, workers: _Optional[_Iterable[_Union[Worker, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DrainWorkerRequest(_message.Message):
    __slots__ = ("queue", "worker")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    queue: str
    worker: str
    def __init__(self, queue: _Optional[str] = ..., worker: _Optional[str] = ...) -> None: ...

class DrainWorkerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class EvictWorkerRequest(_message.Message):
    __slots__ = ("queue", "worker")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    queue: str
    worker: str
    def __init__(self, queue: _Optional[str] = ..., worker: _Optional[str] = ...) -> None: ...

class EvictWorkerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DeadLetter(_message.Message):
    __slots__ = ("key", "id", "attempts", "reason", "dead_time", "bytes")
    KEY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DEAD_TIME_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    key: str
    id: int
    attempts: int
    reason: str
    dead_time: _timestamp_pb2.Timestamp
    bytes: int
    def __init__(self, key: _Optional[str] = ..., id: _Optional[int] = ..., attempts: _Optional[int] = ..., reason: _Optional[str] = ..., dead_time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., bytes: _Optional[int] = ...) -> None: ...

class ListDeadLettersRequest(_message.Message):
    __slots__ = ("queue", "key", "page_size", "page_token")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    queue: str
    key: str
    page_size: int
    page_token: str
    def __init__(self, queue: _Optional[str] = ..., key: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListDeadLettersResponse(_message.Message):
    __slots__ = ("dead_letters", "next_page_token")
    DEAD_LETTERS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    dead_letters: _containers.RepeatedCompositeFieldContainer[DeadLetter]
    next_page_token: str
    def __init__(self, dead_letters: _Optional[_Iterable[_Union[DeadLetter, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class GetDeadLetterRequest(_message.Message):
    __slots__ = ("queue", "id")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    queue: str
    id: int
    def __init__(self, queue: _Optional[str] = ..., id: _Optional[int] = ...) -> None: ...

class GetDeadLetterResponse(_message.Message):
    __slots__ = ("dead_letter", "event")
    DEAD_LETTER_FIELD_NUMBER: _ClassVar[int]
    EVENT_FIELD_NUMBER: _ClassVar[int]
    dead_letter: DeadLetter
    event: StoredEvent
    def __init__(self, dead_letter: _Optional[_Union[DeadLetter, _Mapping]] = ..., event: _Optional[_Union[StoredEvent, _Mapping]] = ...) -> None: ...

class DeadLetterSelection(_message.Message):
    __slots__ = ("id", "key", "all")
    ID_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELD_NUMBER: _ClassVar[int]
    id: int
    key: str
    all: bool
    def __init__(self, id: _Optional[int] = ..., key: _Optional[str] = ..., all: _Optional[bool] = ...) -> None: ...

class RedriveDeadLettersRequest(_message.Message):
    __slots__ = ("queue", "selection")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    queue: str
    selection: DeadLetterSelection
    def __init__(self, queue: _Optional[str] = ..., selection: _Optional[_Union[DeadLetterSelection, _Mapping]] = ...) -> None: ...

class RedriveDeadLettersResponse(_message.Message):
    __slots__ = ("redriven",)
    REDRIVEN_FIELD_NUMBER: _ClassVar[int]
    redriven: int
    def __init__(self, redriven: _Optional[int] = ...) -> None: ...

class PurgeDeadLettersRequest(_message.Message):
    __slots__ = ("queue", "selection")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    queue: str
    selection: DeadLetterSelection
    def __init__(self, queue: _Optional[str] = ..., selection: _Optional[_Union[DeadLetterSelection, _Mapping]] = ...) -> None: ...

class PurgeDeadLettersResponse(_message.Message):
    __slots__ = ("purged",)
    PURGED_FIELD_NUMBER: _ClassVar[int]
    purged: int
    def __init__(self, purged: _Optional[int] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("name", "offset", "shard", "shards")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    offset: int
    shard: int
    shards: int
    def __init__(self, name: _Optional[str] = ..., offset: _Optional[int] = ..., shard: _Optional[int] = ..., shards: _Optional[int] = ...) -> None: ...

class ListSourcesRequest(_message.Message):
    __slots__ = ("queue", "prefix", "page_size", "page_token")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    queue: str
    prefix: str
    page_size: int
    page_token: str
    def __init__(self, queue: _Optional[str] = ..., prefix: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListSourcesResponse(_message.Message):
    __slots__ = ("sources", "next_page_token")
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    sources: _containers.RepeatedCompositeFieldContainer[Source]
    next_page_token: str
    def __init__(self, sources: _Optional[_Iterable[_Union[Source, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...
