"""Signals, cancellation, and handlers of the wrong kind: none of them loses an event."""

import asyncio
import signal
import subprocess
import sys

import pytest
from support import TIMEOUT, eventually, push, run_program, wait_until_draining

import keylane

# A test run that was started in the background ignores SIGINT, and its children inherit that.
RESTORE_SIGINT = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
# Each serves two queues, and its handlers wait for a line on standard input.
PROGRAMS = {
    "threads": """
import keylane, os, sys, threading
client = keylane.Client(sys.argv[1])
def handle(event):
    print("started", flush=True)
    os.read(0, 1)
threading.Thread(target=client.worker("idle").run, args=[handle]).start()
client.worker("q").run(handle)
""",
    "asyncio": """
import asyncio, keylane, sys
client = keylane.aio.Client(sys.argv[1])
async def handle(event):
    print("started", flush=True)
    line = asyncio.Event()
    asyncio.get_running_loop().add_reader(0, line.set)
    await line.wait()
async def main():
    await asyncio.gather(client.worker("idle").run(handle), client.worker("q").run(handle))
asyncio.run(main())
""",
}


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("twice", [False, True])
def test_one_signal_drains_and_a_second_cancels(
    keylane_server, client, admin, program, number, twice
):
    admin.create_queue("idle")
    push(client, [("k", 1), ("k", 2)])
    command = [sys.executable, "-c", RESTORE_SIGINT + PROGRAMS[program], keylane_server.address]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            assert process.stdout.readline() == b"started\n"
            eventually("both workers", lambda: admin.queue("idle").workers)
            process.send_signal(number)
            wait_until_draining(admin)
            if twice:
                process.send_signal(number)
            else:
                process.stdin.write(b"\n")
                process.stdin.flush()
            assert process.wait(TIMEOUT) == 0
            assert process.stderr.read().count(b"signal again to cancel") == 1
        finally:
            process.kill()
    assert [event.payload for event in admin.peek("q")] == ([b"1", b"2"] if twice else [b"2"])


# The producer's `on_close` runs while the exit hook closes it.
INTERRUPTED_AT_EXIT = """
import keylane, sys
class Interrupts(keylane.Interceptor):
    def on_close(self):
        signal.raise_signal(signal.SIGINT)
client = keylane.Client(sys.argv[1])
client.producer("q", interceptors=[Interrupts()])
client.producer("q", linger=50).send("k", 1)
"""


def test_a_process_that_is_interrupted_while_it_flushes_at_exit_fails(keylane_server):
    program = run_program(RESTORE_SIGINT + INTERRUPTED_AT_EXIT, keylane_server.address)
    assert program.returncode == 1
    assert "may not be stored" in program.stderr


def test_cancelling_the_task_hands_events_back_unharmed(keylane_server, client, admin):
    push(client, [("k", 1)])

    async def main():
        started = asyncio.Event()

        async def handle(event):
            started.set()
            await event.lost()

        task = asyncio.create_task(
            keylane.aio.Client(keylane_server.address).worker("q").run(handle)
        )
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    before = signal.getsignal(signal.SIGTERM)
    asyncio.run(main())
    assert signal.getsignal(signal.SIGTERM) is before
    assert [event.attempt for event in admin.peek("q")] == [1]
    assert admin.queue("q").leased_keys == 0


def test_a_worker_without_a_server_stops_when_asked(dead_address):
    stop = keylane.Stop()
    stop.drain()
    handled = []
    keylane.Client(dead_address).worker("q", stop=stop).run(handled.append)
    assert not handled


def test_a_handler_of_the_wrong_kind_acks_nothing(keylane_server, client, admin):
    push(client, [("k", 1)])

    async def handle(event):
        pass

    for handler in (handle, lambda event: handle(event)):
        with pytest.raises(TypeError, match="handler"):
            client.worker("q").run(handler)
    with pytest.raises(TypeError, match="must be async"):
        asyncio.run(keylane.aio.Client(keylane_server.address).worker("q").run(lambda _: None))
    assert [event.attempt for event in admin.peek("q")] == [1]
