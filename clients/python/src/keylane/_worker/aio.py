"""The worker whose handlers run on an asyncio event loop."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import replace

from .._wakeup import on_running_loop
from .delivery import Delivery
from .options import WorkerOptions
from .session import Call, Session, WrongHandlerError, check_result
from .stop import watch

_NO_SPAN = nullcontext()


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
    """Runs each call of the handler in a new task, so that cancelling one cannot hit a later one.

    A task whose handler returns starts the next task itself. That costs one turn of the event loop
    for each call. Every other ending goes through the task's done callback, which also runs if the
    task was cancelled before it started.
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
            if not cancel and self._session.is_busy:
                self._options.explain_drain()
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
                task = self._context.copy().run(self._loop.create_task, self._run_call(call))
                task.add_done_callback(self._on_task_done, context=self._context)
                calls[task] = call
        except Exception as error:
            # Nobody awaits this function, so `run` must raise the error.
            self._error = error
            self._session.drain(abandon_running=True)
            self._cancel_all()

    async def _run_call(self, call: Call) -> None:
        call.activate()
        try:
            with call.span(self._options.queue) or _NO_SPAN:
                running = self._handler(call.events)
                if not inspect.isawaitable(running):
                    raise WrongHandlerError("the handler must be async: or use keylane.Client")
                if (result := await running) is not None:
                    check_result(result)
        except BaseException as error:
            call.error = error
            return
        call.has_returned = True
        # With an eager task factory, the task may get here before it is in `_calls`.
        if (task := asyncio.current_task(self._loop)) and self._calls.pop(task, None):
            task.remove_done_callback(self._on_task_done)
            self._start_calls(call)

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
