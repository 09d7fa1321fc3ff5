"""No event is lost or reordered when it is sent by a handler or a child process, or times out."""

import asyncio
import subprocess
import sys

import pytest
from relay import Relay
from support import (
    TIMEOUT,
    by_key,
    eventually,
    in_background,
    push,
    run_program,
    wait_for_shard_count,
    wait_until_empty,
)

import keylane
from keylane.testing import Server


def stored(admin, queue="q"):
    return [(event.key, int(event.payload)) for event in admin.peek(queue)]


@pytest.mark.parametrize("shards", [1, 3])
def test_a_batch_that_timed_out_cannot_land_after_later_events(shards):
    # With its default keepalive, the server would close the held connection after 10 s.
    with Server("--keepalive=1h") as server, Relay(server.address) as relay:
        admin = keylane.Client(server.address).admin()
        admin.create_queue("q", {"shards": shards})
        with keylane.Client(relay.address).producer("q", delivery_timeout=5) as producer:
            # Until then, the producer may still replace its streams.
            wait_for_shard_count(producer, shards)
            producer.send("k", 1).result(TIMEOUT)
            held = relay.hold()
            late = producer.send("k", 2, type="the late one")
            with pytest.raises(keylane.Error) as raised:
                late.result(TIMEOUT)
            assert raised.value.fate_unknown
            relay.resume()
            producer.send("k", 3)
        [connection] = [it for it in held if b"the late one" in it.from_client]
        connection.deliver_held_request(b"the late one")
        assert by_key(stored(admin))["k"] == [1, 3]


def test_an_ack_waits_for_its_handlers_sends_and_holds_up_no_other_key(client, admin, workers):
    admin.create_queue("out", {"max_pending_per_key": 1})
    push(client, [("full", 1), ("full", 2), ("full", 3)])
    calls = []

    def handle(event):
        calls.append(event.json())
        producer.send(event.key, event.json())

    with client.producer("out") as producer, workers.running(handle, concurrency=2):
        eventually("a send that must wait", lambda: admin.queue("out").counters.refused)
        push(client, [("other", 4)])
        eventually("the other key", lambda: 4 in calls and not admin.key("q", "other").pending)
        assert (calls, stored(admin)) == ([1, 2, 4], [("full", 2), ("full", 3)])
        admin.update_queue("out", {"max_pending_per_key": 10})
        wait_until_empty(client)
    assert by_key(stored(admin, "out")) == {"full": [1, 2, 3], "other": [4]}


def test_a_failed_send_fails_the_event_unless_its_handler_caught_that(
    keylane_server, client, admin
):
    admin.create_queue("q", {"max_attempts": 1})
    admin.create_queue("out")
    keys = ["dropped", "in a subtask", "caught"]
    for key in keys:
        admin.ban_key("out", key)
    push(client, [(key, 0) for key in keys])
    stop = keylane.Stop()

    async def main():
        client = keylane.aio.Client(keylane_server.address)

        async def handle(event):
            if event.key == "dropped":
                await producer.send(event.key, 0)
            elif event.key == "in a subtask":
                await asyncio.create_task(producer.send(event.key, 0))
            else:
                with pytest.raises(keylane.Error):
                    await (await producer.send(event.key, 0))

        async with client.producer("out") as producer:
            await client.worker("q", stop=stop).run(handle)

    with in_background(stop, lambda: asyncio.run(main())):
        eventually("each to settle", lambda: admin.queue("q").held_keys == admin.queue("q").pending)
    assert [admin.key("q", key).status for key in keys] == ["held", "held", "empty"]
    assert "banned" in admin.key("q", "dropped").last_failure


SENDS = """
import keylane, multiprocessing, os, sys, threading
client = keylane.Client(sys.argv[1])
def send(key="k", producer=None):
    producer = producer or client.producer("q", linger=50)
    for n in range(1000):
        producer.send(key, n)
def send_late():
    producer = client.producer("q", linger=50)
    threading.Thread(target=lambda: (threading.main_thread().join(), send("k", producer))).start()
def in_process(target):
    process = multiprocessing.get_context("fork").Process(target=target)
    process.start()
    process.join()
    sys.exit(process.exitcode)
def in_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(send, ["k"])
"""


@pytest.mark.parametrize("main", ["in_process(send)", "in_process(send_late)", "in_pool()"])
def test_a_child_that_sends_and_returns_stores_everything(keylane_server, admin, main):
    assert run_program(SENDS + main, keylane_server.address).returncode == 0
    assert stored(admin) == [("k", n) for n in range(1000)]


PRODUCER_AT_IMPORT = """
import keylane, multiprocessing, sys
producer = keylane.Client(sys.argv[1]).producer("q", linger=50)
def send():
    for n in range(1000):
        producer.send("k", n)
if __name__ == "__main__":
    process = multiprocessing.get_context(sys.argv[2]).Process(target=send)
    process.start()
    process.join()
    sys.exit(process.exitcode)
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_child_that_imports_its_producer_stores_everything(
    keylane_server, admin, tmp_path, method
):
    (script := tmp_path / "program.py").write_text(PRODUCER_AT_IMPORT)
    command = [sys.executable, script, keylane_server.address, method]
    subprocess.run(command, check=True, timeout=TIMEOUT)
    assert stored(admin) == [("k", n) for n in range(1000)]


@pytest.mark.parametrize("main", ["in_process(send)", "send()"])
def test_a_process_whose_sends_fail_exits_with_a_failure(keylane_server, admin, main):
    admin.create_queue("q")
    admin.ban_key("q", "k")
    program = run_program(SENDS + main, keylane_server.address)
    assert program.returncode == 1
    assert "not stored" in program.stderr


PRELOADED = """
import keylane, os, sys
client = keylane.Client(sys.argv[1])
producer, admin = client.producer("q", linger=50), client.admin()
producer.send("parent", 0).result()
admin.queue("q")
for child in range(1, 6):
    unsettled = producer.send("parent", child)
    if not os.fork():
        try:
            unsettled.result()
        except keylane.Error as error:
            assert "fork" in str(error)
        admin.queue("q")
        for n in range(100):
            producer.send(f"child {child}", n)
        sys.exit()
    assert os.wait()[1] == 0
    admin.queue("q")
"""


def test_a_producer_and_an_admin_made_before_a_fork_work_on_both_sides(keylane_server, admin):
    program = run_program(PRELOADED, keylane_server.address)
    assert program.returncode == 0, program.stderr
    children = {f"child {n}": list(range(100)) for n in range(1, 6)}
    assert by_key(stored(admin)) == {"parent": list(range(6)), **children}


def test_a_fork_that_skips_the_hooks_of_python_is_noticed():
    code = """if True:
    import ctypes, os
    from keylane import _fork
    _fork.getpid()
    if not ctypes.PyDLL(None).fork():
        os._exit(_fork.getpid() != os.getpid())
    assert os.wait()[1] == 0"""
    program = run_program(code)
    assert program.returncode == 0, program.stderr


FORKS_IN_A_HANDLER = """
import keylane, os, sys
client, stop = keylane.Client(sys.argv[1]), keylane.Stop()
def threads_in_grpc():
    return [it for it in sys._current_frames().values() if it.f_code.co_name == "channel_spin"]
def handle(event):
    while not threads_in_grpc():
        os.sched_yield()
    if not os.fork():
        os._exit(client.admin().queue("q").pending)
    print("child", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    stop.drain()
client.worker("q", stop=stop).run(handle)
"""


def test_no_thread_waits_in_grpc_during_a_fork(keylane_server, client):
    """Such a thread makes only a few children in a hundred crash, so this looks for the thread."""
    # A hook that is registered before the SDK's runs after it.
    hook = "import os; os.register_at_fork(before=lambda: print('during', len(threads_in_grpc())))"
    push(client, [("k", 1)])
    program = run_program(hook + FORKS_IN_A_HANDLER, keylane_server.address)
    assert program.stdout.splitlines() == ["during 0", "child 1"], program.stderr


USES_A_POOL = """
import asyncio, keylane, multiprocessing, os, signal, sys, time
def handle(event):
    # Leaving the block ends the children with SIGTERM, in whatever state they are.
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.apply_async(time.sleep, [600])
        assert pool.apply(abs, [-1]) == 1
    if event.json() == 4:
        os.kill(os.getpid(), signal.SIGTERM)
async def handle_async(event):
    handle(event)
if sys.argv[2] == "threads":
    keylane.Client(sys.argv[1]).worker("q").run(handle)
else:
    asyncio.run(keylane.aio.Client(sys.argv[1]).worker("q").run(handle_async))
"""


@pytest.mark.parametrize("kind", ["threads", "asyncio"])
def test_a_handler_can_use_a_pool_of_processes(keylane_server, client, admin, kind):
    push(client, [("k", n) for n in range(5)])
    program = run_program(USES_A_POOL, keylane_server.address, kind)
    assert program.returncode == 0, program.stderr
    assert (admin.queue("q").pending, admin.queue("q").counters.delivered) == (0, 5)
