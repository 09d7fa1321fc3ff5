"""Waking a thread that waits with a timeout.

`queue.SimpleQueue` will not do: if the time runs out while CPython's `get` prepares to wait, it
waits for ever.
"""

import contextlib
import threading


class Bell:
    """Wakes one waiting thread, or the next one to wait."""

    def __init__(self) -> None:
        self._silent = threading.Lock()

    def ring(self) -> None:
        if self._silent.locked():
            with contextlib.suppress(RuntimeError):
                self._silent.release()

    def wait(self, timeout: float) -> None:
        self._silent.acquire(timeout=timeout)
