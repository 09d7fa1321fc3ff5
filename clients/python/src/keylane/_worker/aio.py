"""The worker whose handlers run on an asyncio event loop."""

import asyncio
import contextvars
import inspect
import sys
import threading
import types
import weakref
from collections.abc import Awaitable, Callable, Generator
from dataclasses import replace
from time import monotonic
from typing import Any

from .. import _tracing
from .._wakeup import on_running_loop
from .delivery import Delivery
from .options import WorkerOptions
from .session import Call, Session, WrongHandlerError, check_result
from .stop import watch

# Handlers that never wait keep the event loop for about this long in all. Threads switch as often.
_TIME_SLICE = 0.005
# What `_run_calls` yields when a call is over. All else that it yields is for the event loop.
_CALL_IS_OVER = object()


class AsyncWorker:
    """Handles a queue's events, each key's in order. `aio.Client.worker` makes one.

        async def handle(event: keylane.Delivery) -> None:
            print(event.key, event.json())

        await keylane.aio.Client().worker("orders").run(handle)

    The methods work like those of `keylane.Worker`. Cancelling one cancels the running handlers,
    and hands their events back. A handler is also cancelled when its lease is lost.
    """

    def __init__(self, options: WorkerOptions) -> None:
        self._options = options

    async def run(self, handler: Callable[[Delivery], Awaitable[object]]) -> None:
        """Awaits `handler` for each event, up to `concurrency` at once."""
        await _TaskPool(self._options, lambda events: handler(events[0])).run()

    async def run_per_key(
        self, max_events: int, handler: Callable[[list[Delivery]], Awaitable[object]]
    ) -> None:
        """Awaits `handler` with up to `max_events` consecutive events of one key."""
        options = replace(self._options, max_events=max_events)
        await _TaskPool(options, lambda events: handler(events.copy())).run()

    async def run_batches(
        self, max_events: int, handler: Callable[[list[Delivery]], Awaitable[object]]
    ) -> None:
        """Like `run_per_key`, but a list holds events of several keys, each key's in order."""
        options = replace(self._options, max_events=max_events, across_keys=True)
        await _TaskPool(options, lambda events: handler(events.copy())).run()


class _TaskPool:
    """Runs the calls of the handler in tasks, so that cancelling one call cannot hit a later one.

    A task costs more than a call that never waits, so it runs such calls one after another. It ends
    after a call that has waited, or that could still reach the task.

    A task whose handler returns starts the next task itself, which saves a turn of the event loop.
    Every other ending goes through the task's done callback, which also runs if the task was
    cancelled before it started.
    """

    def __init__(
        self, options: WorkerOptions, handler: Callable[[list[Delivery]], Awaitable[object]]
    ) -> None:
        self._options, self._handler, self._max_calls = options, handler, options.max_calls
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        # Each task gets a copy of the context in which `run` was called.
        self._context = contextvars.copy_context()
        self._calls: dict[asyncio.Task[None], Call] = {}
        self._start_calls_soon = on_running_loop(self._start_calls)
        # The extra turn lets a handler that awaits `Delivery.lost` resume before it is cancelled.
        self._cancel_lost_soon = on_running_loop(lambda: self._loop.call_soon(self._cancel_lost))
        self._has_loss = self._is_cancelled = False
        self._error: Exception | None = None
        self._stopped = asyncio.Event()
        self._session = Session(
            options, self._wake, on_loss=self._on_loss, on_stop=on_running_loop(self._stopped.set)
        )

    async def run(self) -> None:
        cancel_soon = on_running_loop(self._cancel_all)

        def stop(cancel: bool) -> None:
            self._session.drain()
            if cancel:
                cancel_soon()

        with watch(self._options.stop, stop):
            self._session.start()
            try:
                await self._stopped.wait()
            finally:
                self._cancel_all()
                if self._calls:
                    await asyncio.wait(list(self._calls))
                await self._stopped.wait()
        if error := self._error or self._session.error:
            raise error

    def _wake(self) -> None:
        # On the loop's thread, only `_start_calls` makes events ready, and it takes them itself.
        if threading.get_ident() != self._loop_thread:
            self._start_calls_soon()

    def _start_calls(self, finished: Call | None = None) -> None:
        """Records the result of `finished`, and starts as many calls as may run."""
        calls = self._calls
        try:
            while len(calls) < self._max_calls and (call := self._session.next_call(finished)):
                finished = None
                task = self._context.copy().run(self._loop.create_task, self._run_task(call))
                task.add_done_callback(self._on_task_done, context=self._context)
                calls[task] = call
        except Exception as error:
            # Nobody awaits this function, so `run` must raise the error.
            self._error = error
            self._session.drain(abandon_running=True)
            self._cancel_all()

    async def _run_task(self, first: Call) -> None:
        task, calls, call = asyncio.current_task(self._loop), self._calls, first
        assert task is not None
        # With an eager task factory, the task may start before it is in `_calls`. It then runs
        # inside `_start_calls`, and must not take further calls.
        ends_at = monotonic() + _TIME_SLICE / len(calls) if task in calls else 0
        references, runner = _references(task), self._run_calls()
        next(runner)
        send = runner.send
        while True:
            # A new context for each call keeps its context variables from reaching the next.
            context = contextvars.copy_context()
            if (awaited := context.run(send, call)) is not _CALL_IS_OVER:
                if call is not first:
                    # The earlier calls may have left events ready for other tasks.
                    self._start_calls()
                await _resume(runner, awaited, context)
                break
            if not call.has_returned or monotonic() >= ends_at or _references(task) != references:
                break
            if (following := self._session.next_call(call)) is None:
                self._forget(task)
                return
            call = calls[task] = following
        if call.has_returned and task in calls:
            self._forget(task)
            self._start_calls(call)

    @types.coroutine
    def _run_calls(self) -> Generator[object, Any, None]:
        """Awaits the handler for each call that it is sent, in the context of the sender."""
        while True:
            call: Call = yield _CALL_IS_OVER
            call.activate()
            try:
                if _tracing.is_traced(call.events):
                    with _tracing.span(self._options.queue, call.events):
                        check_result((yield from _steps(self._handler(call.events))))
                else:
                    check_result((yield from _steps(self._handler(call.events))))
                call.has_returned = True
            except BaseException as error:
                call.error = error

    def _forget(self, task: "asyncio.Task[None]") -> None:
        del self._calls[task]
        task.remove_done_callback(self._on_task_done)

    def _on_task_done(self, task: "asyncio.Task[None]") -> None:
        call = self._calls.pop(task)
        never_ran = call.error is None and not call.has_returned
        # Outside a drain, a `CancelledError` may come from something that the handler awaited.
        # That is an ordinary failure.
        was_stopped = isinstance(call.error, asyncio.CancelledError) and self._session.is_draining
        call.is_interrupted |= was_stopped or never_ran
        self._start_calls(call)

    def _on_loss(self) -> None:
        # Many leases may be lost at once, and one pass over the tasks is enough for all.
        if not self._has_loss:
            self._has_loss = True
            self._cancel_lost_soon()

    def _cancel_lost(self) -> None:
        self._has_loss = False
        for task, call in self._calls.items():
            if not call.is_interrupted and any(event._lease.is_lost for event in call.events):
                call.is_interrupted = task.cancel()

    def _cancel_all(self) -> None:
        self._session.drain()
        if not self._is_cancelled:
            self._is_cancelled = True
            self._session.stop_waiting_for_sends()
            for task in self._calls:
                task.cancel()


def _steps(running: Any) -> Any:
    """Returns what `yield from` needs in order to await what a handler has returned."""
    if type(running) is types.CoroutineType:
        return running
    if not inspect.isawaitable(running):
        raise WrongHandlerError("the handler must be async: or use keylane.Client")
    return running if inspect.isgenerator(running) else running.__await__()


def _references(task: "asyncio.Task[None]") -> int:
    """Returns a number that grows if a handler keeps a reference to the task, or cancels it."""
    # Before Python 3.11, a pending cancellation shows only in this private attribute.
    is_cancelling: bool = getattr(task, "_must_cancel", False)
    return sys.getrefcount(task) + weakref.getweakrefcount(task) + is_cancelling


@types.coroutine
def _resume(
    runner: Generator[object, Any, None], awaited: object, context: contextvars.Context
) -> Generator[object, None, None]:
    """Awaits the rest of a call that waits for `awaited`, and runs its steps in `context`."""
    while awaited is not _CALL_IS_OVER:
        step: Callable[[Any], object] = runner.send
        argument = None
        try:
            yield awaited
        except BaseException as error:
            step, argument = runner.throw, error
        awaited = context.run(step, argument)
