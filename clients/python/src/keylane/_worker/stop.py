"""Stopping workers in two stages, by a call or by SIGTERM and SIGINT."""

import _thread
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

from .._producer.exit_hooks import flush_and_terminate


class Stop:
    """Stops the workers that it is given to. Any thread, task or signal handler may use it."""

    def __init__(self) -> None:
        self._draining = self._cancelled = False
        self._watchers: list[Callable[[], None]] = []

    def drain(self) -> None:
        """Workers finish the events that they have started, hand back the rest, and return."""
        self._draining = True
        self._tell()

    def cancel(self) -> None:
        """Workers return without waiting for their handlers. Async handlers are cancelled."""
        self._draining = self._cancelled = True
        self._tell()

    @property
    def is_draining(self) -> bool:
        """Whether `drain` or `cancel` has been called."""
        return self._draining

    def _tell(self) -> None:
        # On a thread of their own, started without a lock: a signal may have interrupted the very
        # code that holds the locks that they need.
        for watcher in self._watchers.copy():
            _thread.start_new_thread(watcher, ())


# The stops of the running workers that were given none, and the handlers that ours replaced.
_signalled: list[Stop] = []
_replaced: dict[int, Any] = {}
_on_main_thread: list[Stop] = []
_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# The signal mask of each thread that is forking.
_forking = threading.local()


@contextmanager
def watching(stop: Stop | None, watcher: Callable[[bool], None]) -> Iterator[None]:
    """Meanwhile, calls `watcher(cancelled)` at each stage. With no `stop`, signals are the stop."""
    with _by_signals() if stop is None else nullcontext(stop) as watched:

        def tell() -> None:
            watcher(watched._cancelled)

        watched._watchers.append(tell)
        try:
            if watched.is_draining:
                tell()
            yield
        finally:
            watched._watchers.remove(tell)


@contextmanager
def _by_signals() -> Iterator[Stop]:
    """Only the main thread can catch signals. It does so for the workers of all threads."""
    stop = Stop()
    on_main = threading.current_thread() is threading.main_thread()
    _signalled.append(stop)
    if on_main:
        _on_main_thread.append(stop)
        for number in _SIGNALS:
            if number not in _replaced and signal.getsignal(number) not in (None, signal.SIG_IGN):
                _replaced[number] = signal.signal(number, _on_signal)
    try:
        yield stop
    finally:
        # Neither list has it in the child of a fork.
        if stop in _signalled:
            _signalled.remove(stop)
        if stop in _on_main_thread:
            _on_main_thread.remove(stop)
            while _replaced and not _on_main_thread:
                signal.signal(*_replaced.popitem())


def _on_signal(number: int, frame: FrameType | None) -> None:
    for stop in _signalled.copy():
        if stop.is_draining:
            stop.cancel()
        else:
            stop.drain()
    # A framework that the worker runs in must hear of it too. The handlers of Python, of
    # `asyncio.run` and of our producers would only cut the drain short.
    earlier = _replaced.get(number)
    from_asyncio = getattr(getattr(earlier, "func", None), "__module__", "") == "asyncio.runners"
    is_final = from_asyncio or earlier in (signal.default_int_handler, flush_and_terminate)
    if callable(earlier) and not is_final:
        earlier(number, frame)


def _before_fork() -> None:
    """A signal that reached the child before it has the old handlers back would be lost."""
    has_ours = _replaced or signal.getsignal(signal.SIGTERM) is flush_and_terminate
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if has_ours else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork_in_child() -> None:
    """The workers stay with the parent, so in the child the signals mean what they did before."""
    _signalled.clear()
    _on_main_thread.clear()
    while _replaced:
        number, earlier = _replaced.popitem()
        if signal.getsignal(number) is _on_signal:
            signal.signal(number, earlier)
    if signal.getsignal(signal.SIGTERM) is flush_and_terminate:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
