"""Lets the child of a fork notice that it is one, and leave its parent's connections alone."""

import math
import os

from ._clock import monotonic

# A server written in C, such as uWSGI, may fork without running Python's hooks. So the cached
# process id also expires, in less time than a fork takes.
_PID_LIFETIME = 0.00005

_pid, _pid_expires_at = 0, -math.inf
_inherited: list[object] = []


def leak(inherited: object) -> None:
    """Keeps an object that came from the parent alive for the life of the child.

    Collecting it would cancel gRPC calls, on sockets that the parent still uses.
    """
    _inherited.append(inherited)


def getpid() -> int:
    """Returns `os.getpid()`, but makes that system call too rarely to slow down `send`."""
    global _pid, _pid_expires_at
    if (now := monotonic()) >= _pid_expires_at:
        _pid, _pid_expires_at = os.getpid(), now + _PID_LIFETIME
    return _pid


def _forget_pid() -> None:
    global _pid_expires_at
    _pid_expires_at = -math.inf


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pid)
