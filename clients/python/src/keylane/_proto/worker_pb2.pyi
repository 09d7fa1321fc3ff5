# Written by generate.py from proto/keylane/v1/worker.proto. Do not edit.
# ruff: noqa
# fmt: off
import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from . import producer_pb2 as _producer_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DelayScope(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DELAY_SCOPE_UNSPECIFIED: _ClassVar[DelayScope]
    DELAY_SCOPE_TENANT: _ClassVar[DelayScope]
    DELAY_SCOPE_QUEUE: _ClassVar[DelayScope]
DELAY_SCOPE_UNSPECIFIED: DelayScope
DELAY_SCOPE_TENANT: DelayScope
DELAY_SCOPE_QUEUE: DelayScope

class Lease(_message.Message):
    __slots__ = ("key", "token", "ttl", "state", "events", "follows_id", "keep_running", "returning")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_ID_FIELD_NUMBER: _ClassVar[int]
    KEEP_RUNNING_FIELD_NUMBER: _ClassVar[int]
    RETURNING_FIELD_NUMBER: _ClassVar[int]
    key: str
    token: int
    ttl: _duration_pb2.Duration
    state: bytes
    events: _containers.RepeatedCompositeFieldContainer[LeasedEvent]
    follows_id: int
    keep_running: bool
    returning: bool
    def __init__(self, key: _Optional[str] = ..., token: _Optional[int] = ..., ttl: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., state: _Optional[bytes] = ..., events: _Optional[_Iterable[_Union[LeasedEvent, _Mapping]]] = ..., follows_id: _Optional[int] = ..., keep_running: _Optional[bool] = ..., returning: _Optional[bool] = ...) -> None: ...

class LeasedEvent(_message.Message):
    __slots__ = ("id", "payload", "type", "headers", "attempt", "push_time", "dedup_id", "redelivered")
    class HeadersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    PUSH_TIME_FIELD_NUMBER: _ClassVar[int]
    DEDUP_ID_FIELD_NUMBER: _ClassVar[int]
    REDELIVERED_FIELD_NUMBER: _ClassVar[int]
    id: int
    payload: bytes
    type: str
    headers: _containers.ScalarMap[str, str]
    attempt: int
    push_time: _timestamp_pb2.Timestamp
    dedup_id: str
    redelivered: bool
    def __init__(self, id: _Optional[int] = ..., payload: _Optional[bytes] = ..., type: _Optional[str] = ..., headers: _Optional[_Mapping[str, str]] = ..., attempt: _Optional[int] = ..., push_time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., dedup_id: _Optional[str] = ..., redelivered: _Optional[bool] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("queue", "worker", "max_keys", "max_events_per_key", "wait", "min_priority")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    MAX_KEYS_FIELD_NUMBER: _ClassVar[int]
    MAX_EVENTS_PER_KEY_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    MIN_PRIORITY_FIELD_NUMBER: _ClassVar[int]
    queue: str
    worker: str
    max_keys: int
    max_events_per_key: int
    wait: _duration_pb2.Duration
    min_priority: int
    def __init__(self, queue: _Optional[str] = ..., worker: _Optional[str] = ..., max_keys: _Optional[int] = ..., max_events_per_key: _Optional[int] = ..., wait: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., min_priority: _Optional[int] = ...) -> None: ...

class PullResponse(_message.Message):
    __slots__ = ("leases",)
    LEASES_FIELD_NUMBER: _ClassVar[int]
    leases: _containers.RepeatedCompositeFieldContainer[Lease]
    def __init__(self, leases: _Optional[_Iterable[_Union[Lease, _Mapping]]] = ...) -> None: ...

class Ack(_message.Message):
    __slots__ = ("key", "token", "through_id", "state", "cancel_timers", "emit")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    THROUGH_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    CANCEL_TIMERS_FIELD_NUMBER: _ClassVar[int]
    EMIT_FIELD_NUMBER: _ClassVar[int]
    key: str
    token: int
    through_id: int
    state: bytes
    cancel_timers: _containers.RepeatedScalarFieldContainer[str]
    emit: _containers.RepeatedCompositeFieldContainer[Emit]
    def __init__(self, key: _Optional[str] = ..., token: _Optional[int] = ..., through_id: _Optional[int] = ..., state: _Optional[bytes] = ..., cancel_timers: _Optional[_Iterable[str]] = ..., emit: _Optional[_Iterable[_Union[Emit, _Mapping]]] = ...) -> None: ...

class Emit(_message.Message):
    __slots__ = ("queue", "event")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    EVENT_FIELD_NUMBER: _ClassVar[int]
    queue: str
    event: _producer_pb2.Event
    def __init__(self, queue: _Optional[str] = ..., event: _Optional[_Union[_producer_pb2.Event, _Mapping]] = ...) -> None: ...

class Nack(_message.Message):
    __slots__ = ("key", "token", "id", "delay", "reason", "no_retry", "shared")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    DELAY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    NO_RETRY_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    key: str
    token: int
    id: int
    delay: _duration_pb2.Duration
    reason: str
    no_retry: bool
    shared: bool
    def __init__(self, key: _Optional[str] = ..., token: _Optional[int] = ..., id: _Optional[int] = ..., delay: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., reason: _Optional[str] = ..., no_retry: _Optional[bool] = ..., shared: _Optional[bool] = ...) -> None: ...

class Renewal(_message.Message):
    __slots__ = ("key", "token")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    key: str
    token: int
    def __init__(self, key: _Optional[str] = ..., token: _Optional[int] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("key", "token", "delay", "unstarted", "scope")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    DELAY_FIELD_NUMBER: _ClassVar[int]
    UNSTARTED_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    key: str
    token: int
    delay: _duration_pb2.Duration
    unstarted: bool
    scope: DelayScope
    def __init__(self, key: _Optional[str] = ..., token: _Optional[int] = ..., delay: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., unstarted: _Optional[bool] = ..., scope: _Optional[_Union[DelayScope, str]] = ...) -> None: ...

class AckRequest(_message.Message):
    __slots__ = ("queue", "acks")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    ACKS_FIELD_NUMBER: _ClassVar[int]
    queue: str
    acks: _containers.RepeatedCompositeFieldContainer[Ack]
    def __init__(self, queue: _Optional[str] = ..., acks: _Optional[_Iterable[_Union[Ack, _Mapping]]] = ...) -> None: ...

class AckResponse(_message.Message):
    __slots__ = ("stale",)
    STALE_FIELD_NUMBER: _ClassVar[int]
    stale: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, stale: _Optional[_Iterable[int]] = ...) -> None: ...

class NackRequest(_message.Message):
    __slots__ = ("queue", "nacks")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    NACKS_FIELD_NUMBER: _ClassVar[int]
    queue: str
    nacks: _containers.RepeatedCompositeFieldContainer[Nack]
    def __init__(self, queue: _Optional[str] = ..., nacks: _Optional[_Iterable[_Union[Nack, _Mapping]]] = ...) -> None: ...

class NackResponse(_message.Message):
    __slots__ = ("stale",)
    STALE_FIELD_NUMBER: _ClassVar[int]
    stale: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, stale: _Optional[_Iterable[int]] = ...) -> None: ...

class RenewRequest(_message.Message):
    __slots__ = ("queue", "leases")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    queue: str
    leases: _containers.RepeatedCompositeFieldContainer[Renewal]
    def __init__(self, queue: _Optional[str] = ..., leases: _Optional[_Iterable[_Union[Renewal, _Mapping]]] = ...) -> None: ...

class RenewResponse(_message.Message):
    __slots__ = ("stale",)
    STALE_FIELD_NUMBER: _ClassVar[int]
    stale: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, stale: _Optional[_Iterable[int]] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("queue", "leases")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    queue: str
    leases: _containers.RepeatedCompositeFieldContainer[Release]
    def __init__(self, queue: _Optional[str] = ..., leases: _Optional[_Iterable[_Union[Release, _Mapping]]] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ("stale",)
    STALE_FIELD_NUMBER: _ClassVar[int]
    stale: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, stale: _Optional[_Iterable[int]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("queue", "worker", "concurrency", "max_inbox", "min_priority", "resume", "batch")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    MAX_INBOX_FIELD_NUMBER: _ClassVar[int]
    MIN_PRIORITY_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    queue: str
    worker: str
    concurrency: int
    max_inbox: int
    min_priority: int
    resume: Resume
    batch: BatchSize
    def __init__(self, queue: _Optional[str] = ..., worker: _Optional[str] = ..., concurrency: _Optional[int] = ..., max_inbox: _Optional[int] = ..., min_priority: _Optional[int] = ..., resume: _Optional[_Union[Resume, _Mapping]] = ..., batch: _Optional[_Union[BatchSize, _Mapping]] = ...) -> None: ...

class Resume(_message.Message):
    __slots__ = ("worker_id", "stream", "leases")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    worker_id: bytes
    stream: int
    leases: _containers.RepeatedCompositeFieldContainer[HeldLease]
    def __init__(self, worker_id: _Optional[bytes] = ..., stream: _Optional[int] = ..., leases: _Optional[_Iterable[_Union[HeldLease, _Mapping]]] = ...) -> None: ...

class HeldLease(_message.Message):
    __slots__ = ("key", "token", "ids", "attempt")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    key: str
    token: int
    ids: _containers.RepeatedScalarFieldContainer[int]
    attempt: int
    def __init__(self, key: _Optional[str] = ..., token: _Optional[int] = ..., ids: _Optional[_Iterable[int]] = ..., attempt: _Optional[int] = ...) -> None: ...

class BatchSize(_message.Message):
    __slots__ = ("events", "keys")
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    events: int
    keys: int
    def __init__(self, events: _Optional[int] = ..., keys: _Optional[int] = ...) -> None: ...

class WorkRequest(_message.Message):
    __slots__ = ("hello", "sequence", "acks", "nacks", "releases", "renewals", "drain")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ACKS_FIELD_NUMBER: _ClassVar[int]
    NACKS_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    RENEWALS_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    sequence: int
    acks: _containers.RepeatedCompositeFieldContainer[Ack]
    nacks: _containers.RepeatedCompositeFieldContainer[Nack]
    releases: _containers.RepeatedCompositeFieldContainer[Release]
    renewals: _containers.RepeatedCompositeFieldContainer[Renewal]
    drain: bool
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., sequence: _Optional[int] = ..., acks: _Optional[_Iterable[_Union[Ack, _Mapping]]] = ..., nacks: _Optional[_Iterable[_Union[Nack, _Mapping]]] = ..., releases: _Optional[_Iterable[_Union[Release, _Mapping]]] = ..., renewals: _Optional[_Iterable[_Union[Renewal, _Mapping]]] = ..., drain: _Optional[bool] = ...) -> None: ...

class WorkResponse(_message.Message):
    __slots__ = ("leases", "lost", "recalled", "confirmed", "drain", "grace", "confirmed_by_shard")
    LEASES_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    RECALLED_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    GRACE_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_BY_SHARD_FIELD_NUMBER: _ClassVar[int]
    leases: _containers.RepeatedCompositeFieldContainer[Lease]
    lost: _containers.RepeatedScalarFieldContainer[int]
    recalled: _containers.RepeatedScalarFieldContainer[int]
    confirmed: int
    drain: bool
    grace: _duration_pb2.Duration
    confirmed_by_shard: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, leases: _Optional[_Iterable[_Union[Lease, _Mapping]]] = ..., lost: _Optional[_Iterable[int]] = ..., recalled: _Optional[_Iterable[int]] = ..., confirmed: _Optional[int] = ..., drain: _Optional[bool] = ..., grace: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., confirmed_by_shard: _Optional[_Iterable[int]] = ...) -> None: ...
