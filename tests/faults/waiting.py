"""Waits for conditions, however slow the machine is."""

import time
from collections.abc import Callable

import keylane

TIMEOUT = 240


class RunError(Exception):
    """The run cannot go on."""


def eventually(what: str, probe: Callable[[], object]) -> None:
    """Repeats `probe` until it returns something true. An unavailable cluster counts as false."""
    deadline, cause = time.monotonic() + TIMEOUT, ""
    while time.monotonic() < deadline:
        try:
            if probe():
                return
        except keylane.Error as error:
            if error.kind not in (keylane.ErrorKind.UNAVAILABLE, keylane.ErrorKind.TIMED_OUT):
                raise
            cause = f" (the last error: {error})"
        time.sleep(0.2)
    raise RunError(f"timed out waiting for {what}{cause}")
