"""The exception with which a handler fails an event."""

from typing import Literal

from .. import _limits
from .._errors import Error, ErrorKind
from .._proto import worker_pb2 as pb

_SCOPES = {
    "key": pb.DELAY_SCOPE_UNSPECIFIED,
    "tenant": pb.DELAY_SCOPE_TENANT,
    "queue": pb.DELAY_SCOPE_QUEUE,
}


class Failure(Exception):  # noqa: N818 - the same word as in the Rust SDK
    """Raise this to choose what becomes of an event. Other exceptions act as a plain `Failure`.

    The event uses an attempt, keeps its place, and comes again after the queue's backoff, or after
    `retry_in` seconds.
    """

    def __init__(self, reason: str, retry_in: float | None = None) -> None:
        super().__init__(reason)
        if retry_in is not None:
            _limits.check_delay("the delay", retry_in)
        self._retry_in = retry_in
        self._gives_up = False
        self._postpones = False
        self._scope = pb.DELAY_SCOPE_UNSPECIFIED

    @classmethod
    def give_up(cls, reason: str) -> "Failure":
        """Fails the event without a retry. The queue's `on_exhausted` applies at once."""
        failure = cls(reason)
        failure._gives_up = True
        return failure

    @classmethod
    def postpone(
        cls, seconds: float, *, scope: Literal["key", "tenant", "queue"] = "key"
    ) -> "Failure":
        """Has the event delivered again after this long, without using an attempt.

        With a wider `scope`, every key of the event's tenant, or of the queue, waits as well.
        """
        if scope not in _SCOPES:
            message = f"the scope is {scope!r}, and must be one of {list(_SCOPES)}"
            raise Error(ErrorKind.INVALID, message)
        failure = cls("postponed", seconds)
        failure._postpones, failure._scope = True, _SCOPES[scope]
        return failure

    def _ending(self, key: str, token: int, event_id: int, shared: bool) -> pb.Nack | pb.Release:
        """Returns the report. `shared` says that another event of the call may be the cause."""
        ending: pb.Nack | pb.Release = pb.Release(key=key, token=token, scope=self._scope)
        if not self._postpones:
            reason = str(self).encode(errors="backslashreplace")[: _limits.REASON_BYTES]
            ending = pb.Nack(
                key=key,
                token=token,
                id=event_id,
                reason=reason.decode(errors="ignore"),
                no_retry=self._gives_up and not shared,
                shared=shared,
            )
        if self._retry_in is not None:
            ending.delay.FromNanoseconds(int(self._retry_in * 1e9))
        return ending
