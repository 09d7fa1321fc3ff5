"""The thread that connects a protocol's state machine to a gRPC stream, and runs its timers.

Producers and workers, for threads and for asyncio, all reach the network through `StreamDriver`.
Because it has its own thread, a worker renews its leases even while a handler blocks the event
loop.
"""

import enum
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

import grpc
from google.protobuf.message import Message

from .._clock import monotonic
from .._errors import Error, ErrorKind, from_status, is_outage
from .._log import log
from .._wakeup import Wakeup
from .pool import ConnectionPool
from .servers import Connection, backoff

Response = TypeVar("Response", bound=Message)

# A stream that stays open this long after its first response resets the backoff.
_HEALTHY_AFTER = 5.0
# While leases are about to expire: the longest backoff, and the timeout for a first response.
_URGENT_BACKOFF = 0.25
_URGENT_TIMEOUT = 1.0
_INITIAL_WINDOW = 256 * 1024
# Marks the end of a stream's requests. No protobuf message has this encoding.
_END = b"\0"


def send_window(confirmed: int) -> int:
    """Returns how many bytes may be unconfirmed on a stream that has had `confirmed` bytes.

    A proxy that limits a stream's size (nginx: 1 MiB by default) resets the stream at that size,
    and drops the responses in flight. If every new stream began by sending more than the limit,
    nothing would ever be confirmed. So the window starts small and grows.
    """
    return max(_INITIAL_WINDOW, confirmed // 2)


class Action(enum.Enum):
    """What a state machine wants the driver to do with the stream."""

    CONNECT = enum.auto()  # Open a stream if there is none.
    IDLE = enum.auto()  # Keep the stream if there is one, but open none.
    RESET = enum.auto()  # Cancel the stream, without calling `on_disconnect`.
    SWITCH_SERVER = enum.auto()  # The stream is stuck: end it, and prefer another address.
    HALF_CLOSE = enum.auto()  # Close the sending side, and go on reading.
    STOP = enum.auto()  # Cancel the stream, and end the thread.


class StateMachine(Protocol[Response]):
    """The client's side of a streaming RPC. It does no I/O, and is told the time."""

    METHOD: str
    RESPONSE: type[Response]

    def on_connect(self) -> None:
        """A new stream is being opened."""

    def on_response(self, response: Response, now: float) -> None:
        """The server has sent a message."""

    def on_disconnect(self, error: Error) -> None:
        """The stream has ended."""

    def shut_down(self, error: Error) -> None:
        """There will be no more streams."""

    def poll(self, now: float) -> list[bytes]:
        """Runs the timers that are due, and returns the encoded requests to send."""

    def action(self) -> Action:
        """Says what to do with the stream after those requests."""

    def poll_at(self) -> float:
        """Returns the latest time for the next poll."""


class StreamDriver(Generic[Response]):
    """Keeps a stream open for `machine`, and reconnects with backoff.

    The stream goes to the leader of `shard`, or of any shard, and is first opened at `not_before`.
    The machine's methods and `is_urgent` are called with `lock` held, and the other callbacks
    without it:

    - `is_urgent` says whether a broken stream must be replaced quickly.
    - `after_poll` is called after each poll, and once more when the thread ends.
    - `on_shard_count` is called when a server reports the queue's number of shards.
    - `on_stop` is the last thing that the thread does.
    """

    def __init__(
        self,
        pool: ConnectionPool,
        name: str,
        machine: StateMachine[Response],
        lock: AbstractContextManager[Any],
        *,
        shard: int | None = None,
        not_before: float = 0.0,
        is_urgent: Callable[[], bool] = lambda: False,
        after_poll: Callable[[], None] = lambda: None,
        on_shard_count: Callable[[int], None] = lambda _: None,
        on_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self._pool, self._name, self._shard = pool, name, shard
        self._machine, self._lock, self._is_urgent = machine, lock, is_urgent
        self._after_poll, self._on_shard_count, self._on_stop = after_poll, on_shard_count, on_stop
        # Filled by the reader threads. Each protocol's flow control bounds it.
        self._received: deque[tuple[_Stream, Response | Error]] = deque()
        self._wakeup = Wakeup()
        self._connection: Connection | None = None
        self._stream: _Stream | None = None
        # How many streams in a row have failed, and how many got no first response in time.
        self._failures = self._timeouts = 0
        self._retry_at = not_before
        # The kind of error last logged, so that an outage is logged once.
        self._warned: ErrorKind | None = None
        self.thread = threading.Thread(target=self._run, name=f"keylane {name}", daemon=True)

    def wake(self) -> None:
        """Makes the thread poll the machine soon."""
        self._wakeup.notify()

    def _run(self) -> None:
        try:
            while (poll_at := self._poll()) is not None:
                self._after_poll()
                self._wakeup.wait(min(max(poll_at - monotonic(), 0), 60))
                for _ in range(len(self._received)):
                    self._receive(*self._received.popleft())
        except BaseException as error:
            log.exception("%s has stopped", self._name)
            with self._lock:
                self._machine.shut_down(Error(ErrorKind.OTHER, f"{self._name} stopped: {error!r}"))
        finally:
            self._cancel_stream()
            self._release_connection()
            self._after_poll()
            self._on_stop()

    def _poll(self) -> float | None:
        """Sends what is due. Returns the time of the next poll, or `None` to stop."""
        stream, now = self._stream, monotonic()
        if stream and now >= stream.deadline:
            message = f"{stream.address} did not answer in {stream.timeout} s"
            self._timeouts += 1
            self._disconnect(stream, Error(ErrorKind.TIMED_OUT, message))
            return now
        with self._lock:
            requests = self._machine.poll(now)
            action, poll_at = self._machine.action(), self._machine.poll_at()
        if action is Action.STOP:
            return None
        if action is Action.RESET:
            self._cancel_stream()
            return now
        if stream and action is Action.SWITCH_SERVER:
            message = f"{stream.address} has stopped answering"
            self._disconnect(stream, Error(ErrorKind.TIMED_OUT, message))
            return now
        if stream:
            for request in requests:
                stream.requests.put(request)
            if action is Action.HALF_CLOSE:
                stream.requests.put(_END)
            return min(poll_at, stream.deadline)
        if action is not Action.CONNECT:
            return poll_at
        if now < self._retry_at:
            return min(poll_at, self._retry_at)
        self._connect()
        return now

    def _connect(self) -> None:
        with self._lock:
            is_urgent = self._is_urgent()
        servers = self._pool.servers
        timeout = servers.timeout
        if is_urgent:
            # Asking for the leader would block this thread, and so delay the leases' timers.
            connection, shard_count = self._pool.acquire(servers.preferred), None
            # The timeout grows once every address has timed out, since all may be far away.
            rounds = self._timeouts // len(servers)
            timeout = min(timeout, _URGENT_TIMEOUT * (1 + rounds / 2))
        else:
            connection, shard_count = self._pool.acquire_leader(self._shard)
        # The old connection is released only now, so that the pool could hand it out again.
        self._release_connection()
        self._connection = connection
        if shard_count is not None:
            self._on_shard_count(shard_count)
        stream = self._stream = _Stream(connection.address, timeout)
        with self._lock:
            self._machine.on_connect()
        # The reader starts before the call does. If the process is out of threads, it is then our
        # thread that fails to start. When one of gRPC's threads fails to, gRPC hangs at exit.
        calls: SimpleQueue[Iterator[Response]] = SimpleQueue()
        name = f"keylane {self._name} reader"
        threading.Thread(target=self._read, args=(stream, calls), name=name, daemon=True).start()
        method, decode = self._machine.METHOD, self._machine.RESPONSE.FromString
        call = connection.channel.stream(method, iter(stream.requests.get, _END), decode)
        stream.cancel = call.cancel
        calls.put(call)

    def _read(self, stream: "_Stream", calls: SimpleQueue[Iterator[Response]]) -> None:
        """Runs on the reader thread. Passes on each response, and then why the stream ended."""
        error = Error(ErrorKind.UNAVAILABLE, f"{stream.address} ended the stream")
        try:
            for response in calls.get():
                self._received.append((stream, response))
                self.wake()
        except grpc.RpcError as failure:
            error = from_status(failure, stream.address)
        finally:
            self._received.append((stream, error))
            self.wake()

    def _receive(self, stream: "_Stream", response: Response | Error) -> None:
        if stream is not self._stream:
            return
        if isinstance(response, Error):
            self._disconnect(stream, response)
            return
        now = monotonic()
        # The first response only greets the client. The second shows that the stream works.
        if stream.answered_at < math.inf:
            self._failures, self._warned = 0, None
        else:
            stream.answered_at, stream.deadline, self._timeouts = now, math.inf, 0
        with self._lock:
            self._machine.on_response(response, now)

    def _disconnect(self, stream: "_Stream", error: Error) -> None:
        """Ends a stream that has failed, and decides when and where to open the next."""
        with self._lock:
            self._machine.on_disconnect(error)
            reconnects = self._machine.action() is Action.CONNECT
            is_urgent = self._is_urgent()
        now = monotonic()
        if now - stream.answered_at > _HEALTHY_AFTER:
            self._failures, self._warned = 0, None
        # Proxies routinely end streams that work, which deserves no warning.
        is_routine = is_outage(error) and not self._failures and stream.answered_at < math.inf
        if is_routine or error.kind is ErrorKind.OUT_OF_SEQUENCE:
            log.debug("%s opens a new stream: %s", self._name, error)
        elif reconnects and self._warned is not error.kind:
            self._warned = error.kind
            log.warning("%s keeps trying: %s", self._name, error)
        delay = backoff(self._failures // len(self._pool.servers))
        delay = max(delay, min(error.retry_after or 0, 1.0))
        if is_urgent:
            delay = min(delay, _URGENT_BACKOFF) if self._failures else backoff(0)
        self._retry_at = now + delay
        self._failures += 1
        self._cancel_stream()
        if is_outage(error) and self._connection:
            self._pool.servers.mark_failed(self._connection, error)
            self._release_connection(is_broken=True)

    def _cancel_stream(self) -> None:
        if self._stream:
            # Cancel first. The server would take a half-close for a clean shutdown.
            self._stream.cancel()
            self._stream.requests.put(_END)
            self._stream = None

    def _release_connection(self, *, is_broken: bool = False) -> None:
        if self._connection:
            self._pool.release(self._connection, is_broken=is_broken)
            self._connection = None


class _Stream:
    """One gRPC call. A thread of gRPC's takes its requests from `requests`."""

    def __init__(self, address: str, timeout: float) -> None:
        self.address, self.timeout = address, timeout
        # When the first response is due, and when it came. Each is infinite while the other counts.
        self.deadline = monotonic() + timeout
        self.answered_at = math.inf
        self.requests: SimpleQueue[bytes] = SimpleQueue()
        self.cancel: Callable[[], object] = lambda: None
