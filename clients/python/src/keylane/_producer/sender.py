"""What the producers for threads and for asyncio share: the buffer, its links, and outcomes."""

import asyncio
import os
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from time import monotonic
from typing import Any

from .. import _fork, _limits, _tracing
from .._errors import Error, ErrorKind, with_fate
from .._proto import producer_pb2
from .._transport.pool import Locator
from .._transport.servers import Servers, backoff
from .._transport.stream import Link, from_any_thread, log
from . import exit_hooks
from .batch import Entry
from .event import Event, Interceptor, Receipt, measure
from .handler_sends import is_own_send, note_send
from .outbox import Options, Outbox
from .partitioner import Partitioner

# Failures that nobody has asked about are kept for `flush`, which raises only the first.
_UNHEARD_FAILURES = 1000


class Sender:
    """Accepts events while its buffer has room, and gives each an outcome."""

    def __init__(
        self,
        servers: Servers,
        options: Options,
        buffer_bytes: int,
        serializer: Callable[[Any], bytes],
        interceptors: Sequence[Interceptor],
    ) -> None:
        self._serializer, self._interceptors = serializer, tuple(interceptors)
        for interceptor in self._interceptors:
            interceptor.configure(options.queue)
        self._servers, self._options, self._buffer_bytes = servers, options, buffer_bytes
        self._name = f"the producer of {options.queue!r}"
        self._closed = False
        # By process, since a lock that is held during a fork is never released in the child.
        self._opening: dict[int, threading.Lock] = {}
        self._open()

    def _open(self) -> None:
        """Starts with an empty buffer, in this process."""
        options = self._options
        self._lock = threading.Lock()
        self._shards = Partitioner(options, monotonic())
        # Half is kept back until some key is refused, so that its events do not crowd out others.
        self._room = self._reserve = self._buffer_bytes // 2
        self._had_stalls = False
        self._room_callbacks: list[Callable[[], None]] = []
        self._unsettled: dict[Entry, None] = {}
        self._unheard: dict[Entry, Error] = {}
        self._locator = Locator(self._servers, options.queue)
        # Each shard's link has a thread. One at a time reports, and so runs the interceptors.
        self._reporting = threading.Lock()
        self._reporter: threading.Thread | None = None
        self._sortings = 0
        self._links = [self._new_link(0, 0.0)]
        if not self._closed:
            self._links[0].thread.start()
            exit_hooks.close_at_exit(self)
        self._pid = os.getpid()

    def _new_link(self, shard: int, not_before: float) -> Link[producer_pb2.PushStreamResponse]:
        return Link(
            self._locator,
            self._name,
            "/keylane.v1.ProducerService/PushStream",
            producer_pb2.PushStreamResponse,
            self._shards.outboxes[shard],
            self._lock,
            self._report,
            shard=shard,
            located=self._located,
            not_before=not_before,
        )

    def _located(self, count: int) -> None:
        with self._lock:
            # A queue with more shards than are worth a thread each is left to the server to split.
            self._shards.located(count if count <= _limits.SHARDS else 1)

    def _replace_links(self) -> None:
        """Under the lock, once the outboxes are new."""
        for link in self._links:
            link.wake()
        # For as long as nodes disagree about the count, it goes back and forth.
        not_before = monotonic() + backoff(self._sortings) if self._sortings else 0.0
        self._sortings += 1
        outboxes = self._shards.outboxes
        self._links = [self._new_link(shard, not_before) for shard in range(len(outboxes))]
        try:
            for link in self._links:
                link.thread.start()
        except RuntimeError as error:
            self._shards.shut_down(Error(ErrorKind.OTHER, f"{self._name} stopped: {error!r}"))

    def prepare(
        self,
        key: str,
        value: Any,
        type: str,
        headers: Mapping[str, str] | None,
        dedup_id: str,
        delay: float,
    ) -> Entry:
        """Runs the interceptors and the serializer, and checks the limits."""
        event = Event(key, value, type, dict(headers) if headers else {}, dedup_id, delay)
        _tracing.inject(event.headers)
        for interceptor in self._interceptors:
            interceptor.on_send(event)
        payload = self._serializer(event.value)
        return Entry(event, payload, measure(event, payload))

    def offer(self, entry: Entry, on_room: Callable[[], None] | None = None) -> bool:
        """Accepts the event if there is room. If not, `on_room` is called when there may be."""
        self._check_process()
        if not self._unsettled:
            exit_hooks.prepare()
        with self._lock:
            shard = self._shards.pick(entry)
            outbox = self._shards.outboxes[shard]
            if self._closed or outbox.is_over:
                raise Error(ErrorKind.CLOSED, "the producer is closed: make a new one")
            # The last event may overshoot, so that small events cannot starve a large one.
            if self._room > 0 or self._may_use_reserve(entry.event.key, outbox):
                self._room -= entry.size
                self._unsettled[entry] = None
                if outbox.add(entry, monotonic()):
                    self._links[shard].wake()
                note_send(self, entry)
                return True
            if on_room:
                self._room_callbacks.append(on_room)
        self.hurry()
        return False

    def _may_use_reserve(self, key: str, outbox: Outbox) -> bool:
        has_room = self._room + self._reserve > 0
        return has_room and key not in outbox.stalled_keys and self._shards.has_stalls()

    def when_settled(self, entry: Entry, callback: Callable[[], None]) -> None:
        """Calls back once the event has its outcome, which may be now."""
        if not self.call_when_settled(entry, callback):
            callback()

    def call_when_settled(self, entry: Entry, callback: Callable[[], None]) -> bool:
        """Returns false, and never calls back, if the event already has its outcome."""
        self._check_process()
        with self._lock:
            if entry.outcome is not None:
                return False
            if entry not in self._unsettled:
                message = "this event was sent before fork(): only the parent learns its outcome"
                raise Error(ErrorKind.CLOSED, message, fate_unknown=True)
            entry.callbacks = entry.callbacks or []
            entry.callbacks.append(callback)
            return True

    def wait(self, entry: Entry, timeout: float | None = None) -> None:
        """Blocks until the event has its outcome."""
        if entry.outcome is None:
            settled = self.new_signal()
            self.when_settled(entry, settled.set)
            self.hurry()
            if not settled.wait(timeout):
                raise TimeoutError(f"no outcome in {timeout} s; the event is still being sent")

    async def wait_async(self, entry: Entry) -> None:
        """Returns when the event has its outcome."""
        if entry.outcome is None:
            settled = asyncio.Event()
            self.when_settled(entry, from_any_thread(settled.set))
            await settled.wait()

    def new_signal(self) -> threading.Event:
        """Something to block on, unless this is the thread that would have to set it."""
        if threading.current_thread() is self._reporter:
            raise RuntimeError("on_acknowledgement must not wait for its own producer")
        return threading.Event()

    def hear(self, entry: Entry) -> Receipt:
        """The outcome of a settled event."""
        if isinstance(entry.outcome, Receipt):
            return entry.outcome
        assert entry.outcome is not None
        self._check_process()
        self.take_failure(entry)
        raise with_fate(entry.outcome, unknown=entry.outcome.fate_unknown)

    def take_failure(self, entry: Entry) -> Error | None:
        """The failure of a settled event, if it is news. `flush` will then not raise it."""
        if entry.is_heard or not isinstance(entry.outcome, Error):
            return None
        with self._lock:
            self._unheard.pop(entry, None)
        entry.is_heard = True
        return entry.outcome

    def begin_flush(self, *, closing: bool) -> list[Entry]:
        """The events to wait for: youngest first, so that most need no wait of their own."""
        self._check_process()
        with self._lock:
            self._closed |= closing
            entries = list(reversed(self._unsettled))
        self.hurry()
        return entries

    def end_flush(self) -> None:
        """Raises the first failure that nobody has been told of."""
        with self._lock:
            unheard, self._unheard = self._unheard, {}
        for entry, error in unheard.items():
            # Another handler's send must still fail that handler's event.
            entry.is_heard = is_own_send(entry)
            raise with_fate(error, unknown=error.fate_unknown)

    def flush(self) -> None:
        for entry in self.begin_flush(closing=False):
            self.wait(entry)
        self.end_flush()

    def close(self) -> None:
        try:
            for entry in self.begin_flush(closing=True):
                self.wait(entry)
        finally:
            self.shut_down()
        self.end_flush()

    def shut_down(self) -> None:
        """Fails what is left, and ends the threads."""
        self._check_process()
        exit_hooks.forget(self)
        with self._lock:
            self._shards.shut_down(Error(ErrorKind.CLOSED, "the producer was closed"))
        for link in self._links:
            link.wake()
        for link in self._links:
            if link.thread.is_alive():
                link.thread.join()
        interceptors, self._interceptors = self._interceptors, ()
        for interceptor in interceptors:
            interceptor.on_close()

    def _check_process(self) -> None:
        """After a fork, leaves the buffer and the connections to the parent, and opens anew."""
        if (pid := os.getpid()) != self._pid:
            with self._opening.setdefault(pid, threading.Lock()):
                if pid != self._pid:
                    _fork.keep(vars(self).copy())
                    self._open()

    def hurry(self) -> None:
        """What has been accepted so far does not linger."""
        with self._lock:
            now = monotonic()
            for outbox, link in zip(self._shards.outboxes, self._links, strict=True):
                if outbox.hurry(now):
                    link.wake()

    def _report(self) -> None:
        with self._reporting:
            self._reporter = threading.current_thread()
            self._give_outcomes()

    def _give_outcomes(self) -> None:
        with self._lock:
            if self._shards.sort_anew(monotonic()):
                self._replace_links()
            settled = self._shards.take_settled()
            had_stalls, self._had_stalls = self._had_stalls, self._shards.has_stalls()
        if not settled and had_stalls == self._had_stalls:
            return
        for interceptor in self._interceptors:
            for entry, outcome in settled:
                try:
                    interceptor.on_acknowledgement(entry.event, outcome)
                except Exception:
                    log.exception("an interceptor's on_acknowledgement failed")
        with self._lock:
            callbacks, self._room_callbacks = self._room_callbacks, []
            for entry, outcome in settled:
                entry.outcome = outcome
                self._room += entry.size
                del self._unsettled[entry]
                callbacks += entry.callbacks or ()
                if isinstance(outcome, Error) and len(self._unheard) < _UNHEARD_FAILURES:
                    self._unheard[entry] = outcome
        for callback in callbacks:
            callback()


class Confirmation:
    """The outcome of one `send`, once there is one. Call `result`, or await it.

    Dropping it cancels nothing, and hides nothing: a failure that nobody has asked about is raised
    by the next `flush` or `close`.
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

        After `timeout` seconds it raises `TimeoutError`, and the event is still being sent.
        """
        self._sender.wait(self._entry, timeout)
        return self._sender.hear(self._entry)

    def __await__(self) -> Generator[Any, None, Receipt]:
        yield from self._sender.wait_async(self._entry).__await__()
        return self._sender.hear(self._entry)
