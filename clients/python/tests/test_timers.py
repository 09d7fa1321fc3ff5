"""Sending timers, and cancelling them from a producer or with an ack."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest
from relay import Relay
from support import TIMEOUT, Gate, Workers, eventually, push, wait_until_empty

import keylane
from keylane import ErrorKind, Failure, Timer
from keylane._transport.unary import UnaryCalls

HOUR = 3600
REMIND = Timer(name="remind", after=HOUR)
NOW = datetime.now(timezone.utc)


def set_timers(client, *names):
    """Gives the key "k" a distant timer of each name."""
    with client.producer("q") as producer:
        for name in names:
            producer.send("k", name, timer=Timer(name=name, after=HOUR))


def timer_names(admin):
    return sorted(timer.name for timer in admin.timers("q"))


def test_a_timer_blocks_nothing_and_fires_when_it_is_due(client, admin, workers):
    with client.producer("q") as producer:
        producer.send("k", "distant", timer=Timer(after=HOUR))
        producer.send("k", "plain")
        producer.send("k", "now", timer=Timer(after=0))
        producer.send("k", "soon", timer=Timer(name="soon", after=0.05))
        producer.send("", "past", timer=Timer(at=datetime.min.replace(tzinfo=timezone.utc)))
    seen = []
    with workers.running(lambda event: seen.append(event.text())):
        eventually("four events", lambda: len(seen) == 4)
    assert sorted(seen) == ["now", "past", "plain", "soon"]
    queue = admin.queue("q")
    assert (queue.pending, queue.timers) == (0, 1)


def test_a_named_timer_replaces_the_earlier_one(client, admin):
    due = (NOW + timedelta(days=3653)).replace(microsecond=0)
    elsewhere = due.astimezone(timezone(timedelta(hours=5, minutes=30)))
    with client.producer("q") as producer:
        producer.send("k", 1, timer=REMIND)
        producer.send("other", 2, timer=REMIND)
        receipt = producer.send("k", 3, timer=Timer(name="remind", at=elsewhere)).result()
    [timer] = admin.timers("q", "k")
    assert (timer.key, timer.name, timer.id, timer.due_time) == ("k", "remind", receipt.id, due)
    assert timer_names(admin) == ["remind", "remind"]


def test_a_bad_timer_is_refused_at_once_and_spares_its_batch(client, admin):
    refusals = [
        ("k", Timer(), "exactly one"),
        ("k", Timer(after=1, at=NOW), "exactly one"),
        ("k", Timer(after=-1), "must be from 0"),
        ("k", Timer(after=math.nan), "must be from 0"),
        ("k", Timer(after=11 * 365 * 24 * HOUR), "must be from 0"),
        ("k", Timer(at=NOW + timedelta(days=11 * 365)), "ten years"),
        ("k", Timer(at=NOW.replace(tzinfo=None)), "no time zone"),
        ("k", Timer(name="é" * 129, after=1), "258 bytes"),
        ("", REMIND, "needs a key"),
    ]
    with client.producer("q", linger=30) as producer:
        producer.send("k", "good", timer=Timer(name="é" * 128, after=HOUR))
        for key, timer, message in refusals:
            with pytest.raises(keylane.Error, match=message) as raised:
                producer.send(key, "bad", timer=timer)
            assert raised.value.kind is ErrorKind.INVALID
        with pytest.raises(keylane.Error, match="both a timer and a delay"):
            producer.send("k", "bad", timer=REMIND, delay=1)
        for timer in (60, Timer(at=60), Timer(name=None, after=1)):
            with pytest.raises(TypeError, match="the timer"):
                producer.send("k", "bad", timer=timer)
    assert timer_names(admin) == ["é" * 128]


def test_an_interceptor_can_change_a_timer(client, admin):
    class Rename(keylane.Interceptor):
        def on_send(self, event):
            event.timer = Timer(name=event.timer.name.upper(), after=HOUR)

    with client.producer("q", interceptors=[Rename()]) as producer:
        producer.send("k", 1, timer=REMIND)
    assert timer_names(admin) == ["REMIND"]


@pytest.mark.parametrize("acks", ["none", "quorum"])
def test_a_cancel_does_not_overtake_its_timer(client, admin, acks):
    admin.create_queue("q", {"shards": 3})
    with client.producer("q", linger=30, acks=acks) as producer:
        for group in "abcdef":
            producer.send("k", 1, timer=REMIND, group=group)
            assert producer.cancel_timer("k", "remind", group=group) is True
        assert producer.cancel_timer("{a}k", "remind") is False
    assert timer_names(admin) == []


def test_with_asyncio_a_cancel_waits_for_a_timer_that_waits_for_room(keylane_server, admin):
    async def main():
        client = keylane.aio.Client(keylane_server.address)
        async with client.producer("q", buffer_bytes=2) as producer:
            sends = [producer.send("k", n) for n in range(5)]
            sends.append(producer.send("k", 5, timer=REMIND))
            *_, first = await asyncio.gather(*sends, producer.cancel_timer("k", "remind"))
            return first, await producer.cancel_timer("k", "remind")

    assert asyncio.run(main()) == (True, False)
    assert timer_names(admin) == []


def test_a_cancel_leaves_the_failure_of_an_earlier_send_to_flush(client, admin):
    set_timers(client, "remind")
    admin.ban_key("q", "banned")
    with client.producer("q") as producer:
        producer.send("banned", 1)
        assert producer.cancel_timer("k", "remind")
        with pytest.raises(keylane.Error) as raised:
            producer.flush()
    assert raised.value.kind is ErrorKind.KEY_BANNED


def test_an_operator_can_cancel_a_timer(client, admin):
    set_timers(client, "a", "b")
    assert [admin.cancel_timer("q", "k", "a") for _ in range(2)] == [True, False]
    assert timer_names(admin) == ["b"]


def test_a_bad_cancel_is_refused(client):
    with client.producer("q") as producer:
        for key, name, message in [
            ("", "a", "key is empty"),
            ("k", "", "name is empty"),
            ("k", "a" * 257, "257 bytes"),
        ]:
            with pytest.raises(keylane.Error, match=message):
                producer.cancel_timer(key, name)
    with pytest.raises(keylane.Error, match="producer is closed"):
        producer.cancel_timer("k", "a")


def test_a_cancel_fails_over_while_nothing_was_sent(keylane_server, client, dead_address):
    set_timers(client, "remind")
    with keylane.Client([dead_address, keylane_server.address]).producer("q") as producer:
        assert producer.cancel_timer("k", "remind")
    with (
        keylane.Client(dead_address).producer("q") as producer,
        pytest.raises(keylane.Error) as raised,
    ):
        producer.cancel_timer("k", "remind")
    assert (raised.value.kind, raised.value.fate_unknown) == (ErrorKind.UNAVAILABLE, False)


def test_a_cancel_whose_answer_is_lost_is_not_repeated(keylane_server, client, admin, monkeypatch):
    set_timers(client, "remind")
    with Relay(keylane_server.address) as relay, ThreadPoolExecutor(1) as pool:
        probe = UnaryCalls.call

        def probe_and_hold_replies(rpc, request):
            response = probe(rpc, request)
            if rpc is not admin._rpc:
                relay.hold_replies()
            return response

        monkeypatch.setattr(UnaryCalls, "call", probe_and_hold_replies)
        with keylane.Client([relay.address, keylane_server.address]).producer("q") as producer:
            cancelling = pool.submit(producer.cancel_timer, "k", "remind")
            eventually("the cancellation", lambda: not timer_names(admin))
            relay.cut()
            assert cancelling.exception(TIMEOUT).fate_unknown


def test_only_a_handler_that_succeeds_cancels(client, admin, workers):
    set_timers(client, "a", "b", "c", "d")
    push(client, [("k", "a"), ("k", "b"), ("k", "a"), ("", "d"), ("k", "c")])

    def handle(event):
        event.cancel_timer(event.text())
        if event.text() == "c":
            raise Failure.give_up("planned")

    with workers.running(handle):
        eventually("the hold", lambda: admin.queue("q").pending == admin.queue("q").held_keys == 1)
    assert timer_names(admin) == ["c", "d"]


@pytest.mark.parametrize("how", ["run_per_key", "run_batches"])
def test_a_list_cancels_only_for_the_events_before_a_failure(client, admin, workers, how):
    set_timers(client, "a", "b", "c")
    push(client, [("k", "a"), ("k", "b"), ("k", "a"), ("k", "c")])

    def handle(events):
        for event in reversed(events):
            event.cancel_timer(event.text())
            if event.text() == "b":
                event.fail(Failure.give_up("planned"))

    with workers.running(handle, how, 10):
        eventually("the hold", lambda: admin.queue("q").held_keys)
    assert timer_names(admin) == ["b", "c"]


def test_an_ack_cancels_a_timer_that_came_due_behind_its_event(client, admin, workers):
    with client.producer("q") as producer:
        producer.send("k", "paid")
        producer.send("k", "reminder", timer=Timer(name="remind", after=0))
    eventually("the timer", lambda: admin.queue("q").pending == 2)
    seen = []

    def handle(event):
        seen.append(event.text())
        event.cancel_timer("remind")

    with workers.running(handle):
        wait_until_empty(client)
    assert seen == ["paid"]


def test_an_ack_does_not_cancel_the_timer_that_the_next_event_sets(client, admin, workers):
    keys = [f"k{n}" for n in range(50)]
    push(client, [(key, step) for key in keys for step in ("cancel", "set")])

    def handle(event):
        if event.text() == "cancel":
            event.cancel_timer("remind")
        else:
            producer.send(event.key, 0, timer=REMIND)

    with client.producer("q", linger=0) as producer, workers.running(handle):
        wait_until_empty(client)
    assert admin.queue("q").timers == len(keys)


def test_a_cancellation_survives_a_lost_ack(keylane_server, client, admin):
    admin.create_queue("q", {"handover_grace": "30s"})
    set_timers(client, "remind")
    push(client, [("k", 1)])
    gate, calls = Gate(), []

    def handle(event):
        calls.append(event.id)
        gate.block()
        event.cancel_timer("remind")

    with Relay(keylane_server.address) as relay, Workers(relay.address, False).running(handle):
        gate.wait_until_reached()
        held = relay.hold()
        gate.open()
        eventually("the ack", lambda: any(b"remind" in it.from_client for it in held))
        relay.resume()
        wait_until_empty(client)
    assert (len(calls), timer_names(admin)) == (1, [])
