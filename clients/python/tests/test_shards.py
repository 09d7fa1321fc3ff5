"""On a queue with several shards, the producer sorts its events and keeps all its promises."""

import asyncio
import json
from collections import Counter
from pathlib import Path

import pytest
from support import PATIENCE, by_key, drained, eventually

import keylane
from keylane import Error, ErrorKind, Event
from keylane._producer.batch import Entry
from keylane._producer.outbox import Options
from keylane._producer.partitioner import Partitioner
from keylane._producer.routing import shard_of
from keylane._proto import error_pb2
from keylane._proto import producer_pb2 as pb

KEYS = 40


def stored(admin):
    return by_key([(event.key, (int(event.payload), event.id)) for event in admin.peek("q")])


def confirmed(sent):
    return by_key([(key, (n, each.result(PATIENCE).id)) for key, n, each in sent])


def send(producer, numbers):
    return [(f"k{n % KEYS}", n, producer.send(f"k{n % KEYS}", n)) for n in numbers]


def shards_of(producer):
    return len(producer._sender._shards.outboxes)


def test_the_hash_passes_the_shared_vectors():
    cases = json.loads((Path(__file__).parents[3] / "tests/routing.json").read_text())
    # This SDK's events have no position, so none is routed by one.
    cases = [it for it in cases if "key" in it or "dedup_id" in it or "source" not in it]
    assert len(cases) > 20
    for case in cases:
        key, dedup_id = case.get("key", ""), case.get("dedup_id", "")
        assert {n: shard_of(key, dedup_id, int(n)) for n in case["shards"]} == case["shards"]


def test_keys_keep_their_order_and_receipts_name_the_delivered_events(client, admin, workers):
    admin.create_queue("q", {"shards": 5})
    with client.producer("q", batch_events=50) as producer:
        sent = send(producer, range(3000))
    assert shards_of(producer) == 5
    got = []
    with workers.running(lambda event: got.append((event.key, (event.json(), event.id)))):
        drained(client)
    assert by_key(got) == confirmed(sent)


def test_a_group_is_part_of_the_key_and_a_bad_one_is_refused(keylane_server, client, admin):
    admin.create_queue("q", {"shards": 4})
    with client.producer("q") as producer:
        producer.send("a", 1, group="acme")
        for key, group, message in [("a", "", "empty"), ("a", "x}", "`}`"), ("", "x", "a key")]:
            with pytest.raises(Error, match=message) as raised:
                producer.send(key, 0, group=group)
            assert raised.value.kind is ErrorKind.INVALID

    async def main():
        async with keylane.aio.Client(keylane_server.address).producer("q") as producer:
            await producer.send("a", 2, group="acme")
            await producer.send("b", 3, group="acme")

    asyncio.run(main())
    lanes = {key: [n for n, _ in lane] for key, lane in stored(admin).items()}
    assert lanes == {"{acme}a": [1, 2], "{acme}b": [3]}


def test_events_without_a_key_are_all_stored_and_their_duplicates_found(client, admin):
    admin.create_queue("q", {"shards": 4})
    with client.producer("q") as producer:
        for n in range(200):
            producer.send("", n)
        twice = [producer.send("", n, dedup_id=str(n % 25)) for n in range(50)]
    assert [each.result().duplicate for each in twice] == [False] * 25 + [True] * 25
    assert admin.queue("q").pending == 225


def test_a_refused_key_fails_alone(client, admin):
    admin.create_queue("q", {"shards": 4})
    admin.ban_key("q", "k3")
    producer = client.producer("q", batch_events=7)
    sent = send(producer, range(400))
    with pytest.raises(Error) as raised:
        producer.close()
    assert raised.value.kind is ErrorKind.KEY_BANNED
    assert stored(admin) == confirmed([each for each in sent if each[0] != "k3"])


def test_kills_of_the_server_lose_and_repeat_nothing(keylane_server, client, admin):
    admin.create_queue("q", {"shards": 4})
    sent = []
    with client.producer("q", batch_events=20) as producer:
        for start in range(0, 6000, 1500):
            sent += send(producer, range(start, start + 1500))
            sent[start + 300][2].result(PATIENCE)
            keylane_server.restart()
    assert stored(admin) == confirmed(sent)


def test_a_producer_follows_its_queue_being_made_again_with_another_count(client, admin):
    with client.producer("q", batch_events=5) as producer:
        send(producer, range(200))
        for count in [4, 3, 1, 6]:
            producer.flush()
            admin.delete_queue("q")
            admin.create_queue("q", {"shards": count})
            sent = send(producer, range(600))
            assert confirmed(sent) == stored(admin)

            def has_followed(count=count):
                producer.send("", 0).result(PATIENCE)
                return shards_of(producer) == count

            eventually("the new count", has_followed)


class Bench:
    """A partitioner whose streams the test plays."""

    def __init__(self, count):
        self.shards = Partitioner(Options("q", pb.ACKS_QUORUM, 0, 1000, 1 << 20, 100), 0)
        self.recount(count)

    def recount(self, count):
        self.shards.located(count)
        replaced = self.shards.sort_anew(0)
        for outbox in self.shards.outboxes:
            outbox.received(pb.PushStreamResponse(credit=16), 0)
        return replaced

    def send(self, *names):
        for name in names:
            entry = Entry(Event(name[:-1], name), name.encode(), 1)
            self.shards.outboxes[self.shards.pick(entry)].add(entry, 0)
        polled = [request for outbox in self.shards.outboxes for request in outbox.poll(0)]
        requests = map(pb.PushStreamRequest.FromString, polled)
        return {it.shard.index: [event.payload.decode() for event in it.events] for it in requests}


def test_events_for_which_any_shard_will_do_spread_evenly():
    sizes = Counter(map(len, Bench(8).send(*["0"] * 800).values()))
    assert sizes == {100: 8}


def test_a_busy_shard_gathers_one_batch_and_holds_up_no_other():
    bench = Bench(8)
    assert bench.send("a1") == {3: ["a1"]}
    assert bench.send("a2", "acme1") == {6: ["acme1"]}
    assert bench.send("a3") == {}
    bench.shards.outboxes[3].received(pb.PushStreamResponse(sequence=1, first_id=9), 0)
    assert bench.send() == {3: ["a2", "a3"]}


def test_events_move_to_other_shards_only_once_all_under_way_are_answered():
    bench = Bench(8)
    bench.send("a1")
    assert not bench.recount(2)
    assert bench.send("a2", "acme1") == {}
    refusal = pb.PushStreamResponse(sequence=1)
    refusal.exceptions.add().result.error.code = error_pb2.ERROR_CODE_KEY_FULL
    bench.shards.outboxes[3].received(refusal, 0)
    assert bench.recount(2)
    assert bench.send() == {1: ["a1", "a2"], 0: ["acme1"]}


def test_a_split_batch_has_the_queue_located_again():
    bench = Bench(1)
    bench.send("a1")
    split = pb.PushStreamResponse(sequence=1, exceptions=[{"result": {"id": 7}}])
    bench.shards.outboxes[0].received(split, 0)
    assert bench.shards.sort_anew(5)
    assert [receipt.id for _, receipt in bench.shards.take_settled()] == [7]
