"""Storing what producers hold when their process ends, or else ending it with status 1.

A `multiprocessing` child runs no `atexit` hooks, and a `Pool` ends its children with SIGTERM.
"""

import _thread
import atexit
import contextlib
import logging
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
from types import FrameType
from typing import Protocol

from .._transport.stream import log


class Buffered(Protocol):
    def flush(self) -> None: ...

    def close(self) -> None: ...


# The producers that are open, each with the process in which it was last used.
_open: dict[Buffered, int] = {}
_prepared_pid = 0
_is_terminating = False
_CLOSER = "keylane exit"


def close_at_exit(producer: Buffered) -> None:
    """Call this again in each process that uses the producer."""
    _open[producer] = os.getpid()


def forget(producer: Buffered) -> None:
    _open.pop(producer, None)


def prepare() -> None:
    """Call this when sending: a child may make its producers before it knows that it is one."""
    global _prepared_pid
    if multiprocessing.parent_process() is None or _is_terminating:
        return
    on_main = threading.current_thread() is threading.main_thread()
    if on_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, flush_and_terminate)
    if _prepared_pid != (pid := os.getpid()):
        _prepared_pid = pid
        closer = threading.Thread(target=_close_after_threads, name=_CLOSER, daemon=False)
        if multiprocessing.util.is_exiting():
            closer.start()
        else:
            multiprocessing.util.Finalize(None, closer.start, exitpriority=0)


def _close_after_threads() -> None:
    """The child's main thread has returned, and waits for the others. They may still send."""
    while others := [
        it
        for it in threading.enumerate()
        if it is not threading.main_thread()
        and it.name != _CLOSER
        and it.is_alive()
        and not it.daemon
    ]:
        others[0].join()
    _close_all()


def flush_and_terminate(number: int, _: FrameType | None) -> None:
    """A signal handler that lets the signal end the process, once its events are stored."""

    global _is_terminating

    def flush() -> None:
        _store_all(close=False)
        os.kill(os.getpid(), number)

    signal.signal(number, signal.SIG_DFL)
    _is_terminating = True
    # On a thread of its own: the signal may have interrupted code that holds a producer's lock.
    _thread.start_new_thread(flush, ())


def _store_all(*, close: bool) -> bool:
    stored = True
    for producer, pid in _open.copy().items():
        try:
            if pid == os.getpid():
                producer.close() if close else producer.flush()
        except Exception as error:
            log.error("the process ends with events that were not stored: %s", error)
            stored = False
    return stored


def _close_all() -> None:
    if _store_all(close=True):
        return
    # Python has no other way to change the status at this point.
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(1)


# On import, so that it runs after the hooks that the program registers, which may send.
atexit.register(_close_all)
