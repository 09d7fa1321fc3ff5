"""Tracks the events that a handler sends, so that its ack can wait until they are stored.

A context variable says which handler call is running. Every producer records its events there.
"""

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol

from .._errors import Error
from .block import EventRef


class EventSender(Protocol):
    """What this module needs of the producer that sends an event."""

    def subscribe(self, event: EventRef, callback: Callable[[], None]) -> bool: ...
    def take_failure(self, event: EventRef) -> Error | None: ...
    def skip_linger(self) -> None: ...


_current: ContextVar["HandlerSends | None"] = ContextVar("keylane_handler_sends", default=None)
# A handler may send without end, so stored events are forgotten: first when there are this many
# events, and then whenever their number has doubled.
_PRUNE_AT = 1024
# A handler's tasks and threads may send at the same time, or while the handler returns.
_lock = threading.Lock()


class HandlerSends:
    """The events that one call of a handler has sent, with any producer."""

    __slots__ = ("_prune_at", "is_over", "sent")

    # The worker's `Call` sets these two, which saves a second constructor for each event. `sent` is
    # `None` until the first send.
    sent: dict[EventRef, EventSender] | None
    # The handler has returned, so later sends are not recorded.
    is_over: bool
    # Set at the first send.
    _prune_at: int

    def activate(self) -> None:
        """Starts recording the sends of the current context. Call it just before the handler."""
        _current.set(self)

    def when_done(self, callback: Callable[[Error | None], None]) -> None:
        """Calls back once every event has its outcome, which may be at once.

        The callback gets the first failure that was not raised to the handler.
        """
        with _lock:
            sent, self.sent = self.sent or {}, None
        remaining = list(sent)

        def advance() -> None:
            while remaining:
                event = remaining.pop()
                if sent[event].subscribe(event, advance):
                    return
            errors = [sender.take_failure(event) for event, sender in sent.items()]
            callback(next(filter(None, errors), None))

        for sender in set(sent.values()):
            sender.skip_linger()
        advance()


def record(sender: EventSender, event: EventRef) -> None:
    """If a handler is running in this context, makes its ack wait for the event."""
    if (sends := _current.get()) is None:
        return
    with _lock:
        if sends.is_over:
            return
        if sends.sent is None:
            sends.sent, sends._prune_at = {}, _PRUNE_AT
        sends.sent[event] = sender
        if len(sends.sent) >= sends._prune_at:
            sent = sends.sent.items()
            sends.sent = {it: by for it, by in sent if not _is_stored(it)}
            sends._prune_at = max(_PRUNE_AT, 2 * len(sends.sent))


def _is_stored(event: EventRef) -> bool:
    block, index = event
    return not isinstance(block.outcome(index), Error | None)


def is_from_current_handler(event: EventRef) -> bool:
    return (sends := _current.get()) is not None and event in (sends.sent or ())


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    _current.set(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
