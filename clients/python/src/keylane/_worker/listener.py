"""The listeners of `Worker.run_threads`, and the tracking of which keys each of them has."""

import abc
from collections import OrderedDict
from typing import NamedTuple

from .. import _limits
from .._clock import monotonic
from .._log import log
from .delivery import Delivery

# A key leaves after this long without an event. It matches the default of `affinity_idle`.
_IDLE_TIMEOUT = 60.0


class Listener(abc.ABC):
    """The handler of one thread of `Worker.run_threads`. All its methods run on that thread.

    Between `key_arrived` and `key_left`, no other listener or worker handles the key, and none of
    its events is repeated. So whatever you cache about the key stays valid for that time.
    """

    @abc.abstractmethod
    def handle(self, event: Delivery) -> None:
        """Handles one event, as the handler of `Worker.run` does."""

    def key_arrived(self, key: str) -> None:  # noqa: B027 - optional
        """Called before this listener handles a key that it does not have yet."""

    def key_left(self, key: str) -> None:  # noqa: B027 - optional
        """Called when the key has been idle for a minute, or the worker stops.

        If the key has been elsewhere or an event is repeated, it leaves and then arrives again.
        """


class _KeyUse(NamedTuple):
    token: int
    highest_id: int
    used_at: float


class KeyTracker:
    """Runs a listener, and tells it when keys arrive and leave."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        # The least recently used key comes first.
        self._keys: OrderedDict[str, _KeyUse] = OrderedDict()

    def handle(self, events: list[Delivery]) -> object:
        event = events[0]
        if event.key:
            self._record(event)
        return self._listener.handle(event)

    def expire(self) -> float:
        """Removes idle keys. Returns the number of seconds until it should be called again."""
        while self._keys:
            key, use = next(iter(self._keys.items()))
            remaining = use.used_at + _IDLE_TIMEOUT - monotonic()
            if remaining > 0 and len(self._keys) <= _limits.IDLE_ASSIGNMENTS:
                return remaining
            self._remove(key)
        return _IDLE_TIMEOUT

    def close(self) -> None:
        for key in list(self._keys):
            self._remove(key)

    def _record(self, event: Delivery) -> None:
        self.expire()
        key, highest_id = event.key, event.id
        use = self._keys.get(key)
        # The cache is valid under the same lease, or under the next one if nothing is repeated.
        if use and (
            use.token == event.token or (event._lease.is_returning and event.id > use.highest_id)
        ):
            highest_id = max(highest_id, use.highest_id)
        else:
            if use:
                self._remove(key)
            self._listener.key_arrived(key)
        self._keys[key] = _KeyUse(event.token, highest_id, monotonic())
        self._keys.move_to_end(key)

    def _remove(self, key: str) -> None:
        del self._keys[key]
        try:
            self._listener.key_left(key)
        except Exception:
            log.exception("a listener's key_left failed")
