"""What a handler emits arrives once and in order, and only if its event is acked."""

import pytest
from credentials import token_entry
from driver import NEVER, hold
from harness import LONG_GRACE, numbered
from support import by_key, eventually, wait_until_draining
from test_connection import TRACE_ID
from test_worker import HOUR_MS, PREFETCH_ALL, WARM_UP, warmed_up

from keylane.testing import Server

MIB = 1 << 20
REMIND = {"name": "remind", "after_ms": HOUR_MS, "at_ms": None}
KEYS = [f"k{n}" for n in range(8)]


def emitted(key, payload, **fields):
    defaults = {"type": "", "dedup_id": "", "headers": {}, "delay_ms": 0, "timer": None}
    return {"queue": "out", "key": key, "payload": payload, "repeat": 1} | defaults | fields


def split(events):
    """The events that `emit_two` emits for these."""
    return [(f"to {key}", f"{payload}{half}") for key, payload in events for half in "ab"]


def emit_two(call, **effects):
    call.finish(emit=[emitted(*it) for it in split([(call.key, call.payload)])], **effects)


def serve(harness, shards=1, **settings):
    """Starts a server with the queues "q" and "out"."""
    harness.serve(shards=shards, **settings)
    harness.admin.create_queue("out", {"shards": shards})


def arrived(harness, queue="out"):
    """Waits for the outbox of "q" to empty, and returns the queue's events."""
    eventually("an empty outbox", lambda: harness.admin.queue("q").outbox == 0)
    return list(harness.admin.peek(queue))


def assert_emitted(harness, events):
    found = [(event.key, event.payload.decode()) for event in arrived(harness)]
    # Comparing first keeps pytest from printing large payloads.
    are_equal = by_key(found) == by_key(events)
    assert are_equal, f"the emitted events differ: {[(key, it[:8]) for key, it in found[:100]]}"


def prefetched_run(harness, count):
    """Returns a relay, and the calls of a worker behind it that was sent `count` events of "k"."""
    relay = harness.relay()
    worker = warmed_up(harness, addresses=relay.address)
    harness.push(numbered(count, ["k"]))
    worker.call(len(WARM_UP))
    eventually("the whole run", lambda: harness.admin.key("q", "k").lease.events == count)
    return relay, (worker.call(len(WARM_UP) + n) for n in range(count))


@pytest.mark.parametrize("shards", [1, 3])
def test_emitted_events_arrive_once_and_in_order(harness, shards):
    serve(harness, shards)
    events = numbered(200, KEYS)
    harness.push(events)
    worker = harness.driver().work(emit_two)
    harness.assert_undisturbed(events)
    worker.drain()
    assert_emitted(harness, split(events))


def test_events_that_overtake_by_priority_emit_once(harness):
    serve(harness, order="priority", **PREFETCH_ALL, **{"priority.urgent": 9})
    events = numbered(400, KEYS)
    with harness.client.producer("q") as producer:
        for number, (key, payload) in enumerate(events):
            producer.send(key, payload, type="urgent" if number % 3 else "")
    worker = harness.driver().work(emit_two)
    harness.wait_until_empty()
    worker.drain()
    found = [(event.key, event.payload.decode()) for event in arrived(harness)]
    assert sorted(found) == sorted(split(events))


def test_an_ack_that_was_sent_is_repeated_only_as_it_was(harness):
    serve(harness, **PREFETCH_ALL)
    relay, calls = prefetched_run(harness, 4)
    # The first ack is applied, and its confirmation is lost.
    relay.hold_replies()
    emit_two(next(calls), state="first")
    eventually("the first ack", lambda: harness.pending() == 3)
    # The second is lost on its way.
    held = relay.hold()
    emit_two(next(calls), state="second")
    eventually("the second ack", lambda: any(b"second" in each.from_client for each in held))
    # The third is made while the connection is dead.
    emit_two(next(calls), state="third")
    last = next(calls)
    relay.cut()
    relay.resume()
    emit_two(last)
    harness.assert_undisturbed(WARM_UP + numbered(4, ["k"]))
    assert_emitted(harness, split(numbered(4, ["k"])))
    assert harness.admin.key("q", "k").state == b"third"


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 3])
def test_broken_connections_and_restarts_neither_repeat_nor_lose_an_emit(harness, shards):
    serve(harness, shards, **PREFETCH_ALL)
    relay = harness.relay()
    worker, events = harness.driver(relay.address).work(), numbered(320, KEYS)

    def reconnect():
        relay.cut()
        relay.resume()

    for index, fault in enumerate([reconnect, harness.server.restart] * 2):
        # A shard sends runs only to a worker whose speed it has measured on this stream.
        worker.finish_all(lambda call: call.payload == "warm-up" and call.finish())
        harness.push([(key, "warm-up") for key in KEYS] * len(WARM_UP))
        harness.wait_until_empty()
        # The fault comes when some acks are applied but unconfirmed, and others are on their way.
        harness.push(events[80 * index : 80 * (index + 1)])
        eventually("a run", lambda: any(events_leased(harness, key) > 1 for key in KEYS))
        worker.wait_for("a call", lambda: worker.calls[-1].outcome is None)
        relay.hold_replies()
        worker.finish_all(emit_two)
        eventually("an ack", lambda: harness.pending() < 80)
        fault()
        harness.wait_until_empty()
    assert_emitted(harness, split(events))


def events_leased(harness, key):
    lease = harness.admin.key("q", key).lease
    return lease.events if lease else 0


def test_a_failed_handler_emits_nothing(harness):
    serve(harness)
    harness.push([("k", "0")])
    worker = harness.driver().work(hold)
    for index, outcome in enumerate(["error", "retry", "postpone", "ack"]):
        worker.call(index).finish(outcome, delay_ms=1, emit=[emitted("k", outcome)])
    harness.push([("k", "1")])
    worker.call(4).finish("give_up", emit=[emitted("k", "give_up")])
    eventually("the key to be held", lambda: harness.admin.key("q", "k").status == "held")
    assert_emitted(harness, [("k", "ack")])


def test_a_handler_that_has_lost_its_lease_emits_nothing(harness):
    serve(harness, handover_grace="2s")
    harness.push([("k", "0")])
    worker = harness.driver().work(hold)
    first = worker.call(0)
    harness.admin.evict_worker("q", worker.name)
    eventually("the loss", lambda: first.was_interrupted)
    first.finish(emit=[emitted("k", "interrupted")])
    worker.drain()
    harness.driver().work(emit_two)
    harness.wait_until_empty()
    assert_emitted(harness, split([("k", "0")]))


def test_a_nack_keeps_the_emits_before_it_although_they_fill_several_requests(harness):
    serve(harness, **PREFETCH_ALL)
    relay, calls = prefetched_run(harness, 8)
    # Together they exceed the 16 MiB of a request.
    events = [emitted("k", f"{n:02}", repeat=MIB // 2) for n in range(18)]
    relay.hold()
    for n in range(6):
        next(calls).finish(emit=events[3 * n : 3 * n + 3])
    next(calls).finish()
    failing = next(calls)
    failing.finish("retry", delay_ms=HOUR_MS, emit=[emitted("k", "discarded")])
    eventually("the handler to end", lambda: failing.ended != NEVER)
    relay.cut()
    relay.resume()
    eventually("the nack", lambda: harness.admin.key("q", "k").failures == 1)
    assert harness.pending() == 1
    assert_emitted(harness, [("k", it["payload"] * it["repeat"]) for it in events])


def test_an_emitted_event_has_its_fields_and_its_handlers_trace(harness):
    harness.serve()
    driver = harness.driver().work(hold)
    driver.send("k", "0", traceparent=f"00-{TRACE_ID}-00000000000000a1-01")
    fields = {"type": "priced", "dedup_id": "d", "headers": {"région": "日本"}}
    repeated = [emitted("k", payload, **fields) for payload in ("é🔑", "duplicate")]
    driver.call(0).finish(emit=[*repeated, emitted("later", "", delay_ms=HOUR_MS), emitted("", "")])
    harness.wait_until_empty()
    # The queue "out" is made on the way.
    assert_emitted(harness, [("k", "é🔑"), ("later", ""), ("", "")])
    [event] = [event for event in arrived(harness) if event.key == "k"]
    assert event.headers.pop("traceparent").startswith(f"00-{TRACE_ID}-")
    assert {name: getattr(event, name) for name in fields} == fields
    assert harness.admin.key("out", "later").status == "delayed"


def test_an_emitted_timer_blocks_nothing_and_fires(harness):
    serve(harness)
    harness.push([("k", "0")])
    soon = {"name": "", "after_ms": 1, "at_ms": None}
    timers = [
        emitted("k", "distant", timer=REMIND),
        emitted("k", "plain"),
        emitted("k", "own", queue="q", timer=soon),
    ]
    worker = harness.driver().work(hold)
    worker.call(0).finish(emit=timers)
    worker.call(1).finish()
    harness.assert_undisturbed([("k", "0"), ("k", "own")])
    assert_emitted(harness, [("k", "plain")])
    assert harness.admin.queue("out").timers == 1


@pytest.mark.parametrize("steps", [("set", "cancel"), ("cancel", "set")], ids="_then_".join)
def test_a_keys_emitted_timers_and_cancels_keep_their_order(harness, steps):
    serve(harness, **PREFETCH_ALL)
    relay, calls = prefetched_run(harness, 2)
    effects = {
        "set": {"emit": [emitted("k", "reminder", queue="q", timer=REMIND)]},
        "cancel": {"cancel_timers": ["remind"]},
    }
    # While there is no stream, the SDK is free to merge the acks.
    relay.cut()
    eventually("the worker to keep trying", lambda: relay.refused >= 2)
    call = next(calls)
    call.finish(**effects[steps[0]])
    worker = call.driver
    worker.finish_all(lambda later: later.finish(**effects[steps[1]]))
    refused = relay.refused
    eventually("the worker to keep trying", lambda: relay.refused >= refused + 2)
    relay.resume()
    harness.wait_until_empty()
    arrived(harness)
    assert harness.admin.queue("q").timers == (steps[-1] == "set")


def test_an_invalid_emit_is_refused_at_the_call_and_spares_the_others(harness):
    serve(harness)
    harness.push(numbered(3, ["k"]))
    worker = harness.driver().work(hold)
    invalid = [
        emitted("k", "", queue=""),
        emitted("k", "", queue="no spaces"),
        emitted("k", "", queue="q" * 129),
        emitted("k" * 1025, ""),
        emitted("k", "x" * (MIB + 1)),
        emitted("k", "", type="t" * 257),
        emitted("k", "", dedup_id="d" * 257),
        emitted("k", "", headers={"h": "v" * (16 << 10)}),
        emitted("k", "", delay_ms=11 * 366 * 24 * HOUR_MS),
        emitted("k", "", delay_ms=1, timer=REMIND),
        emitted("", "", timer=REMIND),
    ]
    many, large = numbered(1001, ["many"]), [("large", str(n) * (MIB - 1000)) for n in range(5)]
    worker.call(0).finish(emit=[*invalid, emitted("k", "valid")])
    worker.call(1).finish(emit=[emitted(*it) for it in many])
    worker.call(2).finish(emit=[emitted(*it) for it in large])
    harness.assert_undisturbed(numbered(3, ["k"]))
    refused = [(it["call"], it["index"], it["error"]) for it in worker.reports["refused"]]
    expected = [(1, index) for index in range(len(invalid))] + [(2, 1000), (3, 4)]
    assert refused == [(call, index, "invalid") for call, index in expected]
    assert_emitted(harness, [("k", "valid"), *many[:1000], *large[:4]])


@pytest.mark.parametrize("is_draining", [False, True], ids=["running", "draining"])
def test_a_worker_stops_if_its_token_may_not_push_to_the_target(harness, tmp_path, is_draining):
    tokens = tmp_path / "tokens"
    tokens.write_text(
        token_entry("all", "admin") + token_entry("step", "work") + 'push=["allowed"]\n'
    )
    harness.connect([harness.enter_context(Server(f"--tokens={tokens}"))], token="all")
    for queue in ("q", "allowed", "out"):
        harness.admin.create_queue(queue, LONG_GRACE)
    harness.push(numbered(2, ["k"]))
    worker = harness.driver(token="step").work(hold)
    worker.call(0).finish(emit=[emitted("k", "0", queue="allowed")])
    forbidden = worker.call(1)
    eventually("the first ack", lambda: harness.pending() == 1)
    if is_draining:
        worker.command("drain")
        wait_until_draining(harness.admin)
    forbidden.finish(emit=[emitted("k", "1", queue="allowed"), emitted("k", "1")])
    assert worker.report("stopped")["error"] == "forbidden"
    assert harness.pending() == 1
    assert [event.payload for event in arrived(harness, "allowed")] == [b"0"]
    assert_emitted(harness, [])
