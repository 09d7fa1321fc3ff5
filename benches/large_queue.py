#!/usr/bin/env python3
"""How long commands on a queue with millions of keys keep the shard from answering anyone else.

    benches/large_queue.py target/release/keylane [KEYS]

It needs the Python SDK. A thread asks the shard about another queue in a loop, and keeps
the longest wait.
"""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

import keylane
from keylane.testing import Server

KEYLANE = os.environ["KEYLANE_BINARY"] = sys.argv[1]
KEYS = int(sys.argv[2]) if len(sys.argv) > 2 else 5_000_000
# Some of the work goes on after its command has been answered.
AFTERMATH = 3.0


@contextlib.contextmanager
def probing(what: str, address: str) -> Iterator[None]:
    admin, done, waits = keylane.Client(address).admin(), threading.Event(), [0.0]
    admin.queue("other")

    def probe() -> None:
        while not done.wait(0.001):
            asked = time.monotonic()
            admin.queue("other")
            waits.append(time.monotonic() - asked)

    thread, start = threading.Thread(target=probe), time.monotonic()
    thread.start()
    yield
    took = time.monotonic() - start
    time.sleep(AFTERMATH)
    done.set()
    thread.join()
    print(
        f"{what}: took {took:.2f} s; others waited at most {1000 * max(waits):.0f} ms", flush=True
    )


def fill(address: str) -> None:
    rows = "".join(f'{{"k":"key-{number}"}}\n' for number in range(KEYS))
    push = [KEYLANE, "push", "large", "-", "--key-field", "k", "--server", address]
    subprocess.run(push, input=rows, text=True, check=True, capture_output=True)


def main() -> None:
    with Server() as server:
        admin = keylane.Client(server.address).admin()
        admin.create_queue("other")
        fill(server.address)
        with probing("nothing", server.address):
            pass
        with probing("queue update", server.address):
            admin.update_queue("large", {"max_attempts": 5})
        with probing("queue purge", server.address):
            assert admin.purge_queue("large") == KEYS
        fill(server.address)
        server.kill()
        server.restart()
        with probing("takeover", server.address):
            pass
        with probing("queue delete", server.address):
            admin.delete_queue("large")


if __name__ == "__main__":
    main()
