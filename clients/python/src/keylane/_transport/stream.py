"""The thread that keeps a stream open for a protocol machine, and runs its timers.

Producers and workers, for threads and for asyncio, all reach the network through this. Having a
thread of its own, a worker renews its leases even while a handler blocks the event loop.
"""

import asyncio
import contextlib
import enum
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from queue import SimpleQueue
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

import grpc
from google.protobuf.message import Message

from .._errors import Error, ErrorKind, from_status, is_outage
from .._wakeup import Bell
from .pool import Locator
from .servers import Connection, backoff

log = logging.getLogger("keylane")

Response = TypeVar("Response", bound=Message)
Response_contra = TypeVar("Response_contra", bound=Message, contravariant=True)

# A stream that lasted this long worked, even if it had nothing to say.
_SETTLED_AFTER = 5.0
# While leases are at stake: the longest pause between tries, and the time for a first answer.
_URGENT_PAUSE = 0.25
_URGENT_TIMEOUT = 1.0
_FIRST_WINDOW = 256 * 1024
# Ends the requests of a stream. No message is encoded as this.
_LAST = b"\0"


def send_window(confirmed: int) -> int:
    """How many bytes may be unconfirmed on a stream that has had so many confirmed.

    A proxy that limits a stream's size resets it, and drops the answers under way. A stream that
    began with more than that limit would never get any. nginx allows 1 MiB by default.
    """
    return max(_FIRST_WINDOW, confirmed // 2)


class Wish(enum.Enum):
    """What a machine wants done with its stream."""

    OPEN = enum.auto()  # Keep it, or open one.
    REST = enum.auto()  # Keep it, but open none.
    RESET = enum.auto()  # Drop it, without calling `ended`.
    MOVE = enum.auto()  # It is stuck: end it, and prefer another address.
    HANG_UP = enum.auto()  # Close the sending side, and read on.
    QUIT = enum.auto()  # Drop it, and end the thread.


class Machine(Protocol[Response_contra]):
    """One side of a streaming protocol, with no I/O: time and messages go in, messages come out."""

    def opened(self) -> None:
        """A new stream is being opened."""

    def received(self, response: Response_contra, now: float) -> None:
        """The server sent this."""

    def ended(self, error: Error) -> None:
        """The stream is over."""

    def crashed(self, error: Error) -> None:
        """The link is gone for good."""

    def poll(self, now: float) -> list[bytes]:
        """Runs the timers, and returns the encoded requests to send."""

    def wish(self) -> Wish:
        """What to do with the stream, after sending those."""

    def wake_at(self) -> float:
        """When to poll again at the latest."""


class Link(Generic[Response]):
    """Drives `machine`, always under `lock`. The callbacks are called without the lock.

    Its stream goes to the leader of `shard`, or of any shard. `located` hears how many there are.
    `is_urgent`, which is called with the lock, says that a broken stream must be replaced quickly.
    """

    def __init__(
        self,
        locator: Locator,
        name: str,
        method: str,
        response: type[Response],
        machine: Machine[Response],
        lock: AbstractContextManager[Any],
        after_round: Callable[[], None] = lambda: None,
        when_over: Callable[[], None] = lambda: None,
        shard: int | None = None,
        located: Callable[[int], None] = lambda _: None,
        not_before: float = 0.0,
        is_urgent: Callable[[], bool] = lambda: False,
    ) -> None:
        self._locator, self._name, self._method, self._response = locator, name, method, response
        self._shard, self._located = shard, located
        self._machine, self._lock, self._is_urgent = machine, lock, is_urgent
        self._after_round, self._when_over = after_round, when_over
        # Bounded by the protocols' credit.
        self._inputs: deque[tuple[_Stream, Response | Error]] = deque()
        self._bell = Bell()
        self._connection: Connection | None = None
        self._stream: _Stream | None = None
        self._failures = self._timeouts = 0
        self._retry_at = not_before
        self._warned: ErrorKind | None = None
        self.thread = threading.Thread(target=self._run, name=f"keylane {name}", daemon=True)

    def wake(self) -> None:
        """Has the machine polled soon."""
        self._bell.ring()

    def _run(self) -> None:
        try:
            while (wake_at := self._round()) is not None:
                self._after_round()
                self._bell.wait(min(max(wake_at - monotonic(), 0), 60))
                for _ in range(len(self._inputs)):
                    self._take(*self._inputs.popleft())
        except BaseException as error:
            log.exception("%s has stopped", self._name)
            with self._lock:
                self._machine.crashed(Error(ErrorKind.OTHER, f"{self._name} stopped: {error!r}"))
        finally:
            self._drop(connection_too=True)
            self._after_round()
            self._when_over()

    def _round(self) -> float | None:
        """Sends what is due, and says when to come back. `None` means never."""
        stream, now = self._stream, monotonic()
        if stream and now >= stream.answer_by:
            message = f"{stream.address} did not answer in {stream.timeout} s"
            self._timeouts += 1
            self._end(stream, Error(ErrorKind.TIMED_OUT, message))
            return now
        with self._lock:
            requests = self._machine.poll(now)
            wish, wake_at = self._machine.wish(), self._machine.wake_at()
        if wish is Wish.QUIT:
            return None
        if wish is Wish.RESET:
            self._drop(connection_too=False)
            return now
        if stream and wish is Wish.MOVE:
            self._end(stream, Error(ErrorKind.TIMED_OUT, f"{stream.address} has stopped answering"))
            return now
        if stream:
            for request in requests:
                stream.requests.put(request)
            if wish is Wish.HANG_UP:
                stream.hang_up()
            return min(wake_at, stream.answer_by)
        if wish is not Wish.OPEN:
            return wake_at
        if now < self._retry_at:
            return min(wake_at, self._retry_at)
        self._open()
        return now

    def _open(self) -> None:
        with self._lock:
            is_urgent = self._is_urgent()
        timeout = self._locator.servers.timeout
        # The old connection is let go last, so that it can serve again.
        if is_urgent:
            # Asking for the leader would block this thread, and with it the leases' timers.
            connection, count = self._locator.dial_any(), None
            # Longer once every address has run out of time, since they may all be far away.
            rounds = self._timeouts // len(self._locator.servers)
            timeout = min(timeout, _URGENT_TIMEOUT * (1 + rounds / 2))
        else:
            connection, count = self._locator.dial(self._shard)
        self._drop(connection_too=True)
        self._connection = connection
        if count is not None:
            self._located(count)
        stream = self._stream = _Stream(connection.address, timeout)
        with self._lock:
            self._machine.opened()
        method: grpc.StreamStreamMultiCallable[bytes, Response] = connection.channel.stream_stream(
            self._method, None, self._response.FromString
        )
        # Ours starts before gRPC's own threads: when one of those cannot, gRPC hangs at exit.
        calls: SimpleQueue[Iterator[Response]] = SimpleQueue()
        name = f"keylane {self._name} reader"
        threading.Thread(target=self._read, args=(stream, calls), name=name, daemon=True).start()
        call = method(iter(stream.requests.get, _LAST), metadata=self._locator.servers.metadata)
        stream.cancel = call.cancel
        calls.put(call)

    def _read(self, stream: "_Stream", calls: SimpleQueue[Iterator[Response]]) -> None:
        error = Error(ErrorKind.UNAVAILABLE, f"{stream.address} ended the stream")
        try:
            for response in calls.get():
                self._inputs.append((stream, response))
                self.wake()
        except grpc.RpcError as failure:
            error = from_status(failure, stream.address)
        finally:
            self._inputs.append((stream, error))
            self.wake()

    def _take(self, stream: "_Stream", response: Response | Error) -> None:
        if stream is not self._stream:
            return
        if isinstance(response, Error):
            self._end(stream, response)
            return
        now = monotonic()
        if stream.answered_at < math.inf:
            self._failures, self._warned = 0, None
        else:
            stream.answered_at, stream.answer_by, self._timeouts = now, math.inf, 0
        with self._lock:
            self._machine.received(response, now)

    def _end(self, stream: "_Stream", error: Error) -> None:
        with self._lock:
            self._machine.ended(error)
            goes_on = self._machine.wish() is Wish.OPEN
            is_urgent = self._is_urgent()
        now = monotonic()
        if now - stream.answered_at > _SETTLED_AFTER:
            self._failures, self._warned = 0, None
        # Proxies end working streams as a matter of course.
        is_routine = is_outage(error) and not self._failures and stream.answered_at < math.inf
        if is_routine or error.kind is ErrorKind.OUT_OF_SEQUENCE:
            log.debug("%s opens a new stream: %s", self._name, error)
        elif goes_on and self._warned is not error.kind:
            self._warned = error.kind
            log.warning("%s keeps trying: %s", self._name, error)
        wait = backoff(self._failures // len(self._locator.servers))
        wait = max(wait, min(error.retry_after or 0, 1.0))
        if is_urgent:
            wait = min(wait, _URGENT_PAUSE) if self._failures else backoff(0)
        self._retry_at = now + wait
        self._failures += 1
        if is_outage(error) and self._connection:
            self._locator.servers.pass_over(self._connection, error)
        self._drop(connection_too=is_outage(error), is_broken=True)

    def _drop(self, *, connection_too: bool, is_broken: bool = False) -> None:
        if self._stream:
            # In this order, so that the server does not take it for a goodbye.
            self._stream.cancel()
            self._stream.hang_up()
            self._stream = None
        if connection_too and self._connection:
            self._locator.release(self._connection, is_broken=is_broken)
            self._connection = None


class _Stream:
    """One call. gRPC takes its requests off the queue on a thread of its own."""

    def __init__(self, address: str, timeout: float) -> None:
        self.address, self.timeout = address, timeout
        self.answer_by = monotonic() + timeout
        self.answered_at = math.inf
        self.requests: SimpleQueue[bytes] = SimpleQueue()
        self.cancel: Callable[[], object] = lambda: None

    def hang_up(self) -> None:
        self.requests.put(_LAST)


def from_any_thread(callback: Callable[[], object]) -> Callable[[], None]:
    """Returns a function that has `callback` run on the present event loop, if it still exists."""
    loop = asyncio.get_running_loop()

    def call() -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)

    return call
