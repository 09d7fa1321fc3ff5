"""A gRPC channel that is safe to have open during a `fork()`.

While a thread waits in gRPC for events, gRPC keeps pointers into that thread's stack. In the child
of a fork, the thread is gone and its stack is reused. The child then crashes when gRPC fails the
calls that it has inherited. So no thread may wait in gRPC while the process forks.

Every call here is asynchronous, which leaves the waiting to one thread of gRPC's for each channel.
That thread also runs the calls' callbacks, so a callback that blocks keeps it out of gRPC.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import grpc

T = TypeVar("T")
Metadata = Sequence[tuple[str, str]]

# How long a fork waits for a channel's thread.
_PAUSE_TIMEOUT = 5.0
# With this variable, gRPC pauses its threads itself, which takes a second for each fork.
_GRPC_PAUSES = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower() in ("1", "true", "yes")

# Held during a fork, so that no call starts and no channel closes.
_lock = threading.RLock()
_open: "weakref.WeakSet[Channel]" = weakref.WeakSet()
_fork_is_over = threading.Event()


class Channel:
    """Makes calls whose requests are already encoded. Failed calls raise `grpc.RpcError`."""

    def __init__(self, channel: grpc.Channel, metadata: Metadata) -> None:
        self._channel, self._metadata = channel, tuple(metadata)
        self._pid = os.getpid()
        with _lock:
            _open.add(self)

    def call(self, method: str, request: bytes, decode: Callable[[bytes], T], timeout: float) -> T:
        """Makes a unary call, and waits for its response."""
        start: grpc.UnaryUnaryMultiCallable[bytes, T]
        with _lock:
            start = self._channel.unary_unary(method, None, decode)
            response = start.future(request, timeout, self._metadata)
        return response.result()

    def stream(self, method: str, requests: Iterator[bytes], decode: Callable[[bytes], T]) -> Any:
        """Starts a streaming call. The result iterates over the responses, and has `cancel`."""
        start: grpc.StreamStreamMultiCallable[bytes, T]
        with _lock:
            start = self._channel.stream_stream(method, None, decode)
            return start(requests, metadata=self._metadata)

    def close(self) -> None:
        with _lock:
            _open.discard(self)
            self._channel.close()

    def _pause_until(self, resume: threading.Event) -> None:
        """Blocks the channel's thread in the callback of a call that times out at once."""
        forking_thread, has_run = threading.current_thread(), threading.Event()
        is_paused = False

        def pause(_: object) -> None:
            nonlocal is_paused
            is_paused = threading.current_thread() is not forking_thread
            has_run.set()
            if is_paused:
                resume.wait()

        start: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary("/pause")
        # If the call has already ended, the callback runs on this thread instead.
        while not is_paused:
            has_run.clear()
            call = start.future(b"", timeout=-1)
            call.add_done_callback(pause)
            if not has_run.wait(_PAUSE_TIMEOUT):
                return


def _before_fork() -> None:
    global _fork_is_over
    _lock.acquire()
    _fork_is_over = threading.Event()
    for channel in () if _GRPC_PAUSES else list(_open):
        # An inherited channel has no thread in this process.
        if channel._pid == os.getpid():
            channel._pause_until(_fork_is_over)


def _after_fork_in_parent() -> None:
    _fork_is_over.set()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_lock.release
    )
