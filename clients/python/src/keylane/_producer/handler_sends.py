"""The events that one call of a handler has sent. Its ack waits for them."""

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

from .._errors import Error
from .batch import Entry
from .event import Receipt

if TYPE_CHECKING:
    from .sender import Sender

_current: ContextVar["HandlerSends | None"] = ContextVar("keylane_handler_sends", default=None)
# Stored events are dropped from the list when it has this many, or has doubled since.
_PRUNE_AT = 1024
# A handler's tasks and threads may send at once, or while it returns.
_lock = threading.Lock()


class HandlerSends:
    """Collects what any producer accepts in a handler's context, until the handler returns."""

    __slots__ = ("_is_closed", "_prune_at", "_sent")

    def __init__(self) -> None:
        self._sent: dict[Entry, Sender] = {}
        self._prune_at = _PRUNE_AT
        self._is_closed = False

    def collect(self) -> None:
        """Call this in the handler's own context, before the handler."""
        _current.set(self)

    def close(self) -> bool:
        """The handler has returned. Says whether it has sent anything."""
        self._is_closed = True
        return bool(self._sent)

    def when_settled(self, callback: Callable[[Error | None], None]) -> None:
        """Calls back once all have outcomes, with the first failure that the handler missed."""
        with _lock:
            sent, self._sent = self._sent, {}
        unsettled = list(sent)

        def advance() -> None:
            while unsettled:
                entry = unsettled.pop()
                if sent[entry].call_when_settled(entry, advance):
                    return
            errors = [sender.take_failure(entry) for entry, sender in sent.items()]
            callback(next(filter(None, errors), None))

        for sender in set(sent.values()):
            sender.hurry()
        advance()


def note_send(sender: "Sender", entry: Entry) -> None:
    """Has the running handler's ack, if there is one, wait for this event."""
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


def is_own_send(entry: Entry) -> bool:
    """Whether the running handler sent this event."""
    return (sends := _current.get()) is not None and entry in sends._sent


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _current.set(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
