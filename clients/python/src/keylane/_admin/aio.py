"""`Admin` for asyncio. Its calls are rare and short, so they run on the loop's executor."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from itertools import islice
from typing import Any, Concatenate, ParamSpec, TypeVar

from .. import _limits
from .._transport.servers import Servers
from .threads import Admin

P = ParamSpec("P")
T = TypeVar("T")


def _awaitable(
    method: Callable[Concatenate[Admin, P], T],
) -> Callable[Concatenate["AsyncAdmin", P], Coroutine[Any, Any, T]]:
    async def call(self: "AsyncAdmin", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(method, self._admin, *args, **kwargs)

    functools.update_wrapper(call, method)
    return call


def _iterable(
    method: Callable[Concatenate[Admin, P], Iterator[T]],
) -> Callable[Concatenate["AsyncAdmin", P], AsyncIterator[T]]:
    async def call(self: "AsyncAdmin", /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        entries = method(self._admin, *args, **kwargs)
        while page := await asyncio.to_thread(lambda: list(islice(entries, _limits.PAGE_SIZE))):
            for entry in page:
                yield entry

    functools.update_wrapper(call, method)
    return call


class AsyncAdmin:
    """The methods of `keylane.Admin`, to be awaited. Lists are read with `async for`."""

    def __init__(self, servers: Servers) -> None:
        self._admin = Admin(servers)

    create_queue = _awaitable(Admin.create_queue)
    update_queue = _awaitable(Admin.update_queue)
    queue = _awaitable(Admin.queue)
    queues = _iterable(Admin.queues)
    delete_queue = _awaitable(Admin.delete_queue)
    pause_queue = _awaitable(Admin.pause_queue)
    resume_queue = _awaitable(Admin.resume_queue)
    purge_queue = _awaitable(Admin.purge_queue)
    peek = _iterable(Admin.peek)
    key = _awaitable(Admin.key)
    keys = _iterable(Admin.keys)
    top_keys = _awaitable(Admin.top_keys)
    resume_key = _awaitable(Admin.resume_key)
    resume_all_keys = _awaitable(Admin.resume_all_keys)
    skip_key = _awaitable(Admin.skip_key)
    skip_event = _awaitable(Admin.skip_event)
    replace_event = _awaitable(Admin.replace_event)
    purge_key = _awaitable(Admin.purge_key)
    ban_key = _awaitable(Admin.ban_key)
    unban_key = _awaitable(Admin.unban_key)
    move_key = _awaitable(Admin.move_key)
    clear_key_state = _awaitable(Admin.clear_key_state)
    tenant = _awaitable(Admin.tenant)
    tenants = _iterable(Admin.tenants)
    top_tenants = _awaitable(Admin.top_tenants)
    update_tenant = _awaitable(Admin.update_tenant)
    pause_tenant = _awaitable(Admin.pause_tenant)
    resume_tenant = _awaitable(Admin.resume_tenant)
    timers = _iterable(Admin.timers)
    cancel_timer = _awaitable(Admin.cancel_timer)
    create_schedule = _awaitable(Admin.create_schedule)
    schedules = _iterable(Admin.schedules)
    schedule = _awaitable(Admin.schedule)
    delete_schedule = _awaitable(Admin.delete_schedule)
    assignments = _iterable(Admin.assignments)
    workers = _iterable(Admin.workers)
    drain_worker = _awaitable(Admin.drain_worker)
    evict_worker = _awaitable(Admin.evict_worker)
    dead_letters = _iterable(Admin.dead_letters)
    dead_letter = _awaitable(Admin.dead_letter)
    redrive_dead_letters = _awaitable(Admin.redrive_dead_letters)
    purge_dead_letters = _awaitable(Admin.purge_dead_letters)
    sources = _iterable(Admin.sources)
