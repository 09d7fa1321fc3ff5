"""Every call of the admin service, for threads and for asyncio."""

import asyncio
import dataclasses
from datetime import datetime, timedelta, timezone

import grpc
import pytest
from support import Gate, Workers, eventually, push

import keylane
from keylane import ErrorKind
from keylane._proto import admin_pb2, producer_pb2


def test_queues(client, admin):
    assert admin.create_queue("q", {"max_attempts": 3}).settings["max_attempts"] == "3"
    assert admin.update_queue("q", {"lease_timeout": "7s"}).settings["lease_timeout"] == "7s"
    with pytest.raises(keylane.Error) as raised:
        admin.create_queue("q")
    assert (raised.value.kind, raised.value.fate_unknown) == (ErrorKind.QUEUE_EXISTS, False)
    admin.pause_queue("q")
    assert admin.queue("q").paused
    admin.resume_queue("q")
    assert [(queue.name, queue.paused) for queue in admin.queues()] == [("q", False)]
    push(client, [(f"k{n}", n) for n in range(2500)])
    assert len({key.key for key in admin.keys("q")}) == 2500
    assert abs(next(admin.peek("q")).push_time - datetime.now(timezone.utc)) < timedelta(hours=1)
    assert admin.purge_queue("q") == 2500
    admin.delete_queue("q")
    assert list(admin.queues()) == []


def test_a_skip_that_names_its_event_takes_no_other(client, admin):
    push(client, [("k", 1), ("k", 2)])
    first = admin.key("q", "k").first_id
    assert [admin.skip_event("q", "k", id) for id in (0, first, first)] == [False, True, False]
    assert [event.payload for event in admin.peek("q")] == [b"2"]


def test_replace_event_changes_only_the_named_first_event(client, admin):
    push(client, [("k", 1), ("k", 2)])
    first, second = (event.id for event in admin.peek("q"))
    admin.replace_event("q", "k", first, b"\xff")
    with pytest.raises(keylane.Error, match="not the first event"):
        admin.replace_event("q", "k", second, b"no")
    assert [(it.id, it.payload) for it in admin.peek("q")] == [(first, b"\xff"), (second, b"2")]


def test_keys_and_dead_letters(client, admin):
    push(client, [("deep", 1), ("deep", 2), ("deep", 3), ("k", 4)])
    assert [key.key for key in admin.top_keys("q", "depth", 1)] == ["deep"]
    assert {key.status for key in admin.keys("q", "no_worker")} == {"no_worker"}
    first, _, _ = (admin.skip_key("q", key) for key in ("deep", "deep", "k"))
    assert admin.skip_key("q", "k") is None
    assert admin.dead_letter("q", first)[1].payload == b"1"
    assert [letter.key for letter in admin.dead_letters("q", "k")] == ["k"]
    assert admin.redrive_dead_letters("q", id=first) == 1
    assert admin.purge_dead_letters("q", key="k") == 1
    assert admin.purge_dead_letters("q", all=True) == 1
    assert admin.purge_key("q", "deep") == 2
    admin.ban_key("q", "k", 600)
    assert 0 < admin.key("q", "k").ban_left <= 601
    with pytest.raises(keylane.Error, match="exactly one"):
        admin.purge_dead_letters("q")
    with pytest.raises(keylane.Error, match="not one of empty, ready"):
        admin.keys("q", "stuck")


def test_workers_and_held_keys(keylane_server, client, admin):
    push(client, [("a", 1), ("b", 1), ("slow", 1), ("stateful", 1)])
    gate, repaired = Gate(), []

    def handle(event):
        if event.key == "slow":
            gate.block()
        elif event.key == "stateful":
            event.set_state(b"s")
        elif not repaired:
            raise keylane.Failure.give_up("broken")

    with Workers(keylane_server.address, False).running(handle, name="w", concurrency=4):
        eventually("holds", lambda: admin.queue("q").held_keys == 2)
        gate.wait_until_reached()
        assert [(each.name, each.concurrency) for each in admin.workers("q")] == [("w", 4)]
        assert admin.key("q", "slow").lease.events == 1
        admin.move_key("q", "slow", "w")
        assert [each.worker for each in admin.assignments("q", key="slow")] == ["w"]
        gate.open()
        repaired.append(True)
        assert (admin.resume_key("q", "a"), admin.resume_all_keys("q")) == (True, 1)
        eventually("state", lambda: admin.key("q", "stateful").state == b"s")
        admin.clear_key_state("q", "stateful")
        assert admin.key("q", "stateful").state == b""


def test_sources(keylane_server, admin):
    request = producer_pb2.PushRequest(queue="q")
    for source, offset in [("a/0", 3), ("a/0", 8), ("b/0", 1)]:
        request.events.add(position=producer_pb2.SourcePosition(source=source, offset=offset))
    with grpc.insecure_channel(keylane_server.address) as channel:
        channel.unary_unary("/keylane.v1.ProducerService/Push")(request.SerializeToString())
    expected = keylane.admin.Source(name="a/0", offset=8, shard=0, shards=1)
    assert list(admin.sources("q", "a/")) == [expected]
    assert [source.name for source in admin.sources("q")] == ["a/0", "b/0"]


def test_asyncio_has_the_same_calls(keylane_server, client):
    push(client, [("k", n) for n in range(1500)])

    async def main():
        admin = keylane.aio.Client(keylane_server.address).admin()
        return (await admin.queue("q")).pending, [int(e.payload) async for e in admin.peek("q")]

    assert asyncio.run(main()) == (1500, list(range(1500)))
    public = [{n for n in vars(it) if n[0] != "_"} for it in (keylane.Admin, keylane.aio.Admin)]
    assert public[0] == public[1]


@pytest.mark.parametrize("name", keylane.admin.__all__)
def test_every_field_of_a_result_is_in_the_protocol(name):
    fields = {field.name for field in dataclasses.fields(getattr(keylane.admin, name))}
    assert fields <= set(getattr(admin_pb2, name).DESCRIPTOR.fields_by_name)
