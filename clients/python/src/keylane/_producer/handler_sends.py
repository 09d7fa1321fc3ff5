"""Tracks the events that a handler sends, so that its ack can wait until they are stored.

A context variable says which handler call is running. Every producer records its events there.
"""

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol

from .._errors import Error
from .batch import Entry
from .event import Receipt


class EntrySender(Protocol):
    """What this module needs of the producer that sends an event."""

    def subscribe(self, entry: Entry, callback: Callable[[], None]) -> bool: ...
    def take_failure(self, entry: Entry) -> Error | None: ...
    def skip_linger(self) -> None: ...


_current: ContextVar["HandlerSends | None"] = ContextVar("keylane_handler_sends", default=None)
# A handler may send without end, so stored events are forgotten: first when there are this many
# events, and then whenever their number has doubled.
_PRUNE_AT = 1024
# A handler's tasks and threads may send at the same time, or while the handler returns.
_lock = threading.Lock()


class HandlerSends:
    """The events that one call of a handler has sent, with any producer."""

    __slots__ = ("_is_closed", "_prune_at", "_sent")

    def __init__(self) -> None:
        self._sent: dict[Entry, EntrySender] = {}
        self._prune_at = _PRUNE_AT
        self._is_closed = False

    def activate(self) -> None:
        """Starts recording the sends of the current context. Call it just before the handler."""
        _current.set(self)

    def close(self) -> bool:
        """Stops recording, because the handler has returned. Returns whether it sent anything."""
        self._is_closed = True
        return bool(self._sent)

    def when_done(self, callback: Callable[[Error | None], None]) -> None:
        """Calls back once every event has its outcome, which may be at once.

        The callback gets the first failure that was not raised to the handler.
        """
        with _lock:
            sent, self._sent = self._sent, {}
        remaining = list(sent)

        def advance() -> None:
            while remaining:
                entry = remaining.pop()
                if sent[entry].subscribe(entry, advance):
                    return
            errors = [sender.take_failure(entry) for entry, sender in sent.items()]
            callback(next(filter(None, errors), None))

        for sender in set(sent.values()):
            sender.skip_linger()
        advance()


def record(sender: EntrySender, entry: Entry) -> None:
    """If a handler is running in this context, makes its ack wait for the event."""
    if (sends := _current.get()) is None:
        return
    with _lock:
        if sends._is_closed:
            return
        sends._sent[entry] = sender
        if len(sends._sent) >= sends._prune_at:
            sent = sends._sent.items()
            sends._sent = {it: by for it, by in sent if not isinstance(it.outcome, Receipt)}
            sends._prune_at = max(_PRUNE_AT, 2 * len(sends._sent))


def is_from_current_handler(entry: Entry) -> bool:
    return (sends := _current.get()) is not None and entry in sends._sent


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    _current.set(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
