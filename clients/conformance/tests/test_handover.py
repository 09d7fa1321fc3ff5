"""Under the default handover policy, no fault makes two workers run a key at the same time."""

import os
import signal

import pytest
from driver import hold
from harness import numbered
from support import eventually, wait_until_draining

KEYS = "abcdef"
EVENTS = numbered(2 * len(KEYS), KEYS)


def busy_worker(harness, addresses=None):
    """A worker that is in the middle of every key's first event."""
    harness.push(EVENTS)
    busy = harness.driver(addresses).work(hold)
    busy.call(len(KEYS) - 1)
    return busy


def idle_worker(harness):
    """A worker that would take any key that the busy one lets go."""
    idle = harness.peer().work()
    harness.wait_for_workers(idle)
    return idle


@pytest.mark.parametrize("shards", [1, 2])
def test_a_dropped_connection_disturbs_no_handler(harness, shards):
    harness.serve(shards=shards)
    relay = harness.relay()
    busy, idle = busy_worker(harness, relay.address), idle_worker(harness)
    relay.cut()
    # One handler ends during the outage, and the others after it.
    busy.call(0).finish()
    eventually("the worker to keep trying", lambda: relay.refused >= 3)
    relay.resume()
    harness.wait_for_workers(busy, idle)
    busy.finish_all()
    harness.assert_undisturbed(EVENTS)


@pytest.mark.parametrize("lost", ["request", "reply"])
def test_an_ack_that_is_lost_on_the_way_counts_once(harness, lost):
    harness.serve()
    relay = harness.relay()
    busy = busy_worker(harness, relay.address)
    if lost == "request":
        held = relay.hold()
        busy.call(0).finish(state="the ack")
        eventually("the ack", lambda: any(b"the ack" in each.from_client for each in held))
    else:
        relay.hold_replies()
        busy.call(0).finish(state="the ack")
        eventually("the ack", lambda: harness.pending() < len(EVENTS))
    relay.cut()
    relay.resume()
    busy.finish_all()
    harness.assert_undisturbed(EVENTS)
    assert harness.admin.key("q", busy.call(0).key).state == b"the ack"


@pytest.mark.slow
def test_a_silent_connection_is_left_for_another_address(harness):
    harness.serve(handover_grace="15s")
    relays = [harness.relay(), harness.relay()]
    relays[1].cut()
    busy = busy_worker(harness, ",".join(relay.address for relay in relays))
    relays[0].hold()
    relays[1].resume()
    eventually("the other address", lambda: relays[1].connections)
    busy.finish_all()
    harness.assert_undisturbed(EVENTS)


def test_a_restart_disturbs_no_handler(harness):
    harness.serve()
    busy, idle = busy_worker(harness), idle_worker(harness)
    harness.server.restart()
    harness.wait_for_workers(busy, idle)
    busy.finish_all()
    harness.assert_undisturbed(EVENTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "shards"), [(signal.SIGKILL, 2), (signal.SIGSTOP, 1)], ids=["killed", "frozen"]
)
def test_a_failover_disturbs_no_handler_and_no_producer(harness, fault, shards):
    harness.serve_cluster(shards=shards)
    busy, idle = busy_worker(harness), idle_worker(harness)
    sent = [(KEYS[n % len(KEYS)], f"sent {n}") for n in range(36)]
    busy.send_all(sent[:12])
    busy.outcomes(12)
    leader = harness.leader()
    busy.send_all(sent[12:24])
    os.kill(leader.pid, fault)
    busy.send_all(sent[24:])
    harness.connect([node for node in harness.nodes if node is not leader])
    busy.close_producer()
    harness.wait_for_workers(busy, idle)
    busy.finish_all()
    harness.assert_undisturbed(EVENTS + sent)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["closed", "silent"])
def test_a_worker_that_is_cut_off_tells_its_handlers_before_their_keys_move(harness, fault):
    # An SDK may tell its handlers as late as a tenth of the grace period before its end.
    harness.serve(handover_grace="10s")
    relay = harness.relay()
    busy_worker(harness, relay.address)
    idle = idle_worker(harness)
    if fault == "closed":
        relay.cut()
    else:
        # The worker sees nothing, and the server sees the end at once: the worst case.
        for connection in relay.hold():
            connection.disconnect_server()
    harness.assert_handled(EVENTS)
    assert len(idle.calls) == len(EVENTS)


def test_a_draining_worker_reconnects_to_store_its_last_ack(harness):
    harness.serve()
    relay = harness.relay()
    harness.push(numbered(2, ["k"]))
    worker = harness.driver(relay.address).work(hold)
    call = worker.call(0)
    worker.command("drain")
    wait_until_draining(harness.admin)
    relay.cut()
    call.finish()
    eventually("the worker to keep trying", lambda: relay.refused >= 3)
    relay.resume()
    assert worker.report("stopped")["error"] is None
    assert [(event.payload, event.attempt) for event in harness.admin.peek("q")] == [(b"1", 1)]


@pytest.mark.slow
def test_a_drain_fails_if_its_last_ack_cannot_be_confirmed(harness):
    harness.serve(handover_grace="default")
    relay = harness.relay()
    harness.push(numbered(1, ["k"]))
    worker = harness.driver(relay.address).work(hold)
    call = worker.call(0)
    relay.cut()
    worker.command("drain")
    call.finish()
    assert worker.report("stopped")["error"] is not None
