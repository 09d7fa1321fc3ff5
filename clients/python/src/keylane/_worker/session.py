"""What the workers for threads and for asyncio share: one run of an inbox with its link."""

import inspect
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable

from .. import _limits
from .._errors import Error
from .._producer.handler_sends import HandlerSends
from .._proto import worker_pb2 as pb
from .._transport.pool import Locator
from .._transport.servers import Servers
from .._transport.stream import Link, log
from .delivery import Delivery, Failure
from .inbox import Inbox
from .lease import RunningKeys
from .stop import Stop


class WorkerOptions:
    """How one worker runs. docs/python.md describes the fields."""

    def __init__(
        self,
        servers: Servers,
        queue: str,
        name: str | None,
        concurrency: int | None,
        max_inbox: int,
        min_priority: int,
        stop: Stop | None,
    ) -> None:
        _limits.check_queue(queue)
        _limits.check_range("max_inbox", max_inbox, 1, _limits.INBOX_EVENTS)
        if concurrency is not None:
            _limits.check_range("concurrency", concurrency, 1, max_inbox)
        _limits.check_range("min_priority", min_priority, 0, _limits.TOP_PRIORITY)
        _limits.check_text("the worker's name", name or "", _limits.NAME_BYTES)
        self.servers, self.queue, self.name, self.stop = servers, queue, name, stop
        self.concurrency, self.max_inbox, self.min_priority = concurrency, max_inbox, min_priority

    def hello(self, calls: int, max_events: int = 1, across_keys: bool = False) -> pb.Hello:
        keys = max_events if across_keys else 1
        return pb.Hello(
            queue=self.queue,
            worker=self.name or f"{socket.gethostname()}-{os.getpid()}",
            concurrency=min(calls * keys, self.max_inbox),
            batch=pb.BatchSize(events=max_events, keys=keys) if max_events > 1 else None,
            max_inbox=self.max_inbox,
            min_priority=self.min_priority,
        )

    def calls(self, max_events: int, across_keys: bool) -> int:
        """How many calls of a handler that takes `max_events` events may run at once."""
        _limits.check_range("the size of a batch", max_events, 1, self.max_inbox)
        return self.concurrency or (1 if across_keys else 16)


class Turnstile:
    """A lock for which nobody queues.

    With a plain lock, a waiter gets it while it lacks the interpreter's lock, so that the running
    thread blocks on its next event, and so on: threads then switch at every event.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        while not self._lock.acquire(False):
            time.sleep(0.0002)

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class Shift:
    """An inbox, its link, and the lock between them and the handlers."""

    def __init__(
        self,
        servers: Servers,
        hello: pb.Hello,
        ring: Callable[[], None],
        shared: tuple[Turnstile, RunningKeys] | None = None,
        when_over: Callable[[], None] = lambda: None,
    ) -> None:
        self._lock, keys = shared or (Turnstile(), RunningKeys())
        self._inbox, self._ring = Inbox(hello, keys, ring), ring
        self._name = f"the worker {hello.worker!r} of {hello.queue!r}"
        # The jobs whose handlers have returned, and whose sends are not yet stored.
        self._storing: dict[HandlerSends, list[Delivery]] = {}
        self._link = Link(
            Locator(servers, hello.queue),
            self._name,
            "/keylane.v1.WorkerService/Work",
            pb.WorkResponse,
            self._inbox,
            self._lock,
            after_round=self._log_losses,
            when_over=when_over,
            is_urgent=self._inbox.holds_leases,
        )

    def start(self) -> None:
        self._link.thread.start()

    def next_job(
        self, done: list[Delivery], failure: Failure | None, max_events: int, across_keys: bool
    ) -> list[Delivery] | None:
        """Hands in one job and takes another. Empty means wait for the ring, and `None` go home."""
        inbox = self._inbox
        with self._lock:
            urgent = inbox.finish(done, failure) if done else False
            job = inbox.take(time.monotonic(), max_events, across_keys)
            draining = inbox.is_draining
        if urgent or inbox.wants_poll:
            self._link.wake()
        return None if draining else job

    def finish_when_stored(
        self, job: list[Delivery], failure: Failure | None, sends: HandlerSends
    ) -> None:
        """Hands in a job once its sends have their outcomes. Its keys wait; its handler is free."""

        def stored(error: Error | None) -> None:
            if error is None or failure is not None:
                self._finish_stored(sends, failure)
            else:
                log.warning("a send failed in the handler of %r: %s", job[0], error)
                self._finish_stored(sends, Failure(f"a send of the handler failed: {error}"))

        with self._lock:
            self._storing[sends] = job
        sends.when_settled(stored)

    def stop_waiting_for_sends(self) -> None:
        """Hands back the jobs that wait for their sends."""
        with self._lock:
            waiting = list(self._storing)
        for sends in waiting:
            self._finish_stored(sends, Failure.postpone(0))

    def _finish_stored(self, sends: HandlerSends, failure: Failure | None) -> None:
        with self._lock:
            urgent = self._inbox.finish(self._storing.pop(sends, []), failure)
        if urgent:
            self._link.wake()
        self._ring()

    def _log_losses(self) -> None:
        # Only the link's thread adds to them, so they need no lock.
        while self._inbox.losses:
            cause, keys = self._inbox.losses.popitem()
            more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            message = "%s lost the lease of key %r%s while a handler ran: %s"
            log.warning(message, self._name, keys[0], more, cause)

    def drain(self, abandon: bool = False) -> None:
        with self._lock:
            if abandon:
                self._inbox.abandon()
            self._inbox.drain()
        self._link.wake()

    def join(self) -> Error | None:
        """Blocks until the goodbye is over, and returns why the worker failed, if it did."""
        while self._link.thread.is_alive():
            # Not without a timeout: on Windows that would keep signals out.
            self._link.thread.join(1)
        return self.error

    @property
    def is_draining(self) -> bool:
        return self._inbox.is_draining

    @property
    def error(self) -> Error | None:
        return self._inbox.error


class WrongHandlerError(TypeError):
    """The program is at fault and not the event: the worker stops, and uses no attempt."""


def check_result(result: object) -> None:
    """Keeps a handler that has not really run, or that returns its failure, from being acked."""
    if isinstance(result, BaseException):
        raise result
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        if inspect.iscoroutine(result):
            result.close()
        raise WrongHandlerError(
            f"the handler returned a {type(result).__name__} instead of running it"
        )


def as_failure(error: BaseException, job: list[Delivery]) -> Failure:
    """What an exception out of a handler means for its events."""
    if isinstance(error, Failure):
        return error
    log.warning("the handler failed at %r, of %d events", job[0], len(job), exc_info=error)
    return Failure("".join(traceback.format_exception_only(error)).strip())
