"""Listeners: objects that each have a thread and keys of their own."""

import abc
from collections import OrderedDict
from time import monotonic
from typing import NamedTuple

from .. import _limits
from .._transport.stream import log
from .delivery import Delivery

# A key leaves after this long without an event: the default of the queue's `affinity_idle`.
_IDLE = 60.0


class Listener(abc.ABC):
    """The handler of one thread of `Worker.run_threads`. All its methods run on that thread.

    Between `key_arrived` and `key_left`, every event of the key that is handled anywhere is handled
    here, once. So what is cached about a key in between is never out of date.
    """

    @abc.abstractmethod
    def handle(self, event: Delivery) -> None:
        """Handles one event, as the handler of `Worker.run` does."""

    def key_arrived(self, key: str) -> None:  # noqa: B027 - optional
        """Called before the first event of a key's stay."""

    def key_left(self, key: str) -> None:  # noqa: B027 - optional
        """Called when the key has been idle for a minute, or the worker stops.

        Also before it arrives again, if it has been elsewhere or an event is repeated.
        """


class _Stay(NamedTuple):
    token: int
    highest_id: int
    used_at: float


class Guests:
    """A listener, and the keys that it has been told are with it."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        # The longest idle first.
        self._stays: OrderedDict[str, _Stay] = OrderedDict()

    def handle(self, job: list[Delivery]) -> object:
        event = job[0]
        if event.key:
            self._welcome(event)
        return self._listener.handle(event)

    def tidy(self) -> float:
        """Lets idle keys go, and says in how many seconds to do so again."""
        while self._stays:
            key, stay = next(iter(self._stays.items()))
            left = stay.used_at + _IDLE - monotonic()
            if left > 0 and len(self._stays) <= _limits.IDLE_ASSIGNMENTS:
                return left
            self._dismiss(key)
        return _IDLE

    def close(self) -> None:
        for key in list(self._stays):
            self._dismiss(key)

    def _welcome(self, event: Delivery) -> None:
        self.tidy()
        key, highest_id = event.key, event.id
        stay = self._stays.get(key)
        if stay and (
            stay.token == event.token or (event._lease.returning and event.id > stay.highest_id)
        ):
            highest_id = max(highest_id, stay.highest_id)
        else:
            if stay:
                self._dismiss(key)
            self._listener.key_arrived(key)
        self._stays[key] = _Stay(event.token, highest_id, monotonic())
        self._stays.move_to_end(key)

    def _dismiss(self, key: str) -> None:
        del self._stays[key]
        try:
            self._listener.key_left(key)
        except Exception:
            log.exception("a listener's key_left failed")
