"""Flushes open producers when their process ends. If an event then fails, the exit status is 1.

There are three ways for a process to end, and each needs its own hook:

- An ordinary process runs `atexit` hooks.
- A `multiprocessing` child skips those, but runs the finalizers of `multiprocessing.util`.
- A `multiprocessing.Pool` ends its children with SIGTERM.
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

from .._log import log


class Flushable(Protocol):
    def flush(self, *, closing: bool = False) -> None: ...


_CLOSER_THREAD = "keylane exit"

# Each open producer, with the id of the process that last used it.
_open: dict[Flushable, int] = {}
_installed_in_pid = 0
_is_terminating = False


def register(sender: Flushable) -> None:
    """Closes the producer when this process ends. A forked child must register it again."""
    _open[sender] = os.getpid()


def unregister(sender: Flushable) -> None:
    _open.pop(sender, None)


def install_in_child() -> None:
    """Installs the hooks for a `multiprocessing` child, if this process is one.

    Call it when sending. A spawned child may make its producers while it imports the main module,
    and at that point `multiprocessing` does not yet say that it is a child.
    """
    global _installed_in_pid
    if multiprocessing.parent_process() is None or _is_terminating:
        return
    on_main = threading.current_thread() is threading.main_thread()
    if on_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, flush_and_terminate)
    if _installed_in_pid != (pid := os.getpid()):
        _installed_in_pid = pid
        closer = threading.Thread(target=_close_after_threads, name=_CLOSER_THREAD, daemon=False)
        if multiprocessing.util.is_exiting():
            closer.start()
        else:
            multiprocessing.util.Finalize(None, closer.start, exitpriority=0)


def _close_after_threads() -> None:
    """Closes the producers once the child's other threads have ended, since those may send."""
    while others := [
        it
        for it in threading.enumerate()
        if it is not threading.main_thread()
        and it.name != _CLOSER_THREAD
        and it.is_alive()
        and not it.daemon
    ]:
        others[0].join()
    _close_all()


def flush_and_terminate(number: int, _: FrameType | None) -> None:
    """A signal handler that flushes the producers, and then lets the signal end the process."""
    global _is_terminating

    def flush() -> None:
        _flush_all(closing=False)
        os.kill(os.getpid(), number)

    signal.signal(number, signal.SIG_DFL)
    _is_terminating = True
    # It needs its own thread: the signal may have interrupted code that holds a producer's lock.
    _thread.start_new_thread(flush, ())


def _flush_all(*, closing: bool) -> bool:
    """Returns whether every event was stored."""
    all_stored = True
    for sender, pid in _open.copy().items():
        try:
            if pid == os.getpid():
                sender.flush(closing=closing)
        except Exception as error:
            log.error("the process ends with events that were not stored: %s", error)
            all_stored = False
    return all_stored


def _close_all() -> None:
    try:
        if _flush_all(closing=True):
            return
    except KeyboardInterrupt:
        log.error("the process was interrupted, and ends with events that may not be stored")
    # Only `os._exit` can still change the exit status. It flushes no output, so do that first.
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(1)


# Hooks run in reverse order. Registering on import puts this one after the program's own hooks,
# which may send.
atexit.register(_close_all)
