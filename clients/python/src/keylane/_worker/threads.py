"""The worker whose handlers run on threads."""

import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from .. import _limits
from .._wakeup import Wakeup
from .delivery import Delivery
from .listener import KeyTracker, Listener
from .options import WorkerOptions
from .session import Call, PollingLock, Session, check_result
from .stop import watch

_MAX_THREADS = 1024

_Handler = Callable[[list[Delivery]], object]


class Worker:
    """Handles a queue's events, each key's in order. `Client.worker` makes one.

        def handle(event: keylane.Delivery) -> None:
            print(event.key, event.json())

        keylane.Client().worker("orders").run(handle)

    A handler that returns acks its event, and one that raises fails it. Each `run` method
    reconnects for ever. It returns after the worker is stopped and its last acks are confirmed.
    """

    def __init__(self, options: WorkerOptions) -> None:
        self._options = options

    def run(self, handler: Callable[[Delivery], object]) -> None:
        """Calls `handler` for each event, on `concurrency` threads."""
        _check_handler(handler)
        self._run_pool(self._options, lambda events: handler(events[0]))

    def run_per_key(self, max_events: int, handler: Callable[[list[Delivery]], object]) -> None:
        """Calls `handler` with up to `max_events` consecutive events of one key.

        If it raises, none is acked, and the next call gets a quarter as many. Only an event that
        fails alone can run out of attempts. To fail one event of the list, use `Delivery.fail`.
        """
        _check_handler(handler)
        options = replace(self._options, max_events=max_events)
        self._run_pool(options, lambda events: handler(events.copy()))

    def run_batches(self, max_events: int, handler: Callable[[list[Delivery]], object]) -> None:
        """Like `run_per_key`, but a list holds events of several keys, each key's in order."""
        _check_handler(handler)
        options = replace(self._options, max_events=max_events, across_keys=True)
        self._run_pool(options, lambda events: handler(events.copy()))

    def run_threads(self, threads: int, make_listener: Callable[[int], Listener]) -> None:
        """Runs `threads` threads, each with its own keys and its own listener.

        `make_listener` is called on each thread, with the thread's index. The server sees each
        thread as a separate worker. `concurrency` does not apply.
        """
        _limits.check_range("the number of threads", threads, 1, _MAX_THREADS)
        options, shared = replace(self._options, concurrency=1), (PollingLock(), set[str]())
        wakeups = [Wakeup() for _ in range(threads)]
        sessions = [Session(options, wakeup.notify, shared=shared) for wakeup in wakeups]

        def work(index: int) -> None:
            listener = make_listener(index)
            _check_handler(listener.handle)
            with contextlib.closing(KeyTracker(listener)) as keys:
                self._work(sessions[index], keys.handle, lambda: wakeups[index].wait(keys.expire()))

        self._supervise(sessions, threads, work)

    def _run_pool(self, options: WorkerOptions, handler: _Handler) -> None:
        _limits.check_range("concurrency", options.max_calls, 1, _MAX_THREADS)
        wakeup = Wakeup()
        session = Session(options, wakeup.notify)
        self._supervise(
            [session], options.max_calls, lambda _: self._work(session, handler, wakeup.wait)
        )

    def _work(self, session: Session, handler: _Handler, wait: Callable[[], None]) -> None:
        """The loop of one thread: it runs calls until the session drains."""
        call = None
        while (call := session.next_call(call)) or not session.is_draining:
            if call:
                # A new context for each call keeps its context variables from reaching the next.
                contextvars.copy_context().run(self._run_call, handler, call)
            else:
                wait()
        if session.wrong_handler:
            raise session.wrong_handler

    def _run_call(self, handler: _Handler, call: Call) -> None:
        call.activate()
        try:
            if span := call.span(self._options.queue):
                with span:
                    check_result(handler(call.events))
            else:
                check_result(handler(call.events))
        except BaseException as error:
            call.error = error

    def _supervise(
        self, sessions: Sequence[Session], count: int, work: Callable[[int], None]
    ) -> None:
        """Runs `work` on `count` threads until the sessions stop. If one raises, they all drain."""
        errors: list[BaseException] = []
        cancelled = threading.Event()

        def stop(cancel: bool) -> None:
            if cancel:
                cancelled.set()
            elif not errors and any(session.is_busy for session in sessions):
                self._options.explain_drain()
            for session in sessions:
                session.drain(abandon_running=cancel)

        def run(index: int) -> None:
            try:
                work(index)
            except BaseException as error:
                errors.append(error)
                stop(cancel=False)

        # A thread cannot be cancelled, so one that is abandoned must not keep the process alive.
        threads = [threading.Thread(target=run, args=(n,), daemon=True) for n in range(count)]
        with watch(self._options.stop, stop):
            try:
                for session in sessions:
                    session.start()
                for thread in threads:
                    thread.start()
                for session in sessions:
                    session.join()
                errors += filter(None, [session.error for session in sessions])
                for thread in threads:
                    while thread.is_alive() and not cancelled.is_set():
                        thread.join(0.1)
            finally:
                stop(cancel=True)
        if errors:
            raise errors[0]


def _check_handler(handler: Callable[..., Any]) -> None:
    if not callable(handler) or inspect.iscoroutinefunction(handler):
        raise TypeError("the handler must be a plain function: for async def, use keylane.aio")
