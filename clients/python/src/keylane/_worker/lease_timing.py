"""Decides how long a worker may rely on a lease. It does no I/O and reads no clock.

It also detects pauses of the process, as when a call into C holds the GIL. A pause keeps leases
from being renewed, so it is worth naming when one is lost.
"""

import functools
import math
from typing import NamedTuple

from .lease import Lease

# A timer that fires this late shows that the process was paused.
_MIN_PAUSE = 0.25


class Deadlines(NamedTuple):
    """A lease's deadlines, in seconds after `Lease.valid_from`."""

    renew: float  # A renewal is sent by then.
    start: float  # No handler starts after that.
    stop: float  # A running handler is told to stop.
    expire: float  # The server may give the key to another worker.


@functools.lru_cache(maxsize=64)
def deadlines(ttl: float, grace: float) -> Deadlines:
    if not grace:
        return Deadlines(ttl / 3, ttl, ttl, ttl)
    expire = min(ttl, grace)
    return Deadlines(expire / 5, expire / 2, expire * 0.9, expire)


class LeaseTiming:
    """Remembers the server's grace period, and the last pause of this process."""

    def __init__(self) -> None:
        # How long leases outlast a broken stream.
        self.grace = 0.0
        self.pause_ended_at = -math.inf
        self._pause_length = 0.0

    def detect_pause(self, due: float, now: float) -> None:
        """Records a pause if the thread that should have woken by `due` is very late."""
        if now - due >= _MIN_PAUSE:
            self.pause_ended_at, self._pause_length = now, now - due

    def stop_at(self, lease: Lease) -> float:
        """Returns when the lease's handler must be told that the lease is lost."""
        after = deadlines(lease.ttl, self.grace)
        stop_at = lease.valid_from + after.stop
        # If a pause lasted from before that time until after the expiry, it is too late to prevent
        # an overlap. But the lease is probably still valid, so allow time for one renewal.
        # Otherwise a handler that holds the GIL that long would be cancelled on every attempt.
        began_before = self.pause_ended_at - self._pause_length < stop_at
        if self.grace and began_before and self.pause_ended_at >= lease.valid_from + after.expire:
            return self.pause_ended_at + after.renew
        return stop_at

    def cause_of_loss(self, lease: Lease, default: str) -> str:
        """Describes the pause that probably lost the lease, or else returns `default`."""
        was_short = self._pause_length < deadlines(lease.ttl, self.grace).renew
        if was_short or self.pause_ended_at <= lease.valid_from:
            return default
        return (
            f"this process could not renew it for at least {self._pause_length:.1f} s. Probably a "
            "call into C held the GIL, or the process was suspended or starved of processor time. "
            "Move such calls to a subprocess, or raise the queue's lease_timeout and handover_grace"
        )
