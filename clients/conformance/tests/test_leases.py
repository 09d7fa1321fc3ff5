"""A worker keeps its leases while it can, and its handlers learn when it cannot."""

import signal

import pytest
from driver import NEVER, hold
from harness import numbered
from support import eventually, wait_until_draining


def wait_until_interrupted(call):
    call.driver.wait_for("the loss of a lease", lambda: call.was_interrupted)


@pytest.mark.slow
def test_a_slow_handlers_lease_is_renewed(harness):
    harness.serve(lease_timeout="5s")
    events = numbered(2, ["k"])
    harness.push(events)
    worker = harness.driver().work(hold)
    call = worker.call(0)

    def has_outlived_its_timeout():
        assert not call.was_interrupted
        return harness.admin.key("q", "k").lease.age > 7

    eventually("an old lease", has_outlived_its_timeout)
    worker.finish_all()
    harness.assert_undisturbed(events)


def test_a_hung_handler_is_told_of_its_timeout_and_holds_up_no_other_key(harness):
    harness.serve(handler_timeout="1s")
    events = [("hung", "0"), ("hung", "1"), ("other", "2")]
    harness.push(events[:2])
    worker = harness.driver().work(lambda call: call.key == "other" and call.finish())
    wait_until_interrupted(worker.call(0))
    harness.admin.update_queue("q", {"handler_timeout": "off"})
    harness.push(events[2:])
    eventually("the other key", lambda: harness.pending() == 2)
    worker.finish_all()
    harness.assert_handled(events)
    assert next(call for call in worker.calls[1:] if call.key == "hung").attempt > 1


def test_a_purged_keys_handler_is_told_and_later_events_wait_for_it(harness):
    harness.serve()
    harness.push(numbered(2, ["k"]))
    worker = harness.driver().work(hold)
    call = worker.call(0)
    harness.admin.purge_key("q", "k")
    harness.push([("k", "after")])
    wait_until_interrupted(call)
    call.finish(state="stale")
    worker.finish_all()
    harness.assert_handled([("k", "after")])
    assert [(call.payload, call.state) for call in worker.calls] == [("0", ""), ("after", "")]


@pytest.mark.slow
def test_a_killed_workers_keys_are_served_again(harness):
    harness.serve(handover_grace="default")
    events = numbered(6, "abc")
    harness.push(events)
    first = harness.peer().work(hold)
    first.call(2)
    first.halt(signal.SIGKILL)
    second = harness.driver().work()
    harness.assert_handled(events)
    assert {call.payload for call in second.calls if call.attempt == 2} >= {"0", "1", "2"}


@pytest.mark.slow
def test_a_frozen_workers_late_outcomes_change_nothing_and_it_is_served_again(harness):
    harness.serve(lease_timeout="5s")
    events = numbered(2, "ab")
    harness.push(events)
    first = harness.driver().work(hold)
    old = [first.call(0), first.call(1)]
    first.halt(signal.SIGSTOP)
    harness.admin.update_queue("q", {"lease_timeout": "default"})
    second = harness.peer().work(hold)
    second.call(1)

    # These wait in the pipe, so the handlers may end before the worker has noticed anything.
    for call, outcome in zip(old, ["ack", "give_up"], strict=True):
        call.finish(outcome, state="stale")
        call.outcome = "ignored"
    first.thaw()
    first.wait_for("the handlers to end", lambda: all(call.ended != NEVER for call in old))
    second.command("drain")
    wait_until_draining(harness.admin)
    harness.push([("c", "2")])
    first.call(2).finish()
    eventually("the new key", lambda: harness.pending() <= 2)

    keys = [harness.admin.key("q", call.key) for call in second.calls]
    assert [(key.pending, key.state, key.worker) for key in keys] == [(1, b"", second.name)] * 2
    second.finish_all()
    harness.assert_handled([*events, ("c", "2")])


def test_a_reconnected_worker_does_not_run_a_key_beside_its_own_old_handler(harness):
    # With this policy the lease ends with the stream, so the server offers the key again at once.
    harness.serve(handover="on-disconnect")
    events, relay = [("a", "0"), ("a", "1"), ("b", "2")], harness.relay()
    harness.push(events[:2])
    worker = harness.driver(relay.address).work(lambda call: call.number == 1 or call.finish())
    call = worker.call(0)
    relay.cut()
    wait_until_interrupted(call)
    relay.resume()
    harness.push(events[2:])
    eventually("the other key", lambda: harness.pending() <= 2)
    worker.finish_all()
    harness.assert_handled(events)


def test_a_lease_that_never_arrives_is_granted_again(harness):
    harness.serve()
    events, relay = numbered(3, ["k"]), harness.relay()
    worker = harness.driver(relay.address).work()
    harness.wait_for_workers(worker)
    relay.hold_replies()
    harness.push(events)
    eventually("the lease", lambda: harness.admin.key("q", "k").lease)
    relay.cut()
    relay.resume()
    harness.assert_handled(events)
