"""The event that a handler is given."""

import asyncio
import json
import threading
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from .. import _limits, _tracing
from .._producer.encoding import encode_emit, encode_event
from .._producer.event import Timer, serialize
from .._producer.routing import with_group
from .._proto import worker_pb2 as pb
from .._wakeup import on_running_loop
from .failure import Failure
from .lease import Lease


class Delivery:
    """An event that is being handled, under its key's lease."""

    __slots__ = ("_event", "_lease", "_position")

    def __init__(self, lease: Lease, event: pb.LeasedEvent, position: int) -> None:
        self._lease, self._event, self._position = lease, event, position

    @property
    def key(self) -> str:
        return self._lease.key

    @property
    def id(self) -> int:
        """Increases within a key, with gaps. To make repeats harmless, skip ids already applied."""
        return self._event.id

    @property
    def payload(self) -> bytes:
        return self._event.payload

    def text(self) -> str:
        """The payload, read as UTF-8."""
        return self._event.payload.decode()

    def json(self) -> Any:
        """The payload, read as JSON."""
        return json.loads(self._event.payload)

    @property
    def type(self) -> str:
        return self._event.type

    @property
    def headers(self) -> Mapping[str, str]:
        return dict(self._event.headers)

    @property
    def attempt(self) -> int:
        """The number of this attempt. The first is 1."""
        return self._event.attempt

    @property
    def redelivered(self) -> bool:
        """Whether a handler may have seen this event before, even if that used no attempt."""
        return self._event.redelivered or self._event.attempt > 1

    @property
    def token(self) -> int:
        """The fencing token: higher than that of every earlier lease of the key."""
        return self._lease.token

    @property
    def push_time(self) -> datetime:
        return self._event.push_time.ToDatetime(timezone.utc)

    @property
    def dedup_id(self) -> str:
        return self._event.dedup_id

    @property
    def state(self) -> bytes:
        """The key's state, or empty. In a list, it includes what the earlier events have set."""
        return self._lease.state_before(self._position + 1)

    def set_state(self, state: bytes) -> None:
        """Replaces the key's state, atomically with the ack. If the handler fails, it is undone."""
        if not isinstance(state, bytes):
            raise TypeError(f"the state must be bytes, not {type(state).__name__}")
        _limits.check_size("the state", len(state), _limits.STATE_BYTES)
        self._lease.set_state(self._position, state)

    def cancel_timer(self, name: str) -> None:
        """Cancels the key's timer of this name, atomically with the ack, and only with it.

        It also cancels a timer that this handler sends, or has already emitted to this queue and
        key. The key's next event starts once the ack is confirmed.
        """
        _limits.check_timer_name(name)
        self._lease.cancel_timer(self._position, name)

    def emit(
        self,
        queue: str,
        key: str,
        payload: Any,
        *,
        type: str = "",
        headers: Mapping[str, str] | None = None,
        dedup_id: str = "",
        delay: float = 0.0,
        timer: Timer | None = None,
        group: str | None = None,
    ) -> None:
        """Pushes an event to `queue`, atomically with the ack, and so exactly once.

            event.emit("invoices", event.key, {"total": 42})

        If this event fails, is postponed or loses its lease, nothing is pushed. The arguments are
        those of `Producer.send`. It raises if the new event is not valid, if this one has emitted
        1,000 events or 4 MiB, or if its handler has ended.
        """
        if group is not None:
            key = with_group(group, key)
        headers = _tracing.with_context(dict(headers) if headers else {})
        event = encode_event(key, serialize(payload), type, headers, dedup_id, delay, timer)
        lease = self._lease
        own_timer = timer.name if timer and (queue, key) == (lease.buffer.queue, lease.key) else ""
        lease.emit(self._position, encode_emit(queue, event), own_timer)

    def fail(self, failure: Failure | str) -> None:
        """Fails only this event of a list. The handler must then return normally.

        The key's earlier events are acked. Its later events are delivered again, so skip them.
        """
        if self._lease.is_running(self._position):
            failure = failure if isinstance(failure, Failure) else Failure(str(failure))
            self._lease.failures.setdefault(self._position, failure)

    @property
    def is_lost(self) -> bool:
        """Whether the lease is gone. If so, stop: the key moves on, and no ack is sent."""
        if self._lease.is_lost:
            self._lease.loss_seen = True
        return self._lease.loss_seen

    def wait_lost(self, timeout: float | None = None) -> bool:
        """Blocks until the lease is lost, or for `timeout` seconds. Returns `is_lost`."""
        lost = threading.Event()
        with self._lease.watch_loss(lost.set):
            if lost.wait(timeout):
                self._lease.loss_seen = True
        return self.is_lost

    async def lost(self) -> None:
        """Returns once the lease is lost."""
        lost = asyncio.Event()
        with self._lease.watch_loss(on_running_loop(lost.set)):
            await lost.wait()
        self._lease.loss_seen = True

    def __repr__(self) -> str:
        return f"Delivery(key={self.key!r}, id={self.id}, attempt={self.attempt})"
