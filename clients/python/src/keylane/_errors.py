"""The SDK's one error type, and its conversion from the server's statuses and refusals."""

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
_TRANSIENT = _OUTAGES | {
    ErrorKind.QUEUE_FULL,
    ErrorKind.KEY_FULL,
    ErrorKind.SERVER_FULL,
    ErrorKind.EVICTED,
}

# The kinds for a status that has no details from Keylane, because gRPC or a proxy made it. Any
# other code may have interrupted a call, so it counts as an outage: the call's effect is unknown.
_KINDS_BY_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: ErrorKind.INVALID,
    grpc.StatusCode.OUT_OF_RANGE: ErrorKind.INVALID,
    grpc.StatusCode.UNAUTHENTICATED: ErrorKind.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED: ErrorKind.FORBIDDEN,
    grpc.StatusCode.DEADLINE_EXCEEDED: ErrorKind.TIMED_OUT,
    grpc.StatusCode.UNIMPLEMENTED: ErrorKind.OTHER,
}


class Error(Exception):
    """A failure of a Keylane call or of an event.

    `retry_after` is how many seconds the server asks you to wait. If `fate_unknown` is true, the
    event or change may have been stored despite the error. If it is false, it was not stored.
    """

    # Tracebacks show this, so it is the name by which users catch it.
    __module__ = "keylane"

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
        """Whether the same call may succeed later. Check `fate_unknown` before you repeat it."""
        return self.retry_after is not None or self.kind in _TRANSIENT

    def __str__(self) -> str:
        return self.message + (" (it may or may not have been stored)" if self.fate_unknown else "")


def is_outage(error: Error) -> bool:
    """Whether the call went unanswered, as opposed to being refused."""
    return error.kind in _OUTAGES


def is_network_failure(error: Error) -> bool:
    """Whether an outage came from the network or a proxy. Keylane's own carry a `retry_after`."""
    return error.retry_after is None


def with_fate(error: Error, *, unknown: bool) -> Error:
    """Returns a copy with this `fate_unknown`. Raising copies also keeps tracebacks short."""
    return Error(error.kind, error.message, error.retry_after, unknown)


def from_refusal(refusal: error_pb2.Error) -> Error:
    """Converts the server's refusal of one event."""
    code = error_pb2.DESCRIPTOR.enum_types_by_name["ErrorCode"].values_by_number.get(refusal.code)
    kind = _kind(code.name.removeprefix("ERROR_CODE_") if code else "")
    wait = refusal.retry_after.ToNanoseconds() / 1e9 if refusal.HasField("retry_after") else None
    return Error(kind, refusal.message, wait)


def from_status(failure: grpc.RpcError, address: str) -> Error:
    """Converts the status with which a call to `address` ended."""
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
    elif failure.code() is grpc.StatusCode.UNIMPLEMENTED:
        message += ": check that this is Keylane's API port, 7420 by default"
        message += ", and that the server is recent enough"
    return Error(_KINDS_BY_STATUS.get(failure.code(), ErrorKind.UNAVAILABLE), message, wait)


def _kind(name: str) -> ErrorKind:
    return ErrorKind.__members__.get(name, ErrorKind.OTHER)
