"""The producer stores each event once and in order, or says that it did not."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.protobuf.wrappers_pb2 import StringValue
from support import TIMEOUT, Workers, by_key, eventually, wait_until_empty

import keylane
from keylane import ErrorKind
from keylane._producer.encoding import encode_event
from keylane._proto import producer_pb2 as pb


def stored(admin):
    return [(event.key, int(event.payload)) for event in admin.peek("q")]


def failure(confirmation):
    with pytest.raises(keylane.Error) as raised:
        confirmation.result(TIMEOUT)
    return raised.value


def test_every_field_and_kind_of_value_arrives(client, admin):
    values = [b"\xff", "é", {"n": [1]}, StringValue(value="a")]
    with client.producer("q") as producer:
        sent = [producer.send("k", value, type="t", headers={"h": "v"}) for value in values]
        producer.send("later", b"", delay=600)
    events = list(admin.peek("q", "k"))
    assert [e.payload for e in events] == [b"\xff", "é".encode(), b'{"n":[1]}', b"\n\x01a"]
    assert [e.id for e in events] == [each.result().id for each in sent]
    assert (events[0].type, events[0].headers) == ("t", {"h": "v"})
    assert admin.key("q", "later").status == "delayed"


@pytest.mark.parametrize("size", [0, 1, 63, 64, 120, 127, 128, 8000])
def test_an_event_is_encoded_as_protobuf_reads_it(size):
    short, headers = "é" * min(size, 128), {"é": "é" * size, "n" * min(size, 300): ""}
    fields = {"key": short, "payload": bytes(size * 131), "type": short, "dedup_id": short}
    expected = pb.Event(**fields, headers=headers, delay={"seconds": 1, "nanos": 500_000_000})
    request = pb.PushStreamRequest.FromString(encode_event(**fields, headers=headers, delay=1.5))
    assert list(request.events) == [expected]


def test_a_duplicate_gets_the_id_of_the_original(client):
    with client.producer("q") as producer:
        first, second = (producer.send("k", 1, dedup_id="d") for _ in range(2))
    assert second.result() == keylane.Receipt(first.result().id, duplicate=True)


@pytest.mark.parametrize("acks", ["none", "leader", "quorum", "all"])
def test_every_choice_of_acks_stores(client, admin, acks):
    admin.create_queue("q")
    with client.producer("q", acks=acks, batch_events=7) as producer:
        for n in range(100):
            producer.send("k", n)
    eventually("all events", lambda: stored(admin) == [("k", n) for n in range(100)])


def test_threads_share_a_producer_with_a_small_buffer(client, admin):
    with client.producer("q", buffer_bytes=20_000) as producer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: [producer.send(key, n) for n in range(500)], "abcd"))
    assert by_key(stored(admin)) == {key: list(range(500)) for key in "abcd"}


def test_tasks_that_wait_for_room_keep_their_order(keylane_server, admin):
    async def main():
        client = keylane.aio.Client(keylane_server.address)
        async with client.producer("q", buffer_bytes=5_000) as producer:
            sent = await asyncio.gather(*(producer.send("k", n) for n in range(300)))
            return [(await each).id for each in sent]

    assert asyncio.run(main()) == [event.id for event in admin.peek("q")]
    assert stored(admin) == [("k", n) for n in range(300)]


def test_interceptors_run_around_the_serializer(client, admin):
    calls = []

    class Doubler(keylane.Interceptor):
        def configure(self, queue):
            calls.append(queue)

        def on_send(self, event):
            event.value *= 2

        def on_acknowledgement(self, event, outcome):
            calls.append((event.value, outcome))

        def on_close(self):
            calls.append("closed")

    with client.producer("q", interceptors=[Doubler()], serializer=b"0%d".__mod__) as producer:
        sent = producer.send("k", 21)
    assert calls == ["q", (42, sent.result()), "closed"]
    assert [event.payload for event in admin.peek("q")] == [b"042"]


@pytest.mark.parametrize(
    ("key", "value", "options"),
    [
        ("é" * 513, b"", {}),
        ("\ud800", b"", {}),
        (7, b"", {}),
        ("k", bytes(2**20 + 1), {}),
        ("k", object(), {}),
        ("k", b"", {"type": "t" * 257}),
        ("k", b"", {"dedup_id": 0}),
        ("k", b"", {"dedup_id": "d" * 257}),
        ("k", b"", {"headers": {"h": 1}}),
        ("k", b"", {"headers": {1: "v"}}),
        ("k", b"", {"headers": {"h": "\ud800"}}),
        ("k", b"", {"headers": {"h": "v" * 2**14}}),
        ("k", b"", {"headers": {str(n): "" for n in range(65)}}),
        ("k", b"", {"delay": -1}),
        ("k", b"", {"delay": float("nan")}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_bad_event_fails_alone_and_at_once(dead_address, key, value, options):
    producer = keylane.Client(dead_address).producer("q")
    with pytest.raises((keylane.Error, TypeError)):
        producer.send(key, value, **options)
    producer.close()


def test_events_at_the_limits_are_accepted(client, admin):
    headers = {f"{n:02}": "v" * 254 for n in range(64)}
    with client.producer("q" * 128, batch_bytes=8 << 20) as producer:
        for _ in range(20):
            producer.send("é" * 512, bytes(2**20), type="t" * 256, headers=headers)
    assert admin.queue("q" * 128).pending == 20


def test_a_full_key_holds_up_no_other_and_keeps_its_order(client, admin):
    admin.create_queue("q", {"max_pending_per_key": 5})
    with client.producer("q", batch_events=8) as producer:
        full = [producer.send("full", n) for n in range(200)]
        producer.send("other", 0).result(TIMEOUT)
        assert [each.is_ready for each in full] == [True] * 5 + [False] * 195
        admin.update_queue("q", {"max_pending_per_key": 1000})
        producer.send("full", 200)
    assert by_key(stored(admin)) == {"full": list(range(201)), "other": [0]}


def test_a_full_key_that_fills_the_buffer_leaves_room_for_others(keylane_server, admin):
    admin.create_queue("q", {"max_pending_per_key": 1})

    async def main():
        client = keylane.aio.Client(keylane_server.address)
        async with client.producer("q", buffer_bytes=10_000) as producer:
            full = asyncio.gather(*(producer.send("full", n) for n in range(100)))
            await asyncio.sleep(0)
            await (await producer.send("other", 0))
            assert not full.done()
            await client.admin().update_queue("q", {"max_pending_per_key": 100})
            await full

    asyncio.run(main())
    assert by_key(stored(admin)) == {"full": list(range(100)), "other": [0]}


@pytest.mark.parametrize("limit", ["max_pending", "max_pending_per_key"])
def test_refusals_under_load_lose_and_reorder_nothing(keylane_server, client, admin, limit):
    admin.create_queue("q", {limit: 300 if limit == "max_pending" else 40})
    events, handled = [(f"k{n % 7}", n) for n in range(3000)], []
    with client.producer("q", batch_events=50) as producer:
        for key, n in events:
            producer.send(key, n)
        eventually("a refusal", lambda: admin.queue("q").counters.refused)
        workers = Workers(keylane_server.address, False)
        with workers.running(lambda event: handled.append((event.key, event.json()))):
            producer.flush()
            wait_until_empty(client)
    assert by_key(handled) == by_key(events)


def test_a_failed_event_takes_those_behind_it_along_and_no_others(client, admin):
    admin.create_queue("q")
    admin.ban_key("q", "bad")
    with client.producer("q", linger=10) as producer:
        sent = [producer.send(key, n) for n, key in enumerate(["bad", "good", "bad"])]
        assert failure(sent[0]).kind is ErrorKind.KEY_BANNED
        assert failure(sent[2]).kind is ErrorKind.BEHIND_REFUSED
        admin.unban_key("q", "bad")
        producer.send("bad", 3)
    assert sorted(stored(admin)) == [("bad", 3), ("good", 1)]


def test_a_failure_that_nobody_asked_about_is_raised_by_close(client, admin):
    admin.create_queue("q")
    admin.ban_key("q", "k")
    producer = client.producer("q")
    producer.send("k", 1)
    with pytest.raises(keylane.Error, match="banned"):
        producer.close()
    with pytest.raises(keylane.Error, match="closed"):
        producer.send("k", 2)


def test_an_event_that_never_left_is_known_not_to_be_stored(dead_address):
    with keylane.Client(dead_address).producer("q", delivery_timeout=0.3) as producer:
        error = failure(producer.send("k", 1))
    assert (error.kind, error.fate_unknown) == (ErrorKind.TIMED_OUT, False)


def test_an_event_that_went_unanswered_has_an_unknown_fate(keylane_server, client, admin):
    with client.producer("q", delivery_timeout=5) as producer:
        producer.send("k", 1).result(TIMEOUT)
        os.kill(keylane_server.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, keylane_server.pid, os.WSTOPPED)
        assert failure(producer.send("k", 2)).fate_unknown
        keylane_server.restart()
        producer.send("k", 3)
    assert stored(admin) == [("k", 1), ("k", 3)]


def test_a_producer_goes_on_when_its_queue_is_made_anew(client, admin):
    with client.producer("q") as producer:
        producer.send("k", 1).result(TIMEOUT)
        admin.delete_queue("q")
        producer.send("k", 2)
    assert stored(admin) == [("k", 2)]


def test_a_forgotten_producer_is_flushed_at_exit(keylane_server, admin):
    code = "import keylane, sys; keylane.Client(sys.argv[1]).producer('q', linger=50).send('k', 1)"
    subprocess.run(
        [sys.executable, "-c", code, keylane_server.address], check=True, timeout=TIMEOUT
    )
    assert stored(admin) == [("k", 1)]


def test_ten_kills_lose_repeat_and_reorder_nothing(keylane_server, client, admin):
    count = int(os.environ.get("KEYLANE_TEST_EVENTS", 50_000))
    with client.producer("q", batch_events=200) as producer:
        sent = []
        for n in range(count):
            sent.append(producer.send(f"k{n % 100}", n))
            if n % (count // 10) == count // 20:
                # Once batches flow again, so that the kill finds some in every stage.
                sent[n - count // 25].result(TIMEOUT)
                keylane_server.restart()
    expected = [(f"k{n % 100}", (n, each.result().id)) for n, each in enumerate(sent)]
    found = [(event.key, (int(event.payload), event.id)) for event in admin.peek("q")]
    assert by_key(found) == by_key(expected)


def test_headers_may_be_anything_that_dict_takes(client):
    with client.producer("q") as producer:
        producer.send("k", 1, headers=[("a", "b")])
    assert [dict(event.headers) for event in client.admin().peek("q")] == [{"a": "b"}]
