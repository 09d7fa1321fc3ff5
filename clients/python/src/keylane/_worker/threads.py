"""The worker whose handlers run on threads."""

import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

from .. import _limits, _tracing
from .._producer.handler_sends import HandlerSends
from .._wakeup import Bell
from .delivery import Delivery, Failure
from .lease import RunningKeys
from .listener import Guests, Listener
from .session import Shift, Turnstile, WorkerOptions, WrongHandlerError, as_failure, check_result
from .stop import watching

# Each is a thread of the operating system.
_THREADS = 1024


class Worker:
    """Handles a queue's events, each key's in order. Made by `Client.worker`.

        def handle(event: keylane.Delivery) -> None:
            print(event.key, event.json())

        keylane.Client().worker("orders").run(handle)

    A handler that returns acks its event, and one that raises fails it. Each `run` method
    reconnects for ever, and returns once the worker has been stopped and has said goodbye.
    """

    def __init__(self, options: WorkerOptions) -> None:
        self._options = options

    def run(self, handler: Callable[[Delivery], object]) -> None:
        """Calls `handler` for each event, on `concurrency` threads."""
        _check_handler(handler)
        self._run_pool(lambda job: handler(job[0]), 1, across_keys=False)

    def run_per_key(self, max_events: int, handler: Callable[[list[Delivery]], object]) -> None:
        """Calls `handler` with up to `max_events` consecutive events of one key.

        If it raises, none is acked and the next call gets a quarter as many. Only an event that
        fails alone can be exhausted. `Delivery.fail` fails one event instead.
        """
        _check_handler(handler)
        self._run_pool(lambda job: handler(job.copy()), max_events, across_keys=False)

    def run_batches(self, max_events: int, handler: Callable[[list[Delivery]], object]) -> None:
        """As `run_per_key`, but a batch holds events of several keys, each key's in order."""
        _check_handler(handler)
        self._run_pool(lambda job: handler(job.copy()), max_events, across_keys=True)

    def run_threads(self, threads: int, make_listener: Callable[[int], Listener]) -> None:
        """Runs `threads` threads, each with its own keys and its own listener.

        `make_listener` is called on each thread, with its index. The server sees each thread as a
        worker. `concurrency` does not apply.
        """
        _limits.check_range("the number of threads", threads, 1, _THREADS)
        options, shared = self._options, (Turnstile(), RunningKeys())
        bells = [Bell() for _ in range(threads)]
        shifts = [
            Shift(options.servers, options.hello(1), bell.ring, shared)
            for index, bell in enumerate(bells)
        ]

        def work(index: int) -> None:
            listener = make_listener(index)
            _check_handler(listener.handle)
            with contextlib.closing(Guests(listener)) as guests:
                self._work(shifts[index], bells[index], guests.handle, 1, False, guests.tidy)

        self._supervise(shifts, threads, work)

    def _run_pool(
        self, handler: Callable[[list[Delivery]], object], max_events: int, across_keys: bool
    ) -> None:
        options, bell = self._options, Bell()
        calls = options.calls(max_events, across_keys)
        _limits.check_range("concurrency", calls, 1, _THREADS)
        shift = Shift(options.servers, options.hello(calls, max_events, across_keys), bell.ring)
        self._supervise(
            [shift],
            calls,
            lambda _: self._work(shift, bell, handler, max_events, across_keys),
        )

    def _work(
        self,
        shift: Shift,
        bell: Bell,
        handler: Callable[[list[Delivery]], object],
        max_events: int,
        across_keys: bool,
        when_idle: Callable[[], float] = lambda: -1,
    ) -> None:
        job: list[Delivery] | None = []
        failure: Failure | None = None
        while (job := shift.next_job(job or [], failure, max_events, across_keys)) is not None:
            failure = None
            if not job:
                bell.wait(when_idle())
                continue
            sends = HandlerSends()
            try:
                # In a context of its own, so that no context variable reaches the next call.
                contextvars.copy_context().run(self._call, handler, job, sends)
            except WrongHandlerError:
                shift.drain()
                shift.next_job(job, Failure.postpone(0), max_events, across_keys)
                raise
            except BaseException as error:
                failure = as_failure(error, job)
            if sends.close():
                shift.finish_when_stored(job, failure, sends)
                job = []

    def _call(
        self, handler: Callable[[list[Delivery]], object], job: list[Delivery], sends: HandlerSends
    ) -> None:
        sends.collect()
        with _tracing.span(self._options.queue, job):
            if (result := handler(job)) is not None:
                check_result(result)

    def _supervise(self, shifts: Sequence[Shift], count: int, work: Callable[[int], None]) -> None:
        """Runs `work` on `count` threads until the shifts are over."""
        errors: list[BaseException] = []
        cancelled = threading.Event()

        def stop(cancel: bool) -> None:
            if cancel:
                cancelled.set()
            for shift in shifts:
                shift.drain(abandon=cancel)

        def guarded(index: int) -> None:
            try:
                work(index)
            except BaseException as error:
                errors.append(error)
                stop(False)

        # Daemons, since a thread cannot be cancelled and must not keep the process alive.
        threads = [threading.Thread(target=guarded, args=(n,), daemon=True) for n in range(count)]
        with watching(self._options.stop, stop):
            try:
                for shift in shifts:
                    shift.start()
                for thread in threads:
                    thread.start()
                errors += filter(None, [shift.join() for shift in shifts])
                for thread in threads:
                    while thread.is_alive() and not cancelled.is_set():
                        thread.join(0.1)
            finally:
                stop(True)
        if errors:
            raise errors[0]


def _check_handler(handler: Callable[..., Any]) -> None:
    if not callable(handler) or inspect.iscoroutinefunction(handler):
        raise TypeError("the handler must be a plain function: for async def, use keylane.aio")
