"""Workers keep each key in order, whatever their handlers and the server do."""

import logging
import os
import signal
import threading
import time

import pytest
from support import (
    TIMEOUT,
    Gate,
    by_key,
    eventually,
    in_background,
    push,
    wait_until_draining,
    wait_until_empty,
)

import keylane

QUICK_RETRIES = {"retry_min": "1ms", "retry_max": "5ms"}


def test_each_key_is_handled_in_order_with_its_state(client, admin, workers):
    events, handled = [(f"k{n % 9}", n) for n in range(900)], []
    admin.create_queue("q")

    def handle(event):
        handled.append((event.key, event.json()))
        event.set_state(b"%d" % (int(event.state or 0) + 1))

    with workers.running(handle):
        push(client, events)
        wait_until_empty(client)
    assert by_key(handled) == by_key(events)
    assert [admin.key("q", f"k{n}").state for n in range(9)] == [b"100"] * 9


def test_a_failed_event_keeps_its_place_and_its_state_is_undone(client, admin, workers):
    admin.create_queue("q", QUICK_RETRIES)
    push(client, [("k", text) for text in "abc"])
    calls = []

    def handle(event):
        calls.append((event.text(), event.attempt, event.state))
        event.set_state(event.state + event.payload)
        if calls[-1][:2] == ("b", 1):
            raise ValueError("\ud800" + "é" * 2000)
        if calls[-1][:2] == ("b", 2):
            return keylane.Failure("returned, not raised")

    with workers.running(handle):
        wait_until_empty(client)
    assert calls == [("a", 1, b""), ("b", 1, b"a"), ("b", 2, b"a"), ("b", 3, b"a"), ("c", 1, b"ab")]


def test_a_handler_can_postpone_delay_and_give_up(client, admin, workers):
    failures = {
        "delayed": keylane.Failure.postpone(600),
        "backoff": keylane.Failure("later", retry_in=600),
        "held": keylane.Failure.give_up("never"),
    }
    push(client, [(key, 0) for key in failures])

    def handle(event):
        raise failures[event.key]

    with workers.running(handle):
        eventually("each to wait", lambda: all(admin.key("q", k).status == k for k in failures))
    assert admin.key("q", "delayed").failures == 0
    assert admin.key("q", "backoff").wait > 300
    assert "never" in admin.key("q", "held").last_failure


@pytest.mark.parametrize("how", ["run_per_key", "run_batches"])
def test_only_the_event_that_spoils_a_batch_is_exhausted(client, admin, workers, how):
    admin.create_queue("q", {**QUICK_RETRIES, "on_exhausted": "skip"})
    events, batches = [(f"k{n % 5}", n) for n in range(500)], []
    push(client, events)

    def handle(batch):
        if any(event.json() == 333 for event in batch):
            raise ValueError("poison")
        batches.append([(event.key, event.json()) for event in batch])

    with workers.running(handle, how, 20, concurrency=2):
        wait_until_empty(client)
    events.remove(("k3", 333))
    assert by_key([event for batch in batches for event in batch]) == by_key(events)
    assert 1 < max(map(len, batches)) <= 20
    assert any(len(by_key(batch)) > 1 for batch in batches) == (how == "run_batches")
    assert [admin.dead_letter("q", d.id)[1].payload for d in admin.dead_letters("q")] == [b"333"]


def test_a_failed_batch_uses_an_attempt_and_shrinks_to_a_quarter(client, admin, workers):
    admin.create_queue("q", {**QUICK_RETRIES, "inbox_target": "10s"})
    push(client, [("k", n) for n in range(2000)])
    calls = []

    def handle(batch):
        # Runs are short until the server has learned the worker's pace.
        if (calls or len(batch) == 16) and len(calls) < 4:
            calls.append((batch[0].id, batch[0].attempt, len(batch)))
            raise ValueError("the database is down")

    with workers.running(handle, "run_per_key", 16):
        wait_until_empty(client)
    first = calls[0][0]
    assert calls == [(first, 1, 16), (first, 2, 4), (first, 3, 1), (first, 4, 1)]


def test_an_event_that_fails_within_a_batch_leaves_the_state_before_it(client, admin, workers):
    admin.create_queue("q", {"inbox_target": "10s"})
    push(client, [("k", n) for n in range(2000)])
    failed = []

    def handle(batch):
        for event in batch:
            event.set_state(b"%d" % (int(event.state or 0) + 1))
        if len(batch) >= 4:
            batch[3].fail("a later one")
            batch[2].fail(keylane.Failure.give_up("bad row"))
            failed.append(batch[2].json())

    with workers.running(handle, "run_per_key", 16):
        eventually("the key to be held", lambda: admin.key("q", "k").status == "held")
    key = admin.key("q", "k")
    assert ([int(key.state)], [2000 - key.pending]) == (failed, failed)
    assert (key.failures, key.last_failure) == (1, "bad row")


def test_leases_are_renewed_while_a_handler_runs(client, admin, workers):
    admin.create_queue("q", {"lease_timeout": "4s"})
    push(client, [("k", 1)])
    gate = Gate()
    with workers.running(lambda _: gate.block()):
        gate.wait_until_reached()
        eventually("a lease to outlive its ttl", lambda: admin.key("q", "k").lease.age > 5)
        gate.open()
        wait_until_empty(client)
    assert admin.queue("q").counters.delivered == 1


def test_a_key_does_not_run_twice_at_once_after_a_reconnection(
    keylane_server, client, admin, workers
):
    admin.create_queue("q", {"handover": "on-disconnect"})
    push(client, [("k", 1)])
    gate, calls = Gate(), []

    def handle(event):
        calls.append(f"start {event.key}")
        if len(calls) == 1:
            gate.block()
            calls.append(f"lost: {event.is_lost}")

    with workers.running(handle):
        gate.wait_until_reached()
        keylane_server.restart()
        push(client, [("other", 1)])
        eventually("a later key to pass it", lambda: "start other" in calls)
        gate.open()
        wait_until_empty(client)
    assert calls == ["start k", "start other", "lost: True", "start k"]


def test_a_handler_hears_of_a_purge_and_the_key_goes_on(client, admin, workers):
    push(client, [("k", 1), ("k", 2)])
    calls = []

    def handle(event):
        calls.append(event.json())
        if event.json() == 1:
            calls.append(event.wait_lost(TIMEOUT))

    with workers.running(handle):
        eventually("the handler", lambda: calls)
        admin.purge_key("q", "k")
        push(client, [("k", 3)])
        wait_until_empty(client)
    assert calls == [1, True, 3]


def test_a_lease_is_lost_when_the_server_falls_silent(keylane_server, client, admin, workers):
    admin.create_queue("q", {"lease_timeout": "1s"})
    push(client, [("k", 1)])
    calls = []

    def handle(event):
        if not calls:
            os.kill(keylane_server.pid, signal.SIGSTOP)
            calls.append(event.wait_lost(TIMEOUT))
            os.kill(keylane_server.pid, signal.SIGCONT)
        else:
            calls.append("again")

    with workers.running(handle):
        wait_until_empty(client)
    # On a slow machine, the short lease may expire more than once.
    assert list(dict.fromkeys(calls)) == [True, "again"]


def test_a_worker_warns_and_waits_for_its_queue(client, workers, caplog):
    caplog.set_level(logging.WARNING, "keylane")
    handled = []
    with workers.running(handled.append):
        eventually("a warning", lambda: "no queue" in caplog.text)
        push(client, [("k", 1)])
        wait_until_empty(client)
    assert len(handled) == 1
    assert caplog.text.count("no queue") == 1


def test_an_evicted_worker_returns_and_a_drained_one_leaves(client, admin, workers):
    admin.create_queue("q")
    with workers.running(lambda _: None, name="w") as has_returned:
        eventually("the worker", lambda: list(admin.workers("q")))
        admin.evict_worker("q", "w")
        push(client, [("k", 1)])
        wait_until_empty(client)
        admin.drain_worker("q", "w")
        eventually("it to leave", has_returned)


def test_a_drain_finishes_what_has_started_and_uses_no_attempt(client, admin, workers):
    push(client, [(f"k{n % 4}", n) for n in range(400)])
    gate, handled = Gate(), []

    def handle(event):
        handled.append(event)
        if len(handled) == 100:
            gate.block()

    with workers.running(handle, concurrency=1):
        gate.wait_until_reached()
        workers.stop.drain()
        wait_until_draining(admin)
        eventually("other keys to go back", lambda: admin.queue("q").leased_keys == 1)
        gate.open()
    assert len(handled) == 100
    assert [event.attempt for event in admin.peek("q")] == [1] * 300
    assert admin.queue("q").counters.lost == 0


def test_kills_of_the_server_skip_nothing(keylane_server, client, admin, workers):
    push(client, [(f"k{n % 10}", n // 10) for n in range(3000)])
    handled = []

    def handle(event):
        handled.append(event.id)
        if int(event.state or 0) != event.json():
            raise keylane.Failure.give_up("out of order")
        event.set_state(b"%d" % (event.json() + 1))
        time.sleep(0.001)

    with workers.running(handle, concurrency=4):
        for mark in (500, 1000, 1500):
            eventually("progress", lambda mark=mark: len(handled) > mark)
            keylane_server.restart()
        wait_until_empty(client)
    assert [admin.key("q", f"k{n}").state for n in range(10)] == [b"300"] * 10


def test_each_listener_has_its_own_thread_and_hears_keys_come_and_go(client):
    events, handled, listeners = [(f"k{n % 12}", n) for n in range(600)], [], []
    push(client, events)

    class Recorder(keylane.Listener):
        def __init__(self, index):
            self.thread, self.keys, self.faults = threading.current_thread(), set(), 0
            listeners.append(self)

        def key_arrived(self, key):
            self.faults += key in self.keys
            self.keys.add(key)

        def handle(self, event):
            self.faults += event.key not in self.keys or threading.current_thread() != self.thread
            handled.append((event.key, event.json()))

        def key_left(self, key):
            self.faults += key not in self.keys or threading.current_thread() != self.thread
            self.keys.discard(key)

    stop = keylane.Stop()
    with in_background(stop, lambda: client.worker("q", stop=stop).run_threads(3, Recorder)):
        wait_until_empty(client)
    assert by_key(handled) == by_key(events)
    assert len({listener.thread for listener in listeners}) == 3
    assert [(listener.keys, listener.faults) for listener in listeners] == [(set(), 0)] * 3
