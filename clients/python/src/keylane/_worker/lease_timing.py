"""How long a worker may rely on a lease, and why it may have lost one. No I/O, no clock."""

import math
from typing import NamedTuple

from .lease import Lease

# A timer that is this late shows that the process was not running Python code.
_PAUSE = 0.25


class Deadlines(NamedTuple):
    """In seconds after `Lease.since`."""

    renew: float
    start: float
    stop: float
    hold: float


class LeaseTiming:
    """The server's grace, and the last time that this process stood still."""

    def __init__(self) -> None:
        self.grace = 0.0
        self.resumed_at = -math.inf
        self._paused_for = 0.0
        self._deadlines: tuple[float, float, Deadlines] | None = None

    def of(self, lease: Lease) -> Deadlines:
        """When to renew a lease, until when to start handlers under it, and when to stop them."""
        ttl, grace, known = lease.ttl, self.grace, self._deadlines
        if known and known[0] == ttl and known[1] == grace:
            return known[2]
        if grace:
            hold = min(ttl, grace)
            deadlines = Deadlines(hold / 5, hold / 2, hold * 0.9, hold)
        else:
            deadlines = Deadlines(ttl / 3, ttl, ttl, ttl)
        self._deadlines = ttl, grace, deadlines
        return deadlines

    def woke(self, due: float, now: float) -> None:
        """A timer for `due` has fired, or something else has come first."""
        if now - due >= _PAUSE:
            self.resumed_at, self._paused_for = now, now - due

    def stop_at(self, lease: Lease) -> float:
        """When the lease's handler must be told that it is lost."""
        deadlines = self.of(lease)
        stop_at = lease.since + deadlines.stop
        # A process that stood still through the whole hold is too late to prevent an overlap. The
        # lease is probably still valid, so it asks first. Otherwise a handler that keeps the
        # interpreter's lock for that long would be cancelled on every try.
        slept_through = self.resumed_at - self._paused_for < stop_at
        if self.grace and slept_through and self.resumed_at >= lease.since + deadlines.hold:
            return self.resumed_at + deadlines.renew
        return stop_at

    def explain(self, lease: Lease, otherwise: str) -> str:
        """The likely cause of a loss."""
        if self.resumed_at <= lease.since or self._paused_for < self.of(lease).renew:
            return otherwise
        return (
            f"this process could not renew it for at least {self._paused_for:.1f} s. Probably a "
            "call into C held the GIL, or the process was suspended or starved of processor time. "
            "Move such calls to a subprocess, or raise the queue's lease_timeout and handover_grace"
        )
