"""The core of both workers: it hands out calls, and turns their results into acks and nacks.

A session owns one inbox, the stream driver that feeds it, and the lock that handlers share with
that driver. How a handler is run is left to `threads` and `aio`.
"""

import inspect
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from .. import _tracing
from .._clock import monotonic
from .._errors import Error
from .._log import log
from .._producer.handler_sends import HandlerSends
from .._transport.pool import ConnectionPool
from .._transport.stream import StreamDriver
from .delivery import Delivery
from .failure import Failure
from .inbox import Inbox
from .options import WorkerOptions


class Call(HandlerSends):
    """One call of a handler: its events, what it has sent, and how it went."""

    __slots__ = ("error", "events", "has_returned", "is_interrupted")

    def __init__(self, events: list[Delivery]) -> None:
        self.events = events
        # What the handler raised.
        self.error: BaseException | None = None
        self.has_returned = False
        # The handler was cancelled. Its events go back, and use no attempt.
        self.is_interrupted = False
        self.sent, self.is_over = None, False

    def span(self, queue: str) -> AbstractContextManager[Any] | None:
        """Returns the span in which the handler must run, if it needs one."""
        for event in self.events:
            if _tracing.is_traced(event._event.headers):
                return _tracing.span(queue, [each.headers for each in self.events])
        return None

    def take_events(self) -> list[Delivery]:
        """Empties a finished call. A task that its handler started can keep the call alive."""
        events, self.events, self.error = self.events, [], None
        return events


class WrongHandlerError(TypeError):
    """The handler is of the wrong kind, such as `async def` under the worker for threads.

    That is no fault of the event, so the worker stops and the event uses no attempt.
    """


def check_result(result: object) -> None:
    """Raises if a handler returned an exception, or returned work that it has not done."""
    if result is None:
        return
    if isinstance(result, BaseException):
        raise result
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        if inspect.iscoroutine(result):
            result.close()
        raise WrongHandlerError(
            f"the handler returned a {type(result).__name__} instead of running it"
        )


class PollingLock:
    """A lock whose waiters sleep and try again, instead of queuing.

    A plain lock causes a convoy here. It passes to a waiter that does not have the GIL, so the
    running thread blocks at its next event, and from then on threads switch at every event.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.release = self._lock.release

    def acquire(self) -> None:
        while not self._lock.acquire(False):
            time.sleep(0.0002)

    __enter__ = acquire

    def __exit__(self, _type: object, _error: object, _traceback: object) -> None:
        self.release()


class Session:
    """One worker as the server sees it, from the first stream until it has drained.

    The callbacks may be called on any thread, and with the lock held:

    - `wake_handler`, when an idle handler should call `next_call`.
    - `on_loss`, when the lease of a running call is lost.
    - `on_stop`, when the last stream has ended.

    Sessions that are given the same `shared` never run one key at the same time.
    """

    def __init__(
        self,
        options: WorkerOptions,
        wake_handler: Callable[[], None],
        *,
        on_loss: Callable[[], None] = lambda: None,
        on_stop: Callable[[], None] = lambda: None,
        shared: tuple[PollingLock, set[str]] | None = None,
    ) -> None:
        hello = options.hello()
        self._options, self._wake_handler = options, wake_handler
        self._name = f"the worker {hello.worker!r} of {hello.queue!r}"
        self._lock, running_keys = shared or (PollingLock(), set())
        self._inbox = Inbox(hello, running_keys, wake_handler, on_loss, self._lock)
        # The calls that have returned, and whose sends are not stored yet.
        self._awaiting_sends: set[Call] = set()
        self._waits_for_sends = True
        self.wrong_handler: WrongHandlerError | None = None
        self._driver = StreamDriver(
            ConnectionPool(options.servers, options.queue),
            self._name,
            self._inbox,
            self._lock,
            is_urgent=self._inbox.has_valid_leases,
            after_poll=self._log_losses,
            on_stop=on_stop,
        )

    def start(self) -> None:
        self._driver.thread.start()

    def next_call(self, finished: Call | None) -> Call | None:
        """Records the result of `finished`, and returns another call if events are ready.

        Doing both in one step takes the lock only once for each event.
        """
        inbox, failure, needs_poll = self._inbox, None, False
        if finished is not None:
            finished.is_over = True
            if finished.error is not None or finished.is_interrupted:
                failure = self._failure_of(finished)
            if finished.sent is not None:
                self._finish_after_sends(finished, failure)
                finished = None
        # A `with` block would cost a twentieth of the time that an event takes.
        self._lock.acquire()
        try:
            now = monotonic()
            if finished is not None:
                handled = finished.take_events()
                if failure is None and (events := inbox.continue_turn(handled, now)):
                    return Call(events)
                needs_poll = inbox.finish(handled, failure)
            events = inbox.take(now, self._options.max_events, self._options.across_keys)
        finally:
            self._lock.release()
        if needs_poll or inbox.must_send:
            self._driver.wake()
        return Call(events) if events else None

    def _failure_of(self, call: Call) -> Failure:
        error = call.error
        if isinstance(error, WrongHandlerError):
            self.wrong_handler = error
            self.drain()
            return Failure.postpone(0)
        if call.is_interrupted or error is None:
            return Failure.postpone(0)
        if isinstance(error, Failure):
            return error
        others = f" and {len(call.events) - 1} more" if len(call.events) > 1 else ""
        message = "the handler of %r failed at %r%s"
        log.warning(message, self._options.queue, call.events[0], others, exc_info=error)
        return Failure("".join(traceback.format_exception_only(error)).strip())

    def _finish_after_sends(self, call: Call, failure: Failure | None) -> None:
        """Finishes a call once its sends have outcomes. Its keys wait, but its handler is free."""
        first = call.events[0]

        def sends_are_done(error: Error | None) -> None:
            if error is None or failure is not None:
                self._finish_awaiting(call, failure)
            else:
                log.warning("a send failed in the handler of %r: %s", first, error)
                self._finish_awaiting(call, Failure(f"a send of the handler failed: {error}"))

        with self._lock:
            self._awaiting_sends.add(call)
            for event in call.events:
                event._lease.returned_before = event._position + 1
        call.when_done(sends_are_done)
        if not self._waits_for_sends:
            self._finish_awaiting(call, Failure.postpone(0))

    def stop_waiting_for_sends(self) -> None:
        """Hands back the events of every call that waits for its sends, now or later."""
        with self._lock:
            self._waits_for_sends = False
            calls = list(self._awaiting_sends)
        for call in calls:
            self._finish_awaiting(call, Failure.postpone(0))

    def _finish_awaiting(self, call: Call, failure: Failure | None) -> None:
        with self._lock:
            if call not in self._awaiting_sends:
                return
            self._awaiting_sends.remove(call)
            needs_poll = self._inbox.finish(call.take_events(), failure)
        if needs_poll:
            self._driver.wake()
        self._wake_handler()

    def _log_losses(self) -> None:
        # This needs no lock, because only the driver's thread adds to `losses`.
        while self._inbox.losses:
            cause, keys = self._inbox.losses.popitem()
            more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            message = "%s lost the lease of key %r%s while a handler ran: %s"
            log.warning(message, self._name, keys[0], more, cause)

    def drain(self, *, abandon_running: bool = False) -> None:
        """Starts no more calls. The session stops when the running ones finish or are abandoned."""
        with self._lock:
            if abandon_running:
                self._inbox.abandon_running()
            self._inbox.drain()
        self._driver.wake()

    def join(self) -> None:
        """Blocks until the session has stopped."""
        while self._driver.thread.is_alive():
            # On Windows, a join without a timeout would block signals.
            self._driver.thread.join(1)

    @property
    def is_busy(self) -> bool:
        """Whether a handler has events."""
        return self._inbox.is_busy

    @property
    def is_draining(self) -> bool:
        return self._inbox.is_draining

    @property
    def error(self) -> Exception | None:
        """What `run` must raise once the session has stopped."""
        return self.wrong_handler or self._inbox.error
