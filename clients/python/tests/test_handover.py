"""Under the default handover policy, no fault makes two workers run a key at the same time."""

import asyncio
import contextlib
import threading
import time
from dataclasses import dataclass

import pytest
from relay import Relay
from support import (
    TIMEOUT,
    Gate,
    Workers,
    eventually,
    in_background,
    push,
    wait_until_draining,
    wait_until_empty,
)

import keylane

KEYS = [f"k{n}" for n in range(6)]
# The default policy, with time for an election on a machine that is overloaded.
LONG_GRACE = {"handover_grace": "20s"}


@dataclass
class Run:
    worker: str
    event: keylane.Delivery
    start: float
    end: float = float("inf")
    was_lost: bool = False


class Runs:
    """Handlers that record when they ran. The first worker's go on until `finish` or a loss."""

    def __init__(self):
        self.all, self.finish = [], threading.Event()

    def handler(self, worker):
        def handle(event):
            self.all.append(run := Run(worker, event, time.monotonic()))
            while worker == "first" and not (self.finish.is_set() or event.wait_lost(0.01)):
                pass
            run.was_lost, run.end = event.is_lost, time.monotonic()

        return handle

    def assert_no_overlap(self):
        ends = {}
        for run in sorted(self.all, key=lambda run: run.start):
            assert ends.get(run.event.key, 0) <= run.start
            ends[run.event.key] = run.end

    def assert_undisturbed(self):
        self.assert_no_overlap()
        runs = [run for run in self.all if run.event.key in KEYS]
        assert sorted((run.event.key, run.event.json()) for run in runs) == events()
        assert {(run.event.attempt, run.was_lost) for run in runs} == {(1, False)}
        assert {run.worker for run in runs if run.event.json() == 0} == {"first"}


def events():
    return [(key, n) for key in KEYS for n in range(3)]


@contextlib.contextmanager
def two_workers(client, first, second_address):
    """The first worker is in the middle of every key's first event, and the second is idle."""
    runs = Runs()
    push(client, events())
    with first.running(runs.handler("first"), name="first"):
        try:
            eventually("every key to start", lambda: len(runs.all) == len(KEYS))
            with Workers(second_address, False).running(runs.handler("second"), name="second"):
                eventually("the second worker", lambda: "second" in connected(client))
                yield runs
                runs.finish.set()
                wait_until_empty(client)
        finally:
            runs.finish.set()


def connected(client):
    with contextlib.suppress(keylane.Error):
        return {it.name for it in client.admin().workers("q") if it.status == "active"}
    return set()


def wait_for_both(client):
    eventually("both workers", lambda: connected(client) == {"first", "second"})


@pytest.fixture
def relay(keylane_server, workers):
    with Relay(keylane_server.address) as relay:
        workers.address = relay.address
        yield relay


@pytest.mark.parametrize("shards", [1, 3])
def test_a_dropped_connection_disturbs_no_handler(
    keylane_server, client, admin, workers, relay, shards
):
    admin.create_queue("q", {"shards": shards, **LONG_GRACE})
    with two_workers(client, workers, keylane_server.address) as runs:
        relay.cut()
        eventually("the worker to keep trying", lambda: relay.refused >= 8)
        relay.resume()
        wait_for_both(client)
    runs.assert_undisturbed()


def test_a_silent_connection_is_left_for_another_address(
    keylane_server, client, admin, workers, relay
):
    admin.create_queue("q", {"handover_grace": "15s"})
    with Relay(keylane_server.address) as hanging, Relay(keylane_server.address) as working:
        hanging.hold()
        workers.address = f"{relay.address},{hanging.address},{working.address}"
        with two_workers(client, workers, keylane_server.address) as runs:
            relay.hold()
            eventually("the third address", lambda: working.connections)
    runs.assert_undisturbed()


def test_a_restart_disturbs_no_handler(keylane_server, client, admin, workers):
    admin.create_queue("q", LONG_GRACE)
    with two_workers(client, workers, keylane_server.address) as runs:
        keylane_server.restart()
        wait_for_both(client)
    runs.assert_undisturbed()


def test_a_failover_disturbs_no_handler(cluster):
    members = ",".join(node.address for node in cluster)
    client = keylane.Client(members)
    client.admin().create_queue("q")
    client.admin().update_queue("q", LONG_GRACE)
    with two_workers(client, Workers(members, False), members) as runs:
        # A producer connects to the leader, and its client then prefers that node.
        probe = keylane.Client(members)
        with probe.producer("q") as producer:
            producer.send("probe", 0)
        cluster[probe._servers.preferred].kill()
        wait_for_both(client)

    runs.assert_undisturbed()


@pytest.mark.parametrize("fault", ["closed", "silent"])
def test_a_worker_that_is_cut_off_stops_before_its_keys_move(
    keylane_server, client, admin, workers, relay, caplog, fault
):
    # The handlers have a tenth of the grace in which to stop.
    admin.create_queue("q", {"handover_grace": "10s"})
    with two_workers(client, workers, keylane_server.address) as runs:
        if fault == "closed":
            relay.cut()
        else:
            # The worker sees nothing, and the server sees the end at once: the worst case.
            for connection in relay.hold():
                connection.disconnect_server()
        wait_until_empty(client)
    runs.assert_no_overlap()
    assert [run.was_lost for run in runs.all if run.worker == "first"] == [True] * len(KEYS)
    again = [run.event for run in runs.all if run.worker == "second"]
    assert sorted((event.key, event.json()) for event in again) == events()
    assert all(event.redelivered for event in again if event.json() == 0)
    assert "lost the lease of key" in caplog.text


def test_an_async_handler_is_cancelled_when_its_lease_is_lost(keylane_server, client, admin):
    push(client, [("k", 1), ("k", 2)])
    stop, calls = keylane.Stop(), []

    async def handle(event):
        calls.append(event.json())
        try:
            await asyncio.sleep(TIMEOUT if event.json() == 1 else 0)
        except asyncio.CancelledError:
            calls.append("cancelled")
            raise

    worker = keylane.aio.Client(keylane_server.address).worker("q", stop=stop)
    with in_background(stop, lambda: asyncio.run(worker.run(handle))):
        eventually("the handler", lambda: calls)
        admin.purge_key("q", "k")
        push(client, [("k", 3)])
        wait_until_empty(client)
    assert calls == [1, "cancelled", 3]


def test_an_async_handler_that_awaits_a_loss_resumes_before_it_is_cancelled(
    keylane_server, client, admin
):
    push(client, [("k", 1)])
    stop, calls = keylane.Stop(), []

    async def handle(event):
        # This runs once the handler has begun to wait.
        asyncio.get_running_loop().call_soon(calls.append, "waiting")
        await event.lost()
        calls.append("lost")

    worker = keylane.aio.Client(keylane_server.address).worker("q", stop=stop)
    with in_background(stop, lambda: asyncio.run(worker.run(handle))):
        eventually("the handler", lambda: calls)
        admin.purge_key("q", "k")
    assert calls == ["waiting", "lost"]


def test_a_draining_worker_reconnects_to_store_its_last_ack(client, admin, workers, relay):
    admin.create_queue("q", LONG_GRACE)
    push(client, [("k", 1), ("k", 2)])
    gate = Gate()
    with workers.running(lambda _: gate.block()):
        gate.wait_until_reached()
        workers.stop.drain()
        wait_until_draining(admin)
        relay.cut()
        gate.open()
        eventually("the worker to keep trying", lambda: relay.refused >= 3)
        relay.resume()
    assert [(event.payload, event.attempt) for event in admin.peek("q")] == [(b"2", 1)]


def test_a_last_ack_that_does_not_count_is_an_error(client, admin, workers, relay):
    admin.create_queue("q", LONG_GRACE)
    push(client, [("k", 1)])
    gate, calls = Gate(), []

    def stop_with_a_stale_ack():
        with workers.running(lambda event: (calls.append(event), gate.block())):
            gate.wait_until_reached()
            workers.stop.drain()
            wait_until_draining(admin)
            relay.hold()
            admin.purge_key("q", "k")
            gate.open()
            eventually("the ack", lambda: calls[0]._lease.unconfirmed_acks)
            relay.cut()
            eventually("the worker to keep trying", lambda: relay.refused >= 3)
            relay.resume()

    with pytest.raises(keylane.Error, match="last acks were not confirmed"):
        stop_with_a_stale_ack()


def test_a_repeat_says_so_even_if_it_used_no_attempt(client, workers):
    push(client, [("k", 1)])
    calls = []

    def handle(event):
        calls.append((event.attempt, event.redelivered))
        if len(calls) == 1:
            raise keylane.Failure.postpone(0)

    with workers.running(handle):
        wait_until_empty(client)
    assert calls == [(1, False), (1, True)]
