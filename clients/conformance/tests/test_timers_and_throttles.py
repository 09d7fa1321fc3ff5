"""Timers are set, replaced and cancelled in order, and a handler can throttle more than its key."""

import time

import pytest
from driver import hold
from harness import numbered
from support import eventually
from test_worker import HOUR_MS, PREFETCH_ALL, WARM_UP, warmed_up


def timer_count(harness):
    return harness.admin.queue("q").timers


def test_a_timer_blocks_nothing_and_is_delivered_unless_it_is_replaced(harness):
    harness.serve()
    driver, now_ms = harness.driver().work(), time.time_ns() // 10**6
    driver.send_timer("k", "in an hour", after_ms=HOUR_MS)
    driver.send_timer("k", "replaced", "remind", at_ms=now_ms + HOUR_MS)
    driver.send("k", "plain")
    assert driver.call(0).payload == "plain"
    assert timer_count(harness) == 2
    driver.send_timer("k", "replacement", "remind", after_ms=1)
    driver.call(1)
    driver.send_timer("k", "overdue", at_ms=now_ms - HOUR_MS)
    driver.call(2)
    harness.assert_undisturbed([("k", "plain"), ("k", "replacement"), ("k", "overdue")])
    assert timer_count(harness) == 1


def test_a_producers_cancel_does_not_overtake_its_timer(harness):
    harness.serve(shards=2)
    driver = harness.driver()
    assert not driver.cancel_timer("k", "remind")
    # The ban keeps the timer in the producer's buffer for a while.
    harness.admin.ban_key("q", "k", duration=0.3)
    driver.send_timer("k", "too long a name", "n" * 257, after_ms=HOUR_MS)
    driver.send_timer("", "a name without a key", "remind", after_ms=HOUR_MS)
    driver.send_timer("k", "valid", "remind", after_ms=HOUR_MS)
    assert driver.cancel_timer("k", "remind")
    assert timer_count(harness) == 0
    refused = {"too long a name": "invalid", "a name without a key": "invalid"}
    assert driver.outcomes(3) == refused | {"valid": None}


def test_an_ack_cancels_a_timer_that_came_due_behind_it(harness):
    harness.serve(**PREFETCH_ALL)
    worker = warmed_up(harness)
    # Each key's event "cancels" ends its run, is in the middle of it, or precedes a failure.
    runs = {
        "alone": ["cancels"],
        "middle": ["first", "cancels", "last"],
        "failing": ["first", "cancels", "fails"],
    }
    events = [(key, payload) for key, run in runs.items() for payload in run]
    harness.push(events)
    worker.call(len(WARM_UP) + len(runs) - 1)
    for key in runs:
        worker.send_timer(key, "reminder", "remind", after_ms=0)
    eventually("the timers to fire", lambda: harness.pending() == len(events) + len(runs))
    eventually(
        "whole runs to be sent ahead",
        lambda: all(harness.admin.key("q", key).lease.events >= len(runs[key]) for key in runs),
    )

    def finish(call):
        if call.payload == "fails" and call.attempt == 1:
            call.finish("retry", delay_ms=1)
        else:
            names = ["remind", "unknown", "remind"] if call.payload == "cancels" else []
            call.finish(cancel_timers=names)

    worker.finish_all(finish)
    harness.assert_handled(WARM_UP + events)


def test_a_failed_handler_cancels_nothing(harness):
    harness.serve()
    driver = harness.driver().work(hold)
    driver.send_timer("k", "reminder", "remind", after_ms=HOUR_MS)
    driver.send("k", "0")
    driver.call(0).finish("retry", delay_ms=1, cancel_timers=["remind"])
    driver.call(1).finish("postpone", delay_ms=1, cancel_timers=["remind"])
    driver.call(2).finish()
    harness.assert_handled([("k", "0")])
    assert timer_count(harness) == 1


def test_a_cancel_survives_a_lost_ack_and_is_not_repeated_by_a_later_one(harness):
    harness.serve(**PREFETCH_ALL)
    relay, events = harness.relay(), numbered(2, ["k"])
    worker = warmed_up(harness, addresses=relay.address)
    worker.send_timer("k", "cancelled", "remind", after_ms=HOUR_MS)
    worker.outcomes(1)
    harness.push(events)
    cancelling, held = worker.call(len(WARM_UP)), relay.hold()
    cancelling.finish(cancel_timers=["remind"])
    eventually("the ack", lambda: any(b"remind" in each.from_client for each in held))
    relay.cut()
    relay.resume()
    eventually("the cancel", lambda: timer_count(harness) == 0)
    worker.send_timer("k", "kept", "remind", after_ms=HOUR_MS)
    worker.outcomes(2)
    worker.finish_all()
    harness.assert_undisturbed(WARM_UP + events)
    assert timer_count(harness) == 1


@pytest.mark.parametrize(
    ("scope", "stopped"),
    [("tenant", ["{a}2"]), ("queue", ["{a}2", "{b}1"])],
    ids=["tenant", "queue"],
)
def test_a_throttle_stops_its_scope_and_uses_no_attempt(harness, scope, stopped):
    harness.serve()
    admin, others = harness.admin, numbered(2, ["{a}2", "{b}1"])
    harness.push([("{a}1", "throttles")])
    worker = harness.driver().work(hold)
    worker.call(0).finish("postpone", delay_ms=HOUR_MS, scope=scope)
    eventually("the throttle", lambda: admin.key("q", "{a}1").wait)
    assert admin.key("q", "{a}1").failures == 0

    worker.finish_all()
    harness.push(others)
    eventually("the other keys", lambda: harness.pending() == 1 + len(stopped))
    for key in stopped:
        eventually(f"{key} to wait", lambda key=key: admin.key("q", key).status == "limited")
        assert 3000 < admin.key("q", key).wait <= 3601
    assert [call for call in worker.calls if call.key in stopped] == []

    if scope == "tenant":
        admin.resume_tenant("q", "a")
    else:
        admin.resume_queue("q")
    # The key that set the throttle has no delay of its own, so it goes on too.
    harness.assert_handled([("{a}1", "throttles"), *others])
    assert {call.attempt for call in worker.calls} == {1}
