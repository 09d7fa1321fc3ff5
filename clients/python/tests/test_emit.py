"""Events that a handler emits with its ack, against a real server."""

import asyncio
import itertools
from collections import Counter

import pytest
from credentials import token_entry
from relay import Relay
from support import Gate, Workers, by_key, eventually, push, run_program, wait_until_empty

import keylane
from keylane import ErrorKind, Failure, Timer
from keylane.testing import Server


def arrived(admin):
    """Returns the events of the queue "out", once the outbox of "q" is empty."""
    eventually("an empty outbox", lambda: not admin.queue("q").outbox)
    return list(admin.peek("out"))


def lanes(admin):
    return by_key([(event.key, event.payload.decode()) for event in arrived(admin)])


def copy(event):
    event.emit("out", event.key, event.payload)


def test_an_emitted_event_takes_all_that_a_send_takes(client, admin, workers):
    push(client, [("k", 1)])

    def handle(event):
        for _ in range(2):
            event.emit("out", "a", {"n": 1}, type="t", headers={"h": "é"}, dedup_id="d", group="g")
        event.emit("out", "late", b"", delay=3600)
        event.emit("out", "timed", b"", timer=Timer(name="remind", after=3600))

    with workers.running(handle):
        wait_until_empty(client)
    [event] = [it for it in arrived(admin) if it.key != "late"]
    assert (event.key, event.payload, event.type) == ("{g}a", b'{"n":1}', "t")
    assert (event.headers, event.dedup_id) == ({"h": "é"}, "d")
    assert admin.key("out", "late").wait > 3000
    assert [(it.key, it.name) for it in admin.timers("out")] == [("timed", "remind")]
    counters = admin.queue("q").counters
    assert (counters.emitted, counters.forwarded) == (4, 4)


@pytest.mark.parametrize("how", [("run",), ("run_per_key", 7), ("run_batches", 50)])
def test_only_the_attempt_that_succeeds_emits(client, admin, workers, how):
    admin.create_queue("q", {"shards": 2})
    events = [(f"k{n % 5}", str(n)) for n in range(300)]
    push(client, events)
    tries = Counter()

    def handle(given):
        for event in given if isinstance(given, list) else [given]:
            copy(event)
            n = int(event.text())
            tries[n] += 1
            if tries[n] == 1 and n % 41 == 0:
                raise Failure.postpone(0)
            if tries[n] == 1 and n % 17 == 0:
                event.fail(Failure("planned", retry_in=0))

    with workers.running(handle, *how):
        wait_until_empty(client)
    assert tries.total() > len(events)
    assert lanes(admin) == by_key(events)


def test_a_handler_that_loses_its_lease_emits_nothing(client, admin, workers):
    push(client, [("k", "skipped"), ("k", "next")])
    gate = Gate()

    def handle(event):
        copy(event)
        if event.text() == "skipped":
            gate.block()

    with workers.running(handle):
        gate.wait_until_reached()
        admin.skip_key("q", "k")
        gate.open()
        wait_until_empty(client)
    assert lanes(admin) == {"k": ["next"]}


@pytest.mark.parametrize("lost", ["acks", "confirmations"])
def test_a_broken_stream_neither_loses_nor_repeats_emits(keylane_server, client, admin, lost):
    admin.create_queue("q", {"handover_grace": "60s", "lease_timeout": "60s"})
    push(client, [("k", "first"), ("k", "second")])
    gates = {"first": Gate(), "second": Gate()}

    def handle(event):
        gates[event.text()].block()
        copy(event)

    with Relay(keylane_server.address) as relay, Workers(relay.address, False).running(handle):
        gates["first"].wait_until_reached()
        if lost == "acks":
            held = relay.hold()
            gates["first"].open()
            eventually("the ack", lambda: any(b"first" in it.from_client for it in held))
        else:
            relay.hold_replies()
            gates["first"].open()
            eventually("the ack", lambda: admin.queue("q").pending == 1)
        relay.cut()
        gates["second"].open()
        relay.resume()
        wait_until_empty(client)
    assert lanes(admin) == {"k": ["first", "second"]}


def test_emits_arrive_once_and_in_order_through_crashes(keylane_server, client, admin, workers):
    admin.create_queue("q", {"shards": 2, "handover_grace": "2s"})
    events = [(f"k{n % 7}", str(n)) for n in range(700)]
    push(client, events)
    calls, restarts = itertools.count(), []

    def handle(event):
        copy(event)
        if next(calls) in (150, 450):
            keylane_server.restart()
            restarts.append(event.id)

    with workers.running(handle, concurrency=1):
        eventually("both crashes", lambda: len(restarts) == 2)
        wait_until_empty(client)
    assert lanes(admin) == by_key(events)


def test_a_list_may_emit_more_than_one_request_holds(keylane_server, client, admin):
    push(client, [("k", n) for n in range(6)])

    def handle(events):
        for event in events:
            for _ in range(3):
                event.emit("out", event.text(), bytes(2**20))

    with Workers(keylane_server.address, False).running(handle, "run_per_key", 6):
        wait_until_empty(client)
    eventually("an empty outbox", lambda: not admin.queue("q").outbox)
    assert admin.queue("out").pending == 18


@pytest.mark.parametrize("how", [("run",), ("run_per_key", 10)])
def test_timers_are_set_and_cancelled_in_the_order_of_their_events(client, admin, workers, how):
    steps = {"gone": ["set", "cancel"], "kept": ["cancel", "set", "other"], "again": ["set"] * 2}
    push(client, [(key, step) for key in steps for step in steps[key]])

    def handle(given):
        for event in given if isinstance(given, list) else [given]:
            if event.text() == "set":
                event.emit("q", event.key, "due", timer=Timer(name="cancel", after=3600))
            else:
                event.cancel_timer(event.text())

    with workers.running(handle, *how):
        wait_until_empty(client)
    eventually("an empty outbox", lambda: not admin.queue("q").outbox)
    assert sorted(it.key for it in admin.timers("q")) == ["again", "kept"]


def test_a_handler_cancels_only_its_own_timer_that_it_has_already_emitted(client, admin, workers):
    push(client, [("k", 1)])

    def handle(event):
        event.cancel_timer("after")
        for queue, key in [("q", "k"), ("q", "other"), ("out", "k")]:
            event.emit(queue, key, "due", timer=Timer(name="before", after=3600))
        event.emit("q", "k", "due", timer=Timer(name="after", after=3600))
        event.cancel_timer("before")

    with workers.running(handle):
        wait_until_empty(client)
    eventually("an empty outbox", lambda: not admin.queue("q").outbox)
    timers = {(queue, it.key, it.name) for queue in ("q", "out") for it in admin.timers(queue)}
    assert timers == {("q", "k", "after"), ("q", "other", "before"), ("out", "k", "before")}


def test_the_outbox_shows_what_waits_for_a_full_queue(client, admin, workers):
    admin.create_queue("out", {"max_pending": 1})
    push(client, [("k", n) for n in range(3)])
    with workers.running(copy):
        wait_until_empty(client)

    def refusing():
        return [it for it in admin.queue("q").targets if it.last_error and it.events == 2]

    [target] = eventually("the refusal", refusing)
    assert (target.queue, admin.queue("q").outbox) == ("out", 2)
    assert target.bytes > 0


def test_a_worker_that_may_not_push_to_the_queue_stops(tmp_path):
    tokens = tmp_path / "tokens.toml"
    tokens.write_text(token_entry("all", "admin") + token_entry("worker", "work"))
    with Server(f"--tokens={tokens}") as server:
        client = keylane.Client(server.address, token="all")
        push(client, [("k", 1)])
        with pytest.raises(keylane.Error) as raised:
            keylane.Client(server.address, token="worker").worker("q").run(copy)
        assert raised.value.kind is ErrorKind.FORBIDDEN
        assert [(it.name, it.pending) for it in client.admin().queues()] == [("q", 1)]


def refusal_of_emit(event):
    with pytest.raises(keylane.Error) as raised:
        copy(event)
    return raised.value.kind


def test_an_emit_after_its_handler_has_ended_is_refused(keylane_server, client, admin):
    admin.create_queue("full", {"max_pending": 1})
    push(client, [("acked", 1), ("failed", 1), ("waits for its sends", 1)])

    async def main():
        aio, stop, late = keylane.aio.Client(keylane_server.address), keylane.Stop(), []

        async def emit_later(event, handler):
            await handler
            await asyncio.sleep(0)
            return refusal_of_emit(event)

        async def handle(event):
            late.append(asyncio.create_task(emit_later(event, asyncio.current_task())))
            if event.key == "failed":
                raise Failure.give_up("planned")
            if event.key != "acked":
                for n in range(2):
                    await producer.send("k", n)

        async with aio.producer("full") as producer:
            running = asyncio.create_task(aio.worker("q", stop=stop).run(handle))
            await asyncio.to_thread(eventually, "the handlers", lambda: len(late) == 3)
            kinds = await asyncio.gather(*late)
            admin.update_queue("full", {"max_pending": 2})
            stop.drain()
            await running
        return kinds

    assert asyncio.run(main()) == [ErrorKind.CLOSED] * 3


EMITS_FROM_COPIES = """
import keylane, os, pickle, sys
def show_refusal(event):
    try:
        event.emit("out", "k", 1)
    except keylane.Error as error:
        print(error.kind.value, flush=True)
def handle(event):
    if not os.fork():
        show_refusal(event)
        os._exit(0)
    os.wait()
    show_refusal(pickle.loads(pickle.dumps(event)))
    stop.drain()
stop = keylane.Stop()
keylane.Client(sys.argv[1]).worker("q", stop=stop).run(handle)
"""


def test_an_emit_from_a_copy_of_the_event_is_refused(keylane_server, client):
    push(client, [("k", 1)])
    program = run_program(EMITS_FROM_COPIES, keylane_server.address)
    assert program.stdout.split() == ["closed", "closed"], program.stderr
