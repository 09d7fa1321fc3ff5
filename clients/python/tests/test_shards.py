"""On a queue with several shards, the producer partitions its events and keeps its guarantees."""

import asyncio
import json
from collections import Counter
from pathlib import Path

import pytest
from support import TIMEOUT, by_key, prepared, wait_for_shard_count, wait_until_empty

import keylane
from keylane import Error, ErrorKind
from keylane._producer.partitioner import Partitioner
from keylane._producer.routing import shard_of
from keylane._producer.send_queue import ProducerOptions
from keylane._proto import error_pb2
from keylane._proto import producer_pb2 as pb

KEYS = 40


def stored(admin):
    return by_key([(event.key, (int(event.payload), event.id)) for event in admin.peek("q")])


def confirmed(sent):
    return by_key([(key, (n, each.result(TIMEOUT).id)) for key, n, each in sent])


def send(producer, numbers):
    return [(f"k{n % KEYS}", n, producer.send(f"k{n % KEYS}", n)) for n in numbers]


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
        wait_for_shard_count(producer, 5)
    got = []
    with workers.running(lambda event: got.append((event.key, (event.json(), event.id)))):
        wait_until_empty(client)
    assert by_key([it for it in got if not it[0].startswith("probe")]) == confirmed(sent)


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
            sent[start + 300][2].result(TIMEOUT)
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
            wait_for_shard_count(producer, count)


class PartitionerHarness:
    """A partitioner, for which the test plays the server."""

    def __init__(self, count):
        self.partitioner = Partitioner(
            ProducerOptions("q", pb.ACKS_QUORUM, 0, 1000, 1 << 20, 100), 0
        )
        self.change_count(count)

    def change_count(self, count):
        self.partitioner.set_shard_count(count)
        replaced = self.partitioner.repartition(0)
        for send_queue in self.partitioner.send_queues:
            send_queue.on_response(pb.PushStreamResponse(credit=16), 0)
        return replaced

    def send(self, *names):
        for name in names:
            send_queue = self.partitioner.send_queues[self.partitioner.pick(name[:-1], "")]
            send_queue.add(prepared(name[:-1], name), 1, 0)
        polled = [
            request for send_queue in self.partitioner.send_queues for request in send_queue.poll(0)
        ]
        requests = map(pb.PushStreamRequest.FromString, polled)
        return {it.shard.index: [event.payload.decode() for event in it.events] for it in requests}


def test_events_for_which_any_shard_will_do_spread_evenly():
    sizes = Counter(map(len, PartitionerHarness(8).send(*["0"] * 800).values()))
    assert sizes == {100: 8}


def test_a_busy_shard_gathers_one_batch_and_holds_up_no_other():
    harness = PartitionerHarness(8)
    assert harness.send("a1") == {3: ["a1"]}
    assert harness.send("a2", "acme1") == {6: ["acme1"]}
    assert harness.send("a3") == {}
    harness.partitioner.send_queues[3].on_response(pb.PushStreamResponse(sequence=1, first_id=9), 0)
    assert harness.send() == {3: ["a2", "a3"]}


def test_events_move_to_other_shards_only_once_all_under_way_are_answered():
    harness = PartitionerHarness(8)
    harness.send("a1")
    assert not harness.change_count(2)
    assert harness.send("a2", "acme1") == {}
    refusal = pb.PushStreamResponse(sequence=1)
    refusal.exceptions.add().result.error.code = error_pb2.ERROR_CODE_KEY_FULL
    harness.partitioner.send_queues[3].on_response(refusal, 0)
    assert harness.change_count(2)
    assert harness.send() == {1: ["a1", "a2"], 0: ["acme1"]}


def test_a_split_batch_has_the_queue_located_again():
    harness = PartitionerHarness(1)
    harness.send("a1")
    split = pb.PushStreamResponse(sequence=1, exceptions=[{"result": {"id": 7}}])
    harness.partitioner.send_queues[0].on_response(split, 0)
    assert harness.partitioner.repartition(5)
    assert [receipt.id for _, receipt in harness.partitioner.take_outcomes()] == [7]
