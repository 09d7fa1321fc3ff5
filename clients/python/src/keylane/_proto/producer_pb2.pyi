# Written by generate.py from proto/keylane/v1/producer.proto. Do not edit.
# ruff: noqa
# fmt: off
import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from . import error_pb2 as _error_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Acks(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACKS_UNSPECIFIED: _ClassVar[Acks]
    ACKS_NONE: _ClassVar[Acks]
    ACKS_LEADER: _ClassVar[Acks]
    ACKS_QUORUM: _ClassVar[Acks]
    ACKS_ALL: _ClassVar[Acks]
ACKS_UNSPECIFIED: Acks
ACKS_NONE: Acks
ACKS_LEADER: Acks
ACKS_QUORUM: Acks
ACKS_ALL: Acks

class Event(_message.Message):
    __slots__ = ("key", "payload", "type", "headers", "dedup_id", "delay", "position", "dead_reason", "timer")
    class HeadersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    DEDUP_ID_FIELD_NUMBER: _ClassVar[int]
    DELAY_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    DEAD_REASON_FIELD_NUMBER: _ClassVar[int]
    TIMER_FIELD_NUMBER: _ClassVar[int]
    key: str
    payload: bytes
    type: str
    headers: _containers.ScalarMap[str, str]
    dedup_id: str
    delay: _duration_pb2.Duration
    position: SourcePosition
    dead_reason: str
    timer: Timer
    def __init__(self, key: _Optional[str] = ..., payload: _Optional[bytes] = ..., type: _Optional[str] = ..., headers: _Optional[_Mapping[str, str]] = ..., dedup_id: _Optional[str] = ..., delay: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., position: _Optional[_Union[SourcePosition, _Mapping]] = ..., dead_reason: _Optional[str] = ..., timer: _Optional[_Union[Timer, _Mapping]] = ...) -> None: ...

class Timer(_message.Message):
    __slots__ = ("name", "after", "at")
    NAME_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    name: str
    after: _duration_pb2.Duration
    at: _timestamp_pb2.Timestamp
    def __init__(self, name: _Optional[str] = ..., after: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class SourcePosition(_message.Message):
    __slots__ = ("source", "offset")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    source: str
    offset: int
    def __init__(self, source: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class BatchNumber(_message.Message):
    __slots__ = ("producer_id", "sequence", "seen")
    PRODUCER_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    producer_id: bytes
    sequence: int
    seen: int
    def __init__(self, producer_id: _Optional[bytes] = ..., sequence: _Optional[int] = ..., seen: _Optional[int] = ...) -> None: ...

class PushRequest(_message.Message):
    __slots__ = ("queue", "events", "acks", "batch")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    ACKS_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    queue: str
    events: _containers.RepeatedCompositeFieldContainer[Event]
    acks: Acks
    batch: BatchNumber
    def __init__(self, queue: _Optional[str] = ..., events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ..., acks: _Optional[_Union[Acks, str]] = ..., batch: _Optional[_Union[BatchNumber, _Mapping]] = ...) -> None: ...

class PushResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[PushResult]
    def __init__(self, results: _Optional[_Iterable[_Union[PushResult, _Mapping]]] = ...) -> None: ...

class PushResult(_message.Message):
    __slots__ = ("id", "duplicate", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    DUPLICATE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    duplicate: bool
    error: _error_pb2.Error
    def __init__(self, id: _Optional[int] = ..., duplicate: _Optional[bool] = ..., error: _Optional[_Union[_error_pb2.Error, _Mapping]] = ...) -> None: ...

class PushStreamRequest(_message.Message):
    __slots__ = ("queue", "events", "acks", "batch", "shard")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    ACKS_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    queue: str
    events: _containers.RepeatedCompositeFieldContainer[Event]
    acks: Acks
    batch: BatchNumber
    shard: ShardChoice
    def __init__(self, queue: _Optional[str] = ..., events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ..., acks: _Optional[_Union[Acks, str]] = ..., batch: _Optional[_Union[BatchNumber, _Mapping]] = ..., shard: _Optional[_Union[ShardChoice, _Mapping]] = ...) -> None: ...

class ShardChoice(_message.Message):
    __slots__ = ("index", "count")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    index: int
    count: int
    def __init__(self, index: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class PushStreamResponse(_message.Message):
    __slots__ = ("sequence", "first_id", "exceptions", "credit", "id_step")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    FIRST_ID_FIELD_NUMBER: _ClassVar[int]
    EXCEPTIONS_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    ID_STEP_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    first_id: int
    exceptions: _containers.RepeatedCompositeFieldContainer[PushException]
    credit: int
    id_step: int
    def __init__(self, sequence: _Optional[int] = ..., first_id: _Optional[int] = ..., exceptions: _Optional[_Iterable[_Union[PushException, _Mapping]]] = ..., credit: _Optional[int] = ..., id_step: _Optional[int] = ...) -> None: ...

class PushException(_message.Message):
    __slots__ = ("position", "result")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    position: int
    result: PushResult
    def __init__(self, position: _Optional[int] = ..., result: _Optional[_Union[PushResult, _Mapping]] = ...) -> None: ...

class CancelTimerRequest(_message.Message):
    __slots__ = ("queue", "key", "name")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    queue: str
    key: str
    name: str
    def __init__(self, queue: _Optional[str] = ..., key: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class CancelTimerResponse(_message.Message):
    __slots__ = ("cancelled",)
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    cancelled: bool
    def __init__(self, cancelled: _Optional[bool] = ...) -> None: ...
