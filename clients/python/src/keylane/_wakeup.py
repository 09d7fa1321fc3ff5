"""Waking a thread or an event loop from another thread."""

import asyncio
import contextlib
import threading
from collections.abc import Callable


class Wakeup:
    """Wakes one waiting thread. If none is waiting, the next `wait` returns at once.

    `queue.SimpleQueue` cannot replace this: in CPython, its `get` blocks for ever if the timeout
    expires just before it starts to wait.
    """

    def __init__(self) -> None:
        # Unlocked means that a notification is pending.
        self._lock = threading.Lock()

    def notify(self) -> None:
        if self._lock.locked():
            # Another thread may release it first.
            with contextlib.suppress(RuntimeError):
                self._lock.release()

    def wait(self, timeout: float = -1) -> None:
        self._lock.acquire(timeout=timeout)


def on_running_loop(callback: Callable[[], object]) -> Callable[[], None]:
    """Returns a function that schedules `callback` on the current event loop.

    Any thread may call that function. It does nothing once the loop is closed.
    """
    loop = asyncio.get_running_loop()

    def schedule() -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)

    return schedule
