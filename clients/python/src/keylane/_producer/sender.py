"""The core of both producers: it buffers events, runs their streams, and reports their outcomes.

Callers and the stream drivers share the send queues under one lock. Each driver has a thread.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

from .. import _fork, _limits, _tracing
from .._clock import monotonic
from .._errors import Error, ErrorKind, with_fate
from .._log import log
from .._proto import producer_pb2 as pb
from .._transport.pool import ConnectionPool
from .._transport.servers import Servers, backoff
from .._transport.stream import StreamDriver
from .._transport.unary import UnaryCalls
from .._wakeup import on_running_loop
from . import exit_hooks, handler_sends
from .block import (
    EVENT_OVERHEAD,
    Block,
    Entry,
    EventRef,
    Outcome,
    Prepared,
    for_each_event,
    public_outcome,
)
from .encoding import encode_event
from .event import Event, Interceptor, Receipt, Timer
from .partitioner import Partitioner
from .routing import with_group
from .send_queue import ProducerOptions, SendQueue

# How many unreported failures are kept for `flush`, which raises only the first.
_MAX_UNREPORTED = 1000


class Sender:
    """Accepts events while its buffer has room, and gives each of them an outcome."""

    def __init__(
        self,
        servers: Servers,
        options: ProducerOptions,
        buffer_bytes: int,
        serializer: Callable[[Any], bytes],
        interceptors: Sequence[Interceptor],
    ) -> None:
        self._serializer, self._interceptors = serializer, tuple(interceptors)
        for interceptor in self._interceptors:
            interceptor.configure(options.queue)
        self._servers, self._options, self._buffer_bytes = servers, options, buffer_bytes
        self._name = f"the producer of {options.queue!r}"
        self._is_closed = False
        # One for each process id, since a lock that is held during a fork stays held in the child.
        self._start_locks: dict[int, threading.Lock] = {}
        self._start()

    def _start(self) -> None:
        """Sets up an empty buffer and a first stream, for the current process."""
        self._lock = threading.Lock()
        self._partitioner = Partitioner(self._options, monotonic())
        self._repartitions = 0
        # Half of the buffer is a reserve. While some key is refused, only the other keys may use
        # it, so that the refused key's events cannot block them by filling the buffer.
        self._room = self._reserve = self._buffer_bytes // 2
        self._had_refused_keys = False
        self._room_callbacks: list[Callable[[], None]] = []
        # The blocks in which some event has no outcome yet, oldest first.
        self._pending: dict[Block, None] = {}
        # The failures that have not been raised to anyone.
        self._unreported: dict[EventRef, Error] = {}
        # Only one driver thread at a time reports outcomes, and so runs the interceptors.
        self._report_lock = threading.Lock()
        self._reporting_thread: threading.Thread | None = None
        self._pool = ConnectionPool(self._servers, self._options.queue)
        self._rpc = UnaryCalls(self._servers)
        self._drivers = self._new_drivers(not_before=0.0)
        if not self._is_closed:
            self._drivers[0].thread.start()
            exit_hooks.register(self)
        self._pid = os.getpid()

    def _restart_if_forked(self) -> None:
        """In the child of a fork, leaves the buffer and the connections to the parent."""
        if (pid := os.getpid()) != self._pid:
            with self._start_locks.setdefault(pid, threading.Lock()):
                if pid != self._pid:
                    _fork.leak(vars(self).copy())
                    self._start()

    # Sending.

    def prepare(
        self,
        key: str,
        value: Any,
        type: str,
        headers: Mapping[str, str] | None,
        dedup_id: str,
        delay: float,
        timer: Timer | None,
        group: str | None,
    ) -> Prepared:
        """Runs the interceptors and the serializer, and checks the limits."""
        if group is not None:
            key = with_group(group, key)
        headers = _tracing.with_context(dict(headers) if headers else {})
        event = None
        if self._interceptors:
            event = Event(key, value, type, dict(headers), dedup_id, delay, timer)
            for interceptor in self._interceptors:
                interceptor.on_send(event)
            key, value, type = event.key, event.value, event.type
            headers, dedup_id, delay, timer = (
                event.headers,
                event.dedup_id,
                event.delay,
                event.timer,
            )
        encoded = encode_event(key, self._serializer(value), type, headers, dedup_id, delay, timer)
        return key, dedup_id, encoded, event

    def offer(self, event: Prepared, on_room: Callable[[], None] | None = None) -> EventRef | None:
        """Accepts the event if the buffer has room.

        If not, this returns `None`, and `on_room` is called when it is worth trying again.
        """
        if _fork.getpid() != self._pid:
            self._restart_if_forked()
        if not self._pending:
            exit_hooks.install_in_child()
        key, dedup_id, encoded, _ = event
        size = len(encoded) + EVENT_OVERHEAD
        with self._lock:
            shard = self._partitioner.pick(key, dedup_id)
            send_queue = self._partitioner.send_queues[shard]
            if self._is_closed or send_queue.is_closed:
                raise _closed()
            # Any room at all is enough. Otherwise small events could starve a large one.
            if self._room > 0 or self._may_use_reserve(key, send_queue):
                self._room -= size
                block, needs_poll = send_queue.add(event, size, monotonic())
                self._pending[block] = None
                if needs_poll:
                    self._drivers[shard].wake()
                sent = block, len(block.events) - 1
                handler_sends.record(self, sent)
                return sent
            if on_room:
                self._room_callbacks.append(on_room)
        self.skip_linger()
        return None

    def _may_use_reserve(self, key: str, send_queue: SendQueue) -> bool:
        has_room = self._room + self._reserve > 0
        return (
            has_room and key not in send_queue.refused_keys and self._partitioner.has_refused_keys()
        )

    def skip_linger(self) -> None:
        """Sends the events accepted so far without waiting for their batches to fill."""
        with self._lock:
            now = monotonic()
            for send_queue, driver in zip(
                self._partitioner.send_queues, self._drivers, strict=True
            ):
                if send_queue.skip_linger(now):
                    driver.wake()

    # Waiting for outcomes.

    def subscribe(self, event: EventRef, callback: Callable[[], None]) -> bool:
        """Arranges for `callback` to be called when the event gets its outcome.

        If it has one already, this returns false and the callback is never called.
        """
        block, index = event
        if _has_outcome(event):
            return False
        self._restart_if_forked()
        with self._lock:
            if _has_outcome(event):
                return False
            if block not in self._pending:
                message = "this event was sent before fork(): only the parent learns its outcome"
                raise Error(ErrorKind.CLOSED, message, fate_unknown=True)
            block.callbacks.setdefault(index, []).append(callback)
            return True

    def wait(self, event: EventRef, timeout: float | None = None) -> None:
        """Blocks until the event has its outcome."""
        if not _has_outcome(event) and self.subscribe(event, (done := self.new_waiter()).set):
            self.skip_linger()
            if not done.wait(timeout):
                raise TimeoutError(f"no outcome in {timeout} s; the event is still being sent")

    async def wait_async(self, event: EventRef) -> None:
        """Returns when the event has its outcome. It still lingers, since other tasks may send."""
        if not _has_outcome(event):
            done = asyncio.Event()
            if self.subscribe(event, on_running_loop(done.set)):
                await done.wait()

    def new_waiter(self) -> threading.Event:
        """Returns an event to block on. Raises if this thread is the one that would set it."""
        if threading.current_thread() is self._reporting_thread:
            raise RuntimeError("on_acknowledgement must not wait for its own producer")
        return threading.Event()

    def result(self, event: EventRef) -> Receipt:
        """Returns the receipt, or raises the failure, of an event that has its outcome."""
        block, index = event
        recorded = block.outcome(index)
        assert recorded is not None
        outcome = public_outcome(recorded)
        if isinstance(outcome, Receipt):
            return outcome
        self._restart_if_forked()
        self.take_failure(event)
        raise with_fate(outcome, unknown=outcome.fate_unknown)

    def take_failure(self, event: EventRef) -> Error | None:
        """Returns the event's failure if it is unreported. `flush` then does not raise it."""
        block, index = event
        outcome = block.outcome(index)
        if index in block.reported or not isinstance(outcome, Error):
            return None
        with self._lock:
            self._unreported.pop(event, None)
        block.reported.add(index)
        return outcome

    # Cancelling timers.

    def prepare_cancel(self, key: str, name: str, group: str | None) -> pb.CancelTimerRequest:
        """Checks the arguments of `cancel_timer`, and returns its request."""
        if self._is_closed:
            raise _closed()
        if group is not None:
            key = with_group(group, key)
        if not _limits.check_text("the key", key, _limits.KEY_BYTES):
            raise Error(ErrorKind.INVALID, "the key is empty: only a key's timers can be cancelled")
        _limits.check_timer_name(name)
        return pb.CancelTimerRequest(queue=self._options.queue, key=key, name=name)

    def cancel_timer(self, request: pb.CancelTimerRequest) -> bool:
        """Waits for the earlier events, and then cancels. Their failures stay unreported."""
        for event in self._begin_flush(closing=False):
            self.wait(event)
        return self._rpc.cancel_timer(request)

    async def cancel_timer_async(self, request: pb.CancelTimerRequest) -> bool:
        """Does what `cancel_timer` does, without blocking the event loop."""
        for event in self._begin_flush(closing=False):
            await self.wait_async(event)
        return await asyncio.to_thread(self._rpc.cancel_timer, request)

    # Flushing and closing.

    def _begin_flush(self, *, closing: bool) -> Iterator[EventRef]:
        """Yields the events to wait for, newest first: after that one, most are done already."""
        self._restart_if_forked()
        with self._lock:
            self._is_closed |= closing
            blocks = [(block, len(block.events)) for block in reversed(self._pending)]
        self.skip_linger()
        for block, count in blocks:
            for index in reversed(range(count)):
                if block.outcome(index) is None:
                    yield block, index

    def _raise_unreported(self) -> None:
        """Raises the first failure that has not been raised to anyone, and forgets the others."""
        with self._lock:
            unreported, self._unreported = self._unreported, {}
        for (block, index), error in unreported.items():
            # If another handler sent this event, the failure must still fail that handler's call.
            if handler_sends.is_from_current_handler((block, index)):
                block.reported.add(index)
            raise with_fate(error, unknown=error.fate_unknown)

    def flush(self, *, closing: bool = False) -> None:
        """Blocks until every event has its outcome. With `closing`, also shuts down."""
        try:
            for event in self._begin_flush(closing=closing):
                self.wait(event)
        finally:
            if closing:
                self._shut_down()
        self._raise_unreported()

    async def flush_async(self, *, closing: bool = False) -> None:
        """Does what `flush` does, without blocking the event loop."""
        try:
            for event in self._begin_flush(closing=closing):
                await self.wait_async(event)
        finally:
            if closing:
                await asyncio.to_thread(self._shut_down)
        self._raise_unreported()

    def _shut_down(self) -> None:
        """Fails the events that are left, and waits for the threads to end."""
        self._restart_if_forked()
        exit_hooks.unregister(self)
        self._rpc.disconnect()
        with self._lock:
            self._partitioner.shut_down(Error(ErrorKind.CLOSED, "the producer was closed"))
        for driver in self._drivers:
            driver.wake()
        for driver in self._drivers:
            if driver.thread.is_alive():
                driver.thread.join()
        interceptors, self._interceptors = self._interceptors, ()
        for interceptor in interceptors:
            interceptor.on_close()

    # The stream drivers, and what runs on their threads.

    def _new_drivers(self, not_before: float) -> list[StreamDriver[pb.PushStreamResponse]]:
        return [
            StreamDriver(
                self._pool,
                self._name,
                send_queue,
                self._lock,
                shard=shard,
                not_before=not_before,
                after_poll=self._after_poll,
                on_shard_count=self._set_shard_count,
            )
            for shard, send_queue in enumerate(self._partitioner.send_queues)
        ]

    def _set_shard_count(self, count: int) -> None:
        with self._lock:
            # More shards would need too many threads, so the server then splits the batches.
            self._partitioner.set_shard_count(count if count <= _limits.SHARDS else 1)

    def _replace_drivers(self) -> None:
        """Stops the drivers of the old send queues, and starts new ones. Needs the lock."""
        for driver in self._drivers:
            driver.wake()
        # Back off, because this repeats for as long as nodes disagree about the number of shards.
        not_before = monotonic() + backoff(self._repartitions) if self._repartitions else 0.0
        self._repartitions += 1
        self._drivers = self._new_drivers(not_before)
        try:
            for driver in self._drivers:
                driver.thread.start()
        except RuntimeError as error:
            self._partitioner.shut_down(Error(ErrorKind.OTHER, f"{self._name} stopped: {error!r}"))

    def _after_poll(self) -> None:
        with self._report_lock:
            self._reporting_thread = threading.current_thread()
            with self._lock:
                if self._partitioner.repartition(monotonic()):
                    self._replace_drivers()
                outcomes = self._partitioner.take_outcomes()
                has_refused_keys = self._partitioner.has_refused_keys()
            # The first refused key opens the reserve, which waiting senders must hear of too.
            if outcomes or has_refused_keys != self._had_refused_keys:
                self._had_refused_keys = has_refused_keys
                self._report(outcomes)

    def _report(self, outcomes: list[tuple[Entry, Outcome]]) -> None:
        """Shows the outcomes to the interceptors, and then wakes whoever waits."""
        for interceptor in self._interceptors:
            for entry, outcome in outcomes:
                _acknowledge(interceptor, entry, outcome)
        with self._lock:
            callbacks, self._room_callbacks = self._room_callbacks, []
            for entry, outcome in outcomes:
                callbacks += self._record(entry, outcome)
        for callback in callbacks:
            callback()

    def _record(self, entry: Entry, outcome: Outcome) -> list[Callable[[], None]]:
        """Gives the entry's events their outcomes, and returns their callbacks. Needs the lock."""
        block, indexes = entry.block, range(entry.start, entry.start + len(entry.events))
        block.set_outcomes(entry.start, for_each_event(entry, outcome))
        self._room += entry.size
        if isinstance(outcome, Error):
            for index in indexes[: _MAX_UNREPORTED - len(self._unreported)]:
                self._unreported[block, index] = outcome
        if block.outcome_count == len(block.events):
            del self._pending[block]
            block.events = []
        awaited = indexes if block.callbacks else ()
        return [callback for index in awaited for callback in block.callbacks.pop(index, ())]


def _closed() -> Error:
    return Error(ErrorKind.CLOSED, "the producer is closed: make a new one")


def _has_outcome(event: EventRef) -> bool:
    block, index = event
    return block.outcome(index) is not None


def _acknowledge(interceptor: Interceptor, entry: Entry, outcome: Outcome) -> None:
    for (_, _, _, event), each in zip(entry.events, for_each_event(entry, outcome), strict=True):
        assert event is not None
        try:
            interceptor.on_acknowledgement(event, public_outcome(each))
        except Exception:
            log.exception("an interceptor's on_acknowledgement failed")


class Confirmation:
    """The future outcome of one `send`. Call `result`, or await it.

    You may drop it unread. That does not cancel the event, and the next `flush` or `close` raises
    the failure, if there is one.
    """

    __slots__ = ("_event", "_sender")

    def __init__(self, sender: Sender, event: EventRef) -> None:
        self._sender, self._event = sender, event

    @property
    def is_ready(self) -> bool:
        """Whether `result` would return or raise at once."""
        return _has_outcome(self._event)

    def result(self, timeout: float | None = None) -> Receipt:
        """Blocks until the event is stored. Raises `Error` if it failed.

        After `timeout` seconds this raises `TimeoutError`, but the producer goes on trying.
        """
        self._sender.wait(self._event, timeout)
        return self._sender.result(self._event)

    def __await__(self) -> Generator[Any, None, Receipt]:
        yield from self._sender.wait_async(self._event).__await__()
        return self._sender.result(self._event)
