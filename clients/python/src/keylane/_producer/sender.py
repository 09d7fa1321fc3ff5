"""The core of both producers: it buffers events, runs their streams, and reports their outcomes.

Callers and the stream drivers share the send queues under one lock. Each driver has a thread.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from time import monotonic
from typing import Any

from .. import _fork, _limits, _tracing
from .._errors import Error, ErrorKind, with_fate
from .._log import log
from .._proto import producer_pb2 as pb
from .._transport.pool import ConnectionPool
from .._transport.servers import Servers, backoff
from .._transport.stream import StreamDriver
from .._wakeup import on_running_loop
from . import exit_hooks, handler_sends
from .batch import Entry
from .event import Event, Interceptor, Receipt, buffer_size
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
        # The events that have no outcome yet, oldest first.
        self._pending: dict[Entry, None] = {}
        # The failures that have not been raised to anyone.
        self._unreported: dict[Entry, Error] = {}
        # Only one driver thread at a time reports outcomes, and so runs the interceptors.
        self._report_lock = threading.Lock()
        self._reporting_thread: threading.Thread | None = None
        self._pool = ConnectionPool(self._servers, self._options.queue)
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
        group: str | None,
    ) -> Entry:
        """Runs the interceptors and the serializer, and checks the limits."""
        if group is not None:
            key = with_group(group, key)
        event = Event(key, value, type, dict(headers) if headers else {}, dedup_id, delay)
        _tracing.inject(event.headers)
        for interceptor in self._interceptors:
            interceptor.on_send(event)
        payload = self._serializer(event.value)
        return Entry(event, payload, buffer_size(event, payload))

    def offer(self, entry: Entry, on_room: Callable[[], None] | None = None) -> bool:
        """Accepts the event if the buffer has room, and returns whether it did.

        If it did not, `on_room` is called when it is worth trying again.
        """
        self._restart_if_forked()
        if not self._pending:
            exit_hooks.install_in_child()
        with self._lock:
            shard = self._partitioner.pick(entry)
            send_queue = self._partitioner.send_queues[shard]
            if self._is_closed or send_queue.is_closed:
                raise Error(ErrorKind.CLOSED, "the producer is closed: make a new one")
            # Any room at all is enough. Otherwise small events could starve a large one.
            if self._room > 0 or self._may_use_reserve(entry.event.key, send_queue):
                self._room -= entry.size
                self._pending[entry] = None
                if send_queue.add(entry, monotonic()):
                    self._drivers[shard].wake()
                handler_sends.record(self, entry)
                return True
            if on_room:
                self._room_callbacks.append(on_room)
        self.skip_linger()
        return False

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

    def subscribe(self, entry: Entry, callback: Callable[[], None]) -> bool:
        """Arranges for `callback` to be called when the event gets its outcome.

        If it has one already, this returns false and the callback is never called.
        """
        self._restart_if_forked()
        with self._lock:
            if entry.outcome is not None:
                return False
            if entry not in self._pending:
                message = "this event was sent before fork(): only the parent learns its outcome"
                raise Error(ErrorKind.CLOSED, message, fate_unknown=True)
            entry.callbacks = entry.callbacks or []
            entry.callbacks.append(callback)
            return True

    def wait(self, entry: Entry, timeout: float | None = None) -> None:
        """Blocks until the event has its outcome."""
        if entry.outcome is None and self.subscribe(entry, (done := self.new_waiter()).set):
            self.skip_linger()
            if not done.wait(timeout):
                raise TimeoutError(f"no outcome in {timeout} s; the event is still being sent")

    async def wait_async(self, entry: Entry) -> None:
        """Returns when the event has its outcome. It still lingers, since other tasks may send."""
        if entry.outcome is None:
            done = asyncio.Event()
            if self.subscribe(entry, on_running_loop(done.set)):
                await done.wait()

    def new_waiter(self) -> threading.Event:
        """Returns an event to block on. Raises if this thread is the one that would set it."""
        if threading.current_thread() is self._reporting_thread:
            raise RuntimeError("on_acknowledgement must not wait for its own producer")
        return threading.Event()

    def result(self, entry: Entry) -> Receipt:
        """Returns the receipt, or raises the failure, of an event that has its outcome."""
        if isinstance(entry.outcome, Receipt):
            return entry.outcome
        assert entry.outcome is not None
        self._restart_if_forked()
        self.take_failure(entry)
        raise with_fate(entry.outcome, unknown=entry.outcome.fate_unknown)

    def take_failure(self, entry: Entry) -> Error | None:
        """Returns the event's failure if it is unreported. `flush` then does not raise it."""
        if entry.is_reported or not isinstance(entry.outcome, Error):
            return None
        with self._lock:
            self._unreported.pop(entry, None)
        entry.is_reported = True
        return entry.outcome

    # Flushing and closing.

    def _begin_flush(self, *, closing: bool) -> list[Entry]:
        """Returns the events to wait for, newest first: after that one, most are done already."""
        self._restart_if_forked()
        with self._lock:
            self._is_closed |= closing
            entries = list(reversed(self._pending))
        self.skip_linger()
        return entries

    def _raise_unreported(self) -> None:
        """Raises the first failure that has not been raised to anyone, and forgets the others."""
        with self._lock:
            unreported, self._unreported = self._unreported, {}
        for entry, error in unreported.items():
            # If another handler sent this event, the failure must still fail that handler's call.
            entry.is_reported = handler_sends.is_from_current_handler(entry)
            raise with_fate(error, unknown=error.fate_unknown)

    def flush(self, *, closing: bool = False) -> None:
        """Blocks until every event has its outcome. With `closing`, also shuts down."""
        try:
            for entry in self._begin_flush(closing=closing):
                self.wait(entry)
        finally:
            if closing:
                self._shut_down()
        self._raise_unreported()

    async def flush_async(self, *, closing: bool = False) -> None:
        """Does what `flush` does, without blocking the event loop."""
        try:
            for entry in self._begin_flush(closing=closing):
                await self.wait_async(entry)
        finally:
            if closing:
                await asyncio.to_thread(self._shut_down)
        self._raise_unreported()

    def _shut_down(self) -> None:
        """Fails the events that are left, and waits for the threads to end."""
        self._restart_if_forked()
        exit_hooks.unregister(self)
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

    def _report(self, outcomes: list[tuple[Entry, Receipt | Error]]) -> None:
        """Shows the outcomes to the interceptors, and then wakes whoever waits."""
        for interceptor in self._interceptors:
            for entry, outcome in outcomes:
                try:
                    interceptor.on_acknowledgement(entry.event, outcome)
                except Exception:
                    log.exception("an interceptor's on_acknowledgement failed")
        with self._lock:
            callbacks, self._room_callbacks = self._room_callbacks, []
            for entry, outcome in outcomes:
                entry.outcome = outcome
                self._room += entry.size
                del self._pending[entry]
                callbacks += entry.callbacks or ()
                if isinstance(outcome, Error) and len(self._unreported) < _MAX_UNREPORTED:
                    self._unreported[entry] = outcome
        for callback in callbacks:
            callback()


class Confirmation:
    """The future outcome of one `send`. Call `result`, or await it.

    You may drop it unread. That does not cancel the event, and the next `flush` or `close` raises
    the failure, if there is one.
    """

    __slots__ = ("_entry", "_sender")

    def __init__(self, sender: Sender, entry: Entry) -> None:
        self._sender, self._entry = sender, entry

    @property
    def is_ready(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._entry.outcome is not None

    def result(self, timeout: float | None = None) -> Receipt:
        """Blocks until the event is stored. Raises `Error` if it failed.

        After `timeout` seconds this raises `TimeoutError`, but the producer goes on trying.
        """
        self._sender.wait(self._entry, timeout)
        return self._sender.result(self._entry)

    def __await__(self) -> Generator[Any, None, Receipt]:
        yield from self._sender.wait_async(self._entry).__await__()
        return self._sender.result(self._entry)
