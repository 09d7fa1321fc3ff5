"""The SDK's one error type, and how a gRPC status becomes one."""

import enum
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from google.rpc.status_pb2 import Status

from ._proto import error_pb2


class ErrorKind(enum.Enum):
    """The cause of an `Error`. Later versions may add kinds."""

    INVALID = "invalid"
    QUEUE_NOT_FOUND = "queue_not_found"
    QUEUE_EXISTS = "queue_exists"
    QUEUE_FULL = "queue_full"
    KEY_FULL = "key_full"
    KEY_BANNED = "key_banned"
    BEHIND_REFUSED = "behind_refused"
    OUT_OF_SEQUENCE = "out_of_sequence"
    SERVER_FULL = "server_full"
    UNAVAILABLE = "unavailable"
    NOT_FOUND = "not_found"
    EVICTED = "evicted"
    DAMAGED = "damaged"
    UNAUTHENTICATED = "unauthenticated"
    FORBIDDEN = "forbidden"
    CONFIG = "config"
    TIMED_OUT = "timed_out"
    CLOSED = "closed"
    OTHER = "other"


_OUTAGES = {ErrorKind.UNAVAILABLE, ErrorKind.TIMED_OUT}
_PASSING = _OUTAGES | {
    ErrorKind.QUEUE_FULL,
    ErrorKind.KEY_FULL,
    ErrorKind.SERVER_FULL,
    ErrorKind.EVICTED,
}

# For a status without Keylane's details: from gRPC itself, or from a proxy. Whatever may have
# struck in the middle of a call counts as an outage, which claims nothing about what was stored.
_GUESSES = {
    grpc.StatusCode.INVALID_ARGUMENT: ErrorKind.INVALID,
    grpc.StatusCode.OUT_OF_RANGE: ErrorKind.INVALID,
    grpc.StatusCode.UNAUTHENTICATED: ErrorKind.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED: ErrorKind.FORBIDDEN,
    grpc.StatusCode.DEADLINE_EXCEEDED: ErrorKind.TIMED_OUT,
    grpc.StatusCode.UNIMPLEMENTED: ErrorKind.OTHER,
}


class Error(Exception):
    """What happened, to what, and what to do about it.

    `retry_after` is how many seconds the server asks to wait. `fate_unknown` says that the event
    or change may have been stored all the same; if it is false, it was not.
    """

    def __init__(
        self,
        kind: ErrorKind,
        message: str,
        retry_after: float | None = None,
        fate_unknown: bool = False,
    ) -> None:
        super().__init__(kind, message, retry_after, fate_unknown)
        self.kind = kind
        self.message = message
        self.retry_after = retry_after
        self.fate_unknown = fate_unknown

    @property
    def is_retryable(self) -> bool:
        """Whether the same call may succeed later. Look at `fate_unknown` first."""
        return self.retry_after is not None or self.kind in _PASSING

    def __str__(self) -> str:
        return self.message + (" (it may or may not have been stored)" if self.fate_unknown else "")


def is_outage(error: Error) -> bool:
    """Whether a call that ended with this went unanswered, as opposed to being refused."""
    return error.kind in _OUTAGES


def with_fate(error: Error, *, unknown: bool) -> Error:
    """A copy, which also keeps one error's traceback from growing each time that it is raised."""
    return Error(error.kind, error.message, error.retry_after, unknown)


def from_refusal(refusal: error_pb2.Error) -> Error:
    """The error of one event of a push."""
    code = error_pb2.DESCRIPTOR.enum_types_by_name["ErrorCode"].values_by_number.get(refusal.code)
    kind = _kind(code.name.removeprefix("ERROR_CODE_") if code else "")
    wait = refusal.retry_after.ToNanoseconds() / 1e9 if refusal.HasField("retry_after") else None
    return Error(kind, refusal.message, wait)


def from_status(failure: grpc.RpcError, address: str) -> Error:
    """The error that a call to `address` ended with."""
    info, retry, wait = ErrorInfo(), RetryInfo(), None
    metadata: Any = failure.trailing_metadata()
    for name, value in metadata or ():
        if name == "grpc-status-details-bin" and isinstance(value, bytes):
            try:
                for detail in Status.FromString(value).details:
                    if not detail.Unpack(info) and detail.Unpack(retry):
                        wait = retry.retry_delay.ToNanoseconds() / 1e9
            except DecodeError:
                break
    if info.domain == "keylane":
        return Error(_kind(info.reason), failure.details() or "", wait)
    message = f"the call to {address} ended with {failure.code().name} ({failure.details()})"
    if failure.code() is grpc.StatusCode.UNAVAILABLE:
        message += ": check that Keylane runs there, and that the TLS settings match"
    return Error(_GUESSES.get(failure.code(), ErrorKind.UNAVAILABLE), message, wait)


def _kind(name: str) -> ErrorKind:
    return ErrorKind.__members__.get(name, ErrorKind.OTHER)
