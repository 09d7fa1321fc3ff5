"""Waits for conditions, however slow the machine is."""

import time
from collections.abc import Callable

import keylane

# On an overloaded machine, elections can keep a cluster busy for minutes.
TIMEOUT = 600


class RunError(Exception):
    """The run cannot go on."""


def eventually(what: str, probe: Callable[[], object]) -> None:
    """Repeats `probe` until it returns something true. An unavailable cluster counts as false."""
    start, cause = time.monotonic(), ""
    while time.monotonic() < start + TIMEOUT:
        try:
            if probe():
                return
        except keylane.Error as error:
            if error.kind not in (keylane.ErrorKind.UNAVAILABLE, keylane.ErrorKind.TIMED_OUT):
                raise
            cause = f" (the last error: {error})"
        # Most probes call the cluster, so a long wait asks less often.
        time.sleep(0.2 + (time.monotonic() - start) / 20)
    raise RunError(f"timed out waiting for {what}{cause}")
