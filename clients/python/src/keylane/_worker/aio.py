"""The worker whose handlers run on an asyncio event loop."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from .. import _tracing
from .._producer.handler_sends import HandlerSends
from .._transport.stream import from_any_thread
from .delivery import Delivery, Failure
from .session import Shift, WorkerOptions, WrongHandlerError, as_failure, check_result
from .stop import watching


class AsyncWorker:
    """Handles a queue's events, each key's in order. Made by `aio.Client.worker`.

        async def handle(event: keylane.Delivery) -> None:
            print(event.key, event.json())

        await keylane.aio.Client().worker("orders").run(handle)

    The methods mean the same as those of `keylane.Worker`. Cancelling one cancels the handlers,
    and hands their events back. A handler whose lease is lost is cancelled too.
    """

    def __init__(self, options: WorkerOptions) -> None:
        self._options = options

    async def run(self, handler: Callable[[Delivery], Awaitable[object]]) -> None:
        """Awaits `handler` for each event, up to `concurrency` at once."""
        await _Pool(self._options, lambda job: handler(job[0]), 1, across_keys=False).run()

    async def run_per_key(
        self, max_events: int, handler: Callable[[list[Delivery]], Awaitable[object]]
    ) -> None:
        """Awaits `handler` with up to `max_events` consecutive events of one key."""
        await _Pool(
            self._options, lambda job: handler(job.copy()), max_events, across_keys=False
        ).run()

    async def run_batches(
        self, max_events: int, handler: Callable[[list[Delivery]], Awaitable[object]]
    ) -> None:
        """As `run_per_key`, but a batch holds events of several keys, each key's in order."""
        await _Pool(
            self._options, lambda job: handler(job.copy()), max_events, across_keys=True
        ).run()


@dataclass(slots=True, eq=False)
class _Call:
    """One call of the handler."""

    job: list[Delivery]
    sends: HandlerSends = field(default_factory=HandlerSends)
    has_returned: bool = False
    error: BaseException | None = None
    # It was cancelled because one of its leases was lost.
    is_stopped: bool = False


class _Pool:
    """One run. Each call of the handler gets a new task, so that none can affect a later one."""

    def __init__(
        self,
        options: WorkerOptions,
        handler: Callable[[list[Delivery]], Any],
        max_events: int,
        across_keys: bool,
    ) -> None:
        self._options, self._handler = options, handler
        self._max_events, self._across_keys = max_events, across_keys
        self._thread = threading.get_ident()
        self._wakeup = asyncio.Event()
        self._wake_soon = from_any_thread(self._wakeup.set)
        self._on_loss = from_any_thread(self._note_loss)
        self._calls: dict[asyncio.Task[None], _Call] = {}
        self._ended: list[asyncio.Task[None]] = []
        self._has_loss = self._cancelled = self._is_over = False
        self._mistake: TypeError | None = None
        self._most_calls = options.calls(max_events, across_keys)
        hello = options.hello(self._most_calls, max_events, across_keys)
        when_over = from_any_thread(self._note_over)
        self._shift = Shift(options.servers, hello, self._ring, when_over=when_over)

    async def run(self) -> None:
        cancel_soon = from_any_thread(self._cancel)

        def stop(cancel: bool) -> None:
            self._shift.drain()
            if cancel:
                cancel_soon()

        with watching(self._options.stop, stop):
            self._shift.start()
            try:
                await self._dispatch(lambda: self._is_over)
            finally:
                self._cancel()
                await self._dispatch(lambda: self._is_over and not self._calls)
        if error := self._mistake or self._shift.error:
            raise error

    async def _dispatch(self, is_done: Callable[[], bool]) -> None:
        """Starts the tasks, which so get copies of the context in which `run` was called."""
        while not is_done():
            await self._wakeup.wait()
            while self._ended:
                self._hand_in(self._calls.pop(self._ended.pop()))
            while len(self._calls) < self._most_calls and self._next([], None):
                pass
            if self._has_loss:
                self._cancel_lost()
            # Last, since the steps above ring too, and have done all that there is to do.
            self._wakeup.clear()

    def _next(self, done: list[Delivery], failure: Failure | None) -> bool:
        """Hands in one job, and starts another if there is one."""
        job = self._shift.next_job(done, failure, self._max_events, self._across_keys)
        if not job:
            return False
        call = _Call(job)
        task = asyncio.create_task(self._handle(call))
        task.add_done_callback(self._note_end)
        self._calls[task] = call
        for lease in {delivery._lease for delivery in job}:
            lease.on_loss = self._on_loss
            if lease.lost:
                self._note_loss()
        return True

    def _hand_in(self, call: _Call) -> None:
        error, failure = call.error, None
        # A CancelledError may also come out of something that the handler awaited.
        stopped = isinstance(error, asyncio.CancelledError) and self._shift.is_draining
        if isinstance(error, WrongHandlerError):
            self._mistake, failure = error, Failure.postpone(0)
            self._shift.drain()
        elif call.is_stopped or stopped or not (error is not None or call.has_returned):
            failure = Failure.postpone(0)
        elif error is not None:
            failure = as_failure(error, call.job)
        if call.sends.close():
            self._shift.finish_when_stored(call.job, failure, call.sends)
            if self._cancelled:
                self._shift.stop_waiting_for_sends()
        else:
            self._next(call.job, failure)

    async def _handle(self, call: _Call) -> None:
        call.sends.collect()
        try:
            with _tracing.span(self._options.queue, call.job):
                running = self._handler(call.job)
                if not inspect.isawaitable(running):
                    raise WrongHandlerError("the handler must be async: or use keylane.Client")
                if (result := await running) is not None:
                    check_result(result)
            call.has_returned = True
        except BaseException as error:
            call.error = error

    def _ring(self) -> None:
        if threading.get_ident() == self._thread:
            self._wakeup.set()
        else:
            self._wake_soon()

    def _note_end(self, task: "asyncio.Task[None]") -> None:
        self._ended.append(task)
        self._wakeup.set()

    def _note_loss(self) -> None:
        self._has_loss = True
        self._wakeup.set()

    def _note_over(self) -> None:
        self._is_over = True
        self._wakeup.set()

    def _cancel_lost(self) -> None:
        self._has_loss = False
        for task, call in self._calls.items():
            if not call.is_stopped and any(each._lease.lost for each in call.job):
                call.is_stopped = task.cancel()

    def _cancel(self) -> None:
        self._shift.drain()
        if not self._cancelled:
            self._cancelled = True
            self._shift.stop_waiting_for_sends()
            for task in self._calls:
                task.cancel()
