"""Events that never ran are never exhausted, and no handler harms another."""

import asyncio
import contextvars
import sys
import time

import pytest
from support import (
    TIMEOUT,
    Gate,
    Workers,
    eventually,
    in_background,
    push,
    run_program,
    wait_until_empty,
)

import keylane

STRICT = {"max_attempts": 3, "on_exhausted": "skip", "retry_min": "1ms", "retry_max": "5ms"}


def dead_payloads(admin):
    return [admin.dead_letter("q", dead.id)[1].payload for dead in admin.dead_letters("q")]


def test_a_key_whose_handler_hangs_goes_to_another_worker(keylane_server, client, admin, workers):
    admin.create_queue("q", {**STRICT, "handler_timeout": "2s", "handover_grace": "2s"})
    push(client, [("k", "hang"), ("k", "next")])
    gate, calls = Gate(), []
    with workers.running(lambda _: gate.block()):
        gate.wait_until_reached()
        with Workers(keylane_server.address, False).running(lambda it: calls.append(it.text())):
            wait_until_empty(client)
        gate.open()
    # On a slow machine, the short timeout may make the second worker repeat an event.
    assert (list(dict.fromkeys(calls)), dead_payloads(admin)) == (["hang", "next"], [])


@pytest.mark.parametrize("how", ["one handler", "threads", "batches"])
def test_nothing_is_exhausted_while_it_waits_for_a_handler_that_hangs(client, admin, how):
    admin.create_queue(
        "q", {**STRICT, "max_attempts": 2, "handler_timeout": "1s", "handover_grace": "2s"}
    )
    push(client, [("k", "hang"), ("k", "next")])
    gate, stop, calls = Gate(), keylane.Stop(), []

    def handle(event):
        calls.append(event)
        if len(calls) == 1:
            gate.block()

    class Listener(keylane.Listener):
        def handle(self, event):
            handle(event)

    worker = client.worker("q", concurrency=1, stop=stop)
    run = {
        "one handler": lambda: worker.run(handle),
        "threads": lambda: worker.run_threads(2, lambda _: Listener()),
        "batches": lambda: worker.run_batches(4, lambda batch: [handle(it) for it in batch]),
    }[how]
    with in_background(stop, run):
        gate.wait_until_reached()
        push(client, [("other", "waits")])
        assert calls[0].wait_lost(TIMEOUT)
        # Long enough for the grace to pass, and for two more timeouts. Longer does no harm.
        time.sleep(5)
        # From here on, a slow machine must not use up the last attempt.
        admin.update_queue("q", {"handler_timeout": "10m", "handover_grace": "1m"})
        gate.open()
        wait_until_empty(client)
    assert dead_payloads(admin) == []
    assert {event.text() for event in calls} == {"hang", "next", "waits"}


@pytest.mark.parametrize("how", ["run_per_key", "run_batches"])
@pytest.mark.parametrize("error", [ValueError("bad"), keylane.Failure.give_up("bad")], ids=repr)
def test_a_bad_event_exhausts_none_of_its_neighbours(client, admin, workers, how, error):
    admin.create_queue("q", STRICT)
    push(client, [(f"k{n % 3}", n) for n in range(3000)])
    handled = []

    def handle(batch):
        numbers = [event.json() for event in batch]
        if 2000 in numbers:
            raise error
        handled.extend(numbers)

    with workers.running(handle, how, 1000):
        wait_until_empty(client)
    assert dead_payloads(admin) == [b"2000"]
    assert sorted(handled) == [n for n in range(3000) if n != 2000]


def test_a_slow_handler_gets_full_lists(client, workers):
    push(client, [("k", n) for n in range(5000)])
    sizes = []

    def handle(batch):
        sizes.append(len(batch))
        assert len(sizes) < 20
        time.sleep(0.2)

    with workers.running(handle, "run_per_key", 1000):
        eventually("five calls", lambda: len(sizes) >= 5)
    assert sizes == [1000] * 5


def test_a_pause_recalls_what_has_not_started(client, admin, workers):
    admin.create_queue("q", {"inbox_target": "10s"})
    push(client, [(f"k{n % 4}", n) for n in range(4000)])
    gate, calls = Gate(), []

    def inbox():
        return sum(worker.inbox for worker in admin.workers("q"))

    def handle(event):
        calls.append(event)
        if len(calls) == 500:
            gate.block()

    with workers.running(handle, concurrency=1):
        gate.wait_until_reached()
        eventually("an inbox", lambda: inbox() > 4)
        admin.pause_queue("q")
        eventually("the recall to arrive", lambda: calls[-1]._lease.is_recalled)
        eventually("the other keys to go back", lambda: admin.queue("q").leased_keys == 1)
        gate.open()
        eventually("an empty inbox", lambda: not inbox())
        assert len(calls) == 500
        admin.resume_queue("q")
        wait_until_empty(client)
    assert len(calls) == 4000
    assert {(event.attempt, event.redelivered) for event in calls} == {(1, False)}


def test_cancelling_the_task_of_a_handler_that_has_returned_harms_no_other(keylane_server, client):
    push(client, [("k", n) for n in range(50)])
    stop, tasks, calls = keylane.Stop(), [], []

    async def handle(event):
        for task in tasks:
            task.cancel()
        tasks.append(asyncio.current_task())
        await asyncio.sleep(0)
        calls.append((event.json(), event.attempt))
        asyncio.get_running_loop().call_soon(tasks[-1].cancel)

    worker = keylane.aio.Client(keylane_server.address).worker("q", concurrency=1, stop=stop)
    with in_background(stop, lambda: asyncio.run(worker.run(handle))):
        wait_until_empty(client)
    assert calls == [(n, 1) for n in range(50)]


def run_with_task_factory(server, client, factory):
    """Handles every event with an async handler. Returns the value and attempt of each call."""
    stop, calls = keylane.Stop(), []

    async def handle(event):
        calls.append((event.json(), event.attempt))

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        await keylane.aio.Client(server.address).worker("q", stop=stop).run(handle)

    with in_background(stop, lambda: asyncio.run(main())):
        wait_until_empty(client)
    return calls


def test_a_task_that_is_cancelled_before_it_starts_loses_no_event(keylane_server, client):
    push(client, [("k", n) for n in range(5)])
    tasks = []

    def cancel_the_first_three(loop, coroutine):
        tasks.append(asyncio.Task(coroutine, loop=loop))
        if len(tasks) <= 3:
            tasks[-1].cancel()
        return tasks[-1]

    calls = run_with_task_factory(keylane_server, client, cancel_the_first_three)
    assert calls == [(n, 1) for n in range(5)]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs Python 3.12")
def test_handlers_run_under_an_eager_task_factory(keylane_server, client):
    push(client, [("k", n) for n in range(3000)])
    calls = run_with_task_factory(keylane_server, client, asyncio.eager_task_factory)
    assert calls == [(n, 1) for n in range(3000)]


@pytest.mark.parametrize("use_asyncio", [False, True])
def test_no_context_variable_reaches_the_next_call(keylane_server, client, use_asyncio):
    push(client, [("k", n) for n in range(5)])
    tenant, stop, found = contextvars.ContextVar("tenant", default=None), keylane.Stop(), []

    def handle(event):
        found.append(tenant.get())
        tenant.set(event.key)

    async def handle_async(event):
        handle(event)

    def run():
        if use_asyncio:
            worker = keylane.aio.Client(keylane_server.address).worker(
                "q", concurrency=1, stop=stop
            )
            asyncio.run(worker.run(handle_async))
        else:
            client.worker("q", concurrency=1, stop=stop).run(handle)

    with in_background(stop, run):
        wait_until_empty(client)
    assert found == [None] * 5


HOLDS_THE_GIL = """
import ctypes, keylane, sys
stop, calls = keylane.Stop(), []
def handle(event):
    if not calls:
        calls.append(event)
        ctypes.PyDLL(None).sleep(3)
        event.wait_lost(60)
    stop.drain()
keylane.Client(sys.argv[1]).worker("q", stop=stop).run(handle)
"""


def test_a_lease_lost_to_the_gil_is_logged_with_that_cause(keylane_server, client, admin):
    admin.create_queue("q", {"lease_timeout": "1s"})
    push(client, [("k", 1)])
    program = run_program(HOLDS_THE_GIL, keylane_server.address)
    assert "lost the lease of key 'k'" in program.stderr
    assert "GIL" in program.stderr


def test_holding_the_gil_past_the_grace_but_within_the_lease_loses_nothing(
    keylane_server, client, admin
):
    admin.create_queue("q", {"handover_grace": "2s"})
    push(client, [("k", 1)])
    code = HOLDS_THE_GIL.replace("event.wait_lost(60)", "")
    assert run_program(code, keylane_server.address).returncode == 0
    assert (admin.queue("q").pending, admin.queue("q").counters.delivered) == (0, 1)


@pytest.mark.parametrize("sends", [False, True])
def test_a_context_that_outlives_its_handler_keeps_no_event_alive(keylane_server, client, sends):
    push(client, [("k", n) for n in range(20)])
    stop, contexts = keylane.Stop(), []

    def handle(event):
        contexts.append(contextvars.copy_context())
        if sends:
            producer.send("k", event.json())

    with client.producer("other") as producer:
        worker = client.worker("q", stop=stop)
        with in_background(stop, lambda: worker.run(handle)):
            wait_until_empty(client)
    calls = [it for context in contexts for it in context.values() if hasattr(it, "events")]
    assert [call.events for call in calls] == [[]] * 20
