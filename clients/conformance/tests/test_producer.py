"""A producer stores each event once, and each key in order, or says that it could not."""

import pytest
from harness import numbered
from support import eventually

# Among them are routing groups, text that only resembles one, and text that is not ASCII.
KEYS = ["a", "b", "c", "{g}a", "{g}b", "{}a", "{g", "é", "鍵", "🔑", "{é}a"]


def wait_until_buffered(producer):
    """Returns once the driver has carried out every earlier `send`."""
    producer.send("k" * 5000, "barrier")
    assert producer.report("failed")["payload"] == "barrier"


def test_ten_thousand_events_of_one_key_stay_in_order(harness):
    harness.serve()
    events = numbered(11_000, ["long"] * 10 + ["other"])
    producer = harness.driver()
    producer.send_all(events)
    producer.close_producer()
    harness.assert_stored(events)


def test_each_key_goes_to_its_shard_in_order(harness):
    harness.serve(shards=3)
    events = numbered(1000, KEYS)
    producer = harness.driver()
    # By the second half, the producer has had time to learn the number of shards.
    producer.send_all(events[:500])
    producer.outcomes(500)
    producer.send_all(events[500:])
    producer.close_producer()
    harness.assert_stored(events)


def test_server_kills_lose_and_repeat_nothing(harness):
    harness.serve(shards=2)
    events = numbered(1500, KEYS)
    producer = harness.driver()
    for start in range(0, len(events), 500):
        producer.send_all(events[start : start + 500])
        producer.outcomes(start + 1)
        harness.server.restart()
    producer.close_producer()
    harness.assert_stored(events)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_batch_whose_confirmation_is_lost_is_stored_once(harness, shards):
    harness.serve(shards=shards)
    events, relay = numbered(300, KEYS), harness.relay()
    producer = harness.driver(relay.address)
    for start in (0, 50):
        producer.send_all(events[start : start + 50])
        producer.outcomes(start + 50)
    relay.hold_replies()
    producer.send_all(events[100:200])
    eventually("an unconfirmed event to be stored", lambda: harness.pending() > 100)
    relay.cut()
    producer.send_all(events[200:])
    relay.resume()
    producer.close_producer()
    harness.assert_stored(events)


def test_a_full_key_keeps_its_order_and_holds_up_no_other(harness):
    harness.serve(max_pending_per_key=5)
    events = [*numbered(200, ["full"]), ("other", "other")]
    producer = harness.driver()
    producer.send_all(events)
    assert producer.outcomes(6) == dict.fromkeys(["0", "1", "2", "3", "4", "other"])
    harness.admin.update_queue("q", {"max_pending_per_key": 1000})
    producer.send("full", "last")
    producer.close_producer()
    harness.assert_stored([*events, ("full", "last")])


@pytest.mark.parametrize("limit", [{"max_pending": 45}, {"max_pending_per_key": 15}], ids=str)
def test_refusals_while_a_worker_makes_room_reorder_nothing(harness, limit):
    harness.serve(**limit)
    events = numbered(90, ["a", "b", "c"])
    driver = harness.driver()
    driver.send_all(events)
    eventually("a refusal", lambda: harness.admin.queue("q").counters.refused)
    driver.work().close_producer()
    harness.assert_undisturbed(events)


def test_a_temporary_ban_is_waited_out(harness):
    harness.serve()
    events = numbered(20, ["banned", "free"])
    producer = harness.driver()
    wait_until_buffered(producer)
    harness.admin.ban_key("q", "banned", duration=1)
    producer.send_all(events)
    producer.close_producer()
    harness.assert_stored(events)


def test_a_failed_event_takes_along_the_buffered_events_of_its_key(harness):
    harness.serve()
    harness.admin.ban_key("q", "bad")
    relay = harness.relay()
    relay.cut()
    producer = harness.driver(relay.address)
    producer.send_all(numbered(3, ["bad", "good"]))
    wait_until_buffered(producer)
    relay.resume()
    assert producer.outcomes(3) == {"0": "key_banned", "1": None, "2": "behind_refused"}
    assert not any(report["fate_unknown"] for report in producer.reports["failed"])

    harness.admin.unban_key("q", "bad")
    producer.send("bad", "3")
    producer.outcomes(4)
    harness.assert_stored([("good", "1"), ("bad", "3")])


def test_an_event_over_a_limit_fails_alone(harness):
    harness.serve()
    producer = harness.driver()
    producer.send("k", "before")
    # The limit is on bytes, and this key has fewer characters than that.
    producer.send("鍵" * 400, "key")
    producer.send("k", "dedup_id", dedup_id="d" * 5000)
    producer.send("k", "headers", headers={"name": "v" * 100_000})
    producer.send("k", "after")
    errors = dict.fromkeys(["key", "dedup_id", "headers"], "invalid")
    assert producer.outcomes(5) == {"before": None, "after": None, **errors}
    harness.assert_stored([("k", "before"), ("k", "after")])


def test_a_repeated_dedup_id_is_reported_and_not_stored(harness):
    harness.serve()
    producer = harness.driver()
    for payload, dedup_id in [("0", "x"), ("1", "x"), ("2", "y")]:
        producer.send("k", payload, dedup_id=dedup_id)
    producer.outcomes(3)
    duplicates = {report["payload"]: report["duplicate"] for report in producer.reports["stored"]}
    assert duplicates == {"0": False, "1": True, "2": False}
    harness.assert_stored([("k", "0"), ("k", "2")])


def test_an_event_that_never_left_is_known_not_to_be_stored(harness):
    harness.serve()
    relay = harness.relay()
    relay.cut()
    producer = harness.driver(relay.address, delivery_timeout_ms=500)
    producer.send("k", "0")
    failure = producer.report("failed")
    assert (failure["error"], failure["fate_unknown"]) == ("timed_out", False)


@pytest.mark.slow
def test_a_batch_that_timed_out_cannot_land_after_later_events(harness):
    # With its default keepalive, the server would close the held connection.
    harness.serve("--keepalive=1h")
    relay = harness.relay()
    producer = harness.driver(relay.address, delivery_timeout_ms=5000)
    producer.send("k", "first")
    producer.report("stored")
    held = relay.hold()
    producer.send("k", "the late one")
    assert producer.report("failed")["fate_unknown"]
    relay.resume()
    producer.send("k", "last")
    producer.report("stored")

    [connection] = [each for each in held if b"the late one" in each.from_client]
    connection.deliver_held_request(b"the late one")
    harness.assert_stored([("k", "first"), ("k", "last")])


def test_a_producer_continues_when_its_queue_is_created_again(harness):
    harness.serve(shards=3)
    events = numbered(100, KEYS)
    producer = harness.driver()
    producer.send_all(events[:50])
    producer.outcomes(50)
    harness.admin.delete_queue("q")
    harness.admin.create_queue("q", {"shards": 2})
    producer.send_all(events[50:])
    producer.close_producer()
    harness.assert_stored(events[50:])
