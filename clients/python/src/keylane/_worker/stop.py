"""Stops workers in two stages, drain and cancel, either by a call or by SIGTERM and SIGINT."""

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
        self._notify_watchers()

    def cancel(self) -> None:
        """Workers return without waiting for their handlers. Async handlers are cancelled."""
        self._draining = self._cancelled = True
        self._notify_watchers()

    @property
    def is_draining(self) -> bool:
        """Whether `drain` or `cancel` has been called."""
        return self._draining

    def _notify_watchers(self) -> None:
        # A signal may have interrupted code that holds a lock that a watcher needs. So each runs on
        # a new thread, started through `_thread` because `threading` takes locks too.
        for watcher in self._watchers.copy():
            _thread.start_new_thread(watcher, ())


_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# A stop for each running worker that obeys signals, and those of them that run on the main thread.
_signal_stops: list[Stop] = []
_main_thread_stops: list[Stop] = []
# The signal handlers that ours replaced, by signal.
_previous_handlers: dict[int, Any] = {}
# The signal mask of each thread that is forking.
_forking = threading.local()


@contextmanager
def watch(stop: Stop | None, watcher: Callable[[bool], None]) -> Iterator[None]:
    """Calls `watcher(cancelled)` at each stage of `stop`, or of the signals if that is `None`."""
    with _stop_on_signals() if stop is None else nullcontext(stop) as watched:

        def notify() -> None:
            watcher(watched._cancelled)

        watched._watchers.append(notify)
        try:
            if watched.is_draining:
                notify()
            yield
        finally:
            watched._watchers.remove(notify)


@contextmanager
def _stop_on_signals() -> Iterator[Stop]:
    """Yields a `Stop` that the signals trigger.

    Only the main thread can catch signals. While it runs a worker, it catches them for the workers
    of all threads.
    """
    stop = Stop()
    on_main = threading.current_thread() is threading.main_thread()
    _signal_stops.append(stop)
    if on_main:
        _main_thread_stops.append(stop)
        for number in _SIGNALS:
            if number not in _previous_handlers and signal.getsignal(number) not in (
                None,
                signal.SIG_IGN,
            ):
                _previous_handlers[number] = signal.signal(number, _on_signal)
    try:
        yield stop
    finally:
        # In the child of a fork, both lists have been cleared.
        if stop in _signal_stops:
            _signal_stops.remove(stop)
        if stop in _main_thread_stops:
            _main_thread_stops.remove(stop)
            while _previous_handlers and not _main_thread_stops:
                signal.signal(*_previous_handlers.popitem())


def _on_signal(number: int, frame: FrameType | None) -> None:
    for stop in _signal_stops.copy():
        if stop.is_draining:
            stop.cancel()
        else:
            stop.drain()
    # Call the previous handler too, since a framework around the worker may need the signal. Skip
    # those of Python, `asyncio.run` and our producers, which would cut the drain short.
    previous = _previous_handlers.get(number)
    from_asyncio = getattr(getattr(previous, "func", None), "__module__", "") == "asyncio.runners"
    ends_process = from_asyncio or previous in (signal.default_int_handler, flush_and_terminate)
    if callable(previous) and not ends_process:
        previous(number, frame)


def _before_fork() -> None:
    """Blocks the signals until the child has its old handlers back, so that none is lost."""
    has_ours = _previous_handlers or signal.getsignal(signal.SIGTERM) is flush_and_terminate
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if has_ours else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork_in_child() -> None:
    """Restores the previous signal handlers, since the workers run only in the parent."""
    _signal_stops.clear()
    _main_thread_stops.clear()
    while _previous_handlers:
        number, previous = _previous_handlers.popitem()
        if signal.getsignal(number) is _on_signal:
            signal.signal(number, previous)
    if signal.getsignal(signal.SIGTERM) is flush_and_terminate:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
