"""A worker handles each key in order, one event at a time, and reports each outcome."""

from driver import hold
from harness import numbered
from support import eventually, wait_until_draining

HOUR_MS = 3_600_000
# With this, the server sends a worker all that it can, and never asks for it back.
PREFETCH_ALL = {"inbox_target": "1h"}
WARM_UP = numbered(5, ["warm-up"])


def warmed_up(harness, **options):
    """A worker whose speed the server has measured, and which holds its later handler calls."""
    harness.push(WARM_UP)
    worker = harness.driver(**options)
    worker.work(lambda call: call.key == "warm-up" and call.finish())
    harness.wait_until_empty()
    return worker


def test_two_workers_keep_each_key_in_order_with_its_state_on_several_shards(harness):
    harness.serve(shards=3)
    events = numbered(100, ["long"] * 10 + [f"k{n}" for n in range(10)])

    def count(call):
        call.finish(state=str(int(call.state or 0) + 1))

    harness.wait_for_workers(harness.driver().work(count), harness.driver().work(count))
    harness.push(events)
    harness.assert_undisturbed(events)
    states = {key: harness.admin.key("q", key).state for key in dict(events)}
    assert states == {"long": b"50"} | {f"k{n}": b"5" for n in range(10)}


def test_a_nack_restarts_at_its_event_although_later_ones_were_sent_ahead(harness):
    harness.serve(**PREFETCH_ALL)
    worker, events = warmed_up(harness), numbered(4, ["a"])
    harness.push(events)
    worker.call(len(WARM_UP)).finish(state="kept")
    failing = worker.call(len(WARM_UP) + 1)
    eventually("events to be sent ahead", lambda: harness.admin.key("q", "a").lease.events >= 3)
    failing.finish("error", state="discarded")
    worker.finish_all()
    harness.assert_handled(WARM_UP + events)
    calls = [(call.payload, call.attempt, call.state) for call in worker.calls[len(WARM_UP) + 1 :]]
    assert calls == [("1", 1, "kept"), ("1", 2, "kept"), ("2", 1, "kept"), ("3", 1, "kept")]
    assert worker.calls[-1].token > failing.token


def test_each_kind_of_failure_has_its_effect(harness):
    harness.serve(retry_min="1m", retry_max="1m", on_exhausted="skip")
    admin, outcomes = harness.admin, ["error", "retry", "postpone", "give_up"]
    harness.push([(outcome, "0") for outcome in outcomes])
    harness.driver().work(lambda call: call.finish(call.key, delay_ms=HOUR_MS))

    [dead] = eventually("the dead letter", lambda: list(admin.dead_letters("q")))
    assert (dead.key, dead.attempts) == ("give_up", 1)
    assert "planned" in dead.reason
    eventually("the delays", lambda: all(admin.key("q", key).wait for key in outcomes[:3]))
    error, retry, postponed = (admin.key("q", key) for key in outcomes[:3])
    assert (error.failures, retry.failures, postponed.failures) == (1, 1, 0)
    assert "planned" in error.last_failure
    assert "planned" in retry.last_failure
    assert error.wait < 100
    assert 3000 < retry.wait <= 3601
    assert 3000 < postponed.wait <= 3601


def test_an_empty_state_clears_the_key_and_no_state_leaves_it(harness):
    harness.serve()
    events, states = numbered(4, ["k"]), ["é", None, "", None]
    harness.push(events)
    worker = harness.driver().work(lambda call: call.finish(state=states[int(call.payload)]))
    harness.assert_undisturbed(events)
    assert [call.state for call in worker.calls] == ["", "é", "é", ""]


def test_a_leased_key_waits_when_a_worker_joins_and_more_events_arrive(harness):
    harness.serve()
    events = [("a", "first"), ("a", "second"), *numbered(10, ["b", "c"])]
    harness.push(events[:1])
    first = harness.driver().work(lambda call: call.payload == "first" or call.finish())
    first.call(0)
    second = harness.peer().work()
    harness.wait_for_workers(second)
    harness.push(events[1:])
    eventually("the other keys", lambda: harness.pending() <= 2)
    second.drain()
    harness.assert_exclusive()
    first.finish_all()
    harness.assert_undisturbed(events)


def test_no_more_handlers_run_than_the_concurrency(harness):
    harness.serve(**PREFETCH_ALL)
    worker, events = warmed_up(harness, concurrency=3), numbered(9, "abcdefghi")
    harness.push(events)
    worker.call(len(WARM_UP) + 2)
    eventually("a full inbox", lambda: harness.admin.queue("q").leased_keys == 9)
    worker.finish_all()
    harness.assert_undisturbed(WARM_UP + events)
    calls = worker.calls
    assert max(sum(it.started <= call.started < it.ended for it in calls) for call in calls) <= 3


def test_an_event_that_arrives_with_its_keys_last_ack_is_delivered(harness):
    harness.serve()
    events = numbered(20, ["k"])
    driver = harness.driver()

    def send_the_next(call):
        driver.send_all(events[int(call.payload) + 1 :][:1])
        call.finish()

    driver.work(send_the_next).send(*events[0])
    driver.call(len(events) - 1)
    harness.assert_undisturbed(events)


def test_events_without_a_key_run_side_by_side(harness):
    harness.serve()
    harness.push(numbered(3, [""]))
    worker = harness.driver().work(hold)
    worker.call(2)
    worker.finish_all()
    harness.wait_until_empty()
    assert sorted(call.payload for call in worker.calls) == ["0", "1", "2"]


def test_a_drain_finishes_started_events_and_returns_the_others_at_once(harness):
    harness.serve(**PREFETCH_ALL)
    first, events = warmed_up(harness, concurrency=1), numbered(12, "abcd")
    harness.push(events)
    running = first.call(len(WARM_UP))
    eventually("a full inbox", lambda: harness.admin.queue("q").leased_keys == 4)
    first.command("drain")
    harness.peer().work()
    eventually("the other keys", lambda: harness.pending() == 3)
    assert first.reports["stopped"] == []
    running.finish()
    assert first.report("stopped")["error"] is None
    harness.assert_undisturbed(WARM_UP + events)
    assert first.calls[len(WARM_UP) :] == [running]


def test_a_drained_workers_acks_are_durable(harness):
    harness.serve()
    harness.push(numbered(2, ["k"]))
    worker = harness.driver().work(hold)
    running = worker.call(0)
    worker.command("drain")
    wait_until_draining(harness.admin)
    running.finish()
    assert worker.report("stopped")["error"] is None
    harness.server.restart()
    harness.assert_stored([("k", "1")])


def test_an_operator_can_drain_a_worker(harness):
    harness.serve()
    worker = harness.driver().work()
    harness.wait_for_workers(worker)
    harness.admin.drain_worker("q", worker.name)
    assert worker.report("stopped")["error"] is None
