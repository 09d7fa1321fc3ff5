# Written by generate.py from proto/keylane/v1/error.proto. Do not edit.
# ruff: noqa
# fmt: off
import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ErrorCode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ERROR_CODE_UNSPECIFIED: _ClassVar[ErrorCode]
    ERROR_CODE_INVALID: _ClassVar[ErrorCode]
    ERROR_CODE_QUEUE_NOT_FOUND: _ClassVar[ErrorCode]
    ERROR_CODE_QUEUE_EXISTS: _ClassVar[ErrorCode]
    ERROR_CODE_QUEUE_FULL: _ClassVar[ErrorCode]
    ERROR_CODE_KEY_FULL: _ClassVar[ErrorCode]
    ERROR_CODE_KEY_BANNED: _ClassVar[ErrorCode]
    ERROR_CODE_BEHIND_REFUSED: _ClassVar[ErrorCode]
    ERROR_CODE_OUT_OF_SEQUENCE: _ClassVar[ErrorCode]
    ERROR_CODE_SERVER_FULL: _ClassVar[ErrorCode]
    ERROR_CODE_UNAVAILABLE: _ClassVar[ErrorCode]
    ERROR_CODE_NOT_FOUND: _ClassVar[ErrorCode]
    ERROR_CODE_EVICTED: _ClassVar[ErrorCode]
    ERROR_CODE_DAMAGED: _ClassVar[ErrorCode]
    ERROR_CODE_UNAUTHENTICATED: _ClassVar[ErrorCode]
    ERROR_CODE_FORBIDDEN: _ClassVar[ErrorCode]
ERROR_CODE_UNSPECIFIED: ErrorCode
ERROR_CODE_INVALID: ErrorCode
ERROR_CODE_QUEUE_NOT_FOUND: ErrorCode
ERROR_CODE_QUEUE_EXISTS: ErrorCode
ERROR_CODE_QUEUE_FULL: ErrorCode
ERROR_CODE_KEY_FULL: ErrorCode
ERROR_CODE_KEY_BANNED: ErrorCode
ERROR_CODE_BEHIND_REFUSED: ErrorCode
ERROR_CODE_OUT_OF_SEQUENCE: ErrorCode
ERROR_CODE_SERVER_FULL: ErrorCode
ERROR_CODE_UNAVAILABLE: ErrorCode
ERROR_CODE_NOT_FOUND: ErrorCode
ERROR_CODE_EVICTED: ErrorCode
ERROR_CODE_DAMAGED: ErrorCode
ERROR_CODE_UNAUTHENTICATED: ErrorCode
ERROR_CODE_FORBIDDEN: ErrorCode

class Error(_message.Message):
    __slots__ = ("code", "message", "retry_after")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_FIELD_NUMBER: _ClassVar[int]
    code: ErrorCode
    message: str
    retry_after: _duration_pb2.Duration
    def __init__(self, code: _Optional[_Union[ErrorCode, str]] = ..., message: _Optional[str] = ..., retry_after: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...
