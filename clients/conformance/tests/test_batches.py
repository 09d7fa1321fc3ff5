"""A batch handler gets each key's events in order, and only a bad event is blamed."""

import pytest
from driver import hold
from harness import numbered
from support import by_key, eventually
from test_emit import KEYS, REMIND, assert_emitted, emit_two, emitted, serve, split

QUICK_RETRIES = {"retry_min": "1ms", "retry_max": "1ms", "on_exhausted": "skip"}


def batches(worker):
    return [report["payloads"] for report in worker.reports["batch"]]


def record(call):
    """Acks, and records the event in the key's state and in two emitted events."""
    emit_two(call, state=f"{call.state}{call.payload},")


def assert_recorded(harness, events):
    """The effects of exactly these events have been stored, once and in order."""
    harness.wait_until_empty()
    for key, payloads in by_key(events).items():
        state = harness.admin.key("q", key).state.decode()
        assert state == "".join(f"{it}," for it in payloads), "the states differ"
    assert_emitted(harness, split(events))


def dead_letters(harness):
    admin = harness.admin
    return [admin.dead_letter("q", it.id)[1].payload.decode() for it in admin.dead_letters("q")]


@pytest.mark.parametrize("per_key", [False, True])
def test_batches_are_filled_up_to_their_size_and_keep_each_key_in_order(harness, per_key):
    serve(harness)
    events = numbered(80, KEYS[:4])
    harness.push(events)
    worker = harness.driver(concurrency=2).work_batches(8, record, per_key=per_key)
    assert_recorded(harness, events)
    harness.assert_undisturbed(events)
    assert max(map(len, batches(worker))) == 8
    most_keys = max(len({int(it) % 4 for it in batch}) for batch in batches(worker))
    assert (most_keys == 1) == per_key


@pytest.mark.parametrize("per_key", [False, True])
@pytest.mark.parametrize("outcome", ["error", "give_up"])
def test_only_the_event_that_fails_its_batches_is_exhausted(harness, outcome, per_key):
    serve(harness, max_attempts=1, **QUICK_RETRIES)
    events = numbered(32, KEYS[:2])
    harness.push(events)
    worker = harness.driver(concurrency=1).work_batches(
        16, lambda call: call.finish(outcome) if call.payload == "5" else record(call), per_key
    )
    assert_recorded(harness, [it for it in events if it[1] != "5"])
    assert dead_letters(harness) == ["5"]
    sizes = [len(batch) for batch in batches(worker) if "5" in batch]
    assert sizes[0] > 1
    assert sizes.index(1) == len(sizes) - 1


def test_failing_one_event_acks_those_before_it_and_the_other_keys(harness):
    serve(harness, max_attempts=2, **QUICK_RETRIES)
    events = numbered(12, KEYS[:2])
    harness.push(events)

    def finish(call):
        if call.payload == "4":
            emit_two(call, outcome="error", state="discarded")
        else:
            record(call)

    worker = harness.driver(concurrency=1).work_batches(100, finish, fails_alone=True)
    good = [it for it in events if it[1] != "4"]
    assert_recorded(harness, good)
    harness.assert_handled(good)
    assert len(batches(worker)[0]) > 1
    assert [call.attempt for call in worker.calls if call.payload == "4"] == [1, 2]
    assert dead_letters(harness) == ["4"]


def test_a_postponed_batch_uses_no_attempt(harness):
    serve(harness)
    events = numbered(6, KEYS[:3])
    harness.push(events)
    worker = harness.driver(concurrency=1).work_batches(100, hold)
    record(worker.call(0))
    worker.call(1).finish("postpone", delay_ms=1)
    worker.finish_all(record)
    assert_recorded(harness, events)
    assert {call.attempt for call in worker.calls} == {1}


@pytest.mark.parametrize("when", ["while it runs", "before its acks are confirmed"])
def test_a_batch_counts_once_if_its_connection_breaks(harness, when):
    serve(harness)
    events = numbered(9, KEYS[:3])
    harness.push(events)
    relay = harness.relay()
    worker = harness.driver(relay.address, concurrency=1).work_batches(100, hold)
    record(worker.call(0))
    worker.call(1)
    if when != "while it runs":
        relay.hold_replies()
        worker.finish_all(record)
        eventually("the batch's acks", lambda: harness.pending() < len(events))
    relay.cut()
    eventually("the worker to keep trying", lambda: relay.refused >= 3)
    relay.resume()
    worker.finish_all(record)
    harness.wait_until_empty()
    worker.drain()
    assert_recorded(harness, events)
    harness.assert_undisturbed(events)


def test_the_timers_of_a_batch_follow_the_order_of_its_events(harness):
    serve(harness)
    steps = {"kept": ["cancel", "set", "none"], "cancelled": ["set", "cancel", "none"]}
    harness.push([(key, step) for key in steps for step in steps[key]])

    def finish(call):
        reminder = emitted(call.key, "reminder", queue="q", timer=REMIND)
        call.finish(
            emit=[reminder] * (call.payload == "set"),
            cancel_timers=["remind"] * (call.payload == "cancel"),
        )

    worker = harness.driver().work_batches(10, finish, per_key=True)
    harness.wait_until_empty()
    assert sorted(batches(worker)) == sorted(steps.values())
    assert [timer.key for timer in harness.admin.timers("q")] == ["kept"]
