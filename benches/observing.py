#!/usr/bin/env python3
"""What it costs to watch a server, and how fast it answers an operator.

    benches/observing.py target/dist/keylane overhead [ROUNDS]
    benches/observing.py target/dist/keylane lookups [KEYS]
"""

import contextlib
import json
import os
import pty
import re
import statistics
import subprocess
import sys
import tempfile
import termios
import threading
import time
import urllib.request
from collections.abc import Iterator

KEYLANE = sys.argv[1]


@contextlib.contextmanager
def running(*args: str, stdout: int, stdin: int | None = None) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen([KEYLANE, *args], stdin=stdin, stdout=stdout, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def server(*flags: str) -> Iterator[str]:
    """Starts a server for the other commands to use, and yields its HTTP address."""
    with tempfile.TemporaryDirectory() as data:
        serve = ["serve", "--data", data, "--listen", "127.0.0.1:0", "--log-level", "warn", *flags]
        with running(*serve, stdout=subprocess.PIPE) as process:
            assert process.stdout
            addresses = re.findall(r"127\.0\.0\.1:\d+", process.stdout.readline())
            os.environ["KEYLANE_SERVER"] = addresses[0]
            yield addresses[-1]


@contextlib.contextmanager
def watchers(http: str) -> Iterator[None]:
    """Runs `top` on a terminal, and scrapes the metrics every second."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (40, 140))
    done = threading.Event()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape() -> None:
        while not done.wait(1):
            direct.open(f"http://{http}/metrics").read()

    def look() -> None:
        with contextlib.suppress(OSError):
            while os.read(screen, 65536):
                pass

    threads = [threading.Thread(target=job, daemon=True) for job in (scrape, look)]
    with running("top", stdin=terminal, stdout=terminal) as top:
        os.close(terminal)
        for thread in threads:
            thread.start()
        yield
        assert top.poll() is None, "top has ended"
        done.set()
    for thread in threads:
        thread.join()
    os.close(screen)


def keylane(*args: str, stdin: str = "") -> str:
    return subprocess.check_output([KEYLANE, *args], input=stdin, text=True)


def rate(watched: bool) -> float:
    flags = [] if watched else ["--http", "off", "--history-retention", "0s"]
    with server(*flags) as http, watchers(http) if watched else contextlib.nullcontext():
        return float(json.loads(keylane("bench", "--json"))["events_per_second"])


def overhead(rounds: int = 9) -> None:
    ratios = []
    for number in range(rounds):
        # In turns, so that neither always runs on the warmer machine.
        rates = {watched: rate(watched) for watched in ([False, True] if number % 2 else [True, False])}
        ratios.append(rates[True] / rates[False])
        print(f"bare {rates[False]:,.0f}/s, watched {rates[True]:,.0f}/s: {ratios[-1]:.3f}", flush=True)
    print(f"median {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")


def first_line_ms(*args: str) -> float:
    """From the start of the command to its first line, which a list prints with its first page."""
    start = time.perf_counter()
    with running(*args, stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.readline()
        return (time.perf_counter() - start) * 1000


def lookups(keys: int = 1_000_000) -> None:
    with server(), running("work", "q", "--concurrency", "16", stdout=subprocess.DEVNULL):
        # Each key gets a worker with its first event, and keeps it while its second waits.
        keylane("queue", "create", "q", "--set", "rate_per_key=0.001", "--set", "affinity_idle=1h")
        rows = "".join(f'{{"k":"customer-{n % keys}"}}\n' for n in range(2 * keys))
        keylane("push", "q", "-", "--key-field", "k", stdin=rows)
        while json.loads(keylane("queue", "show", "q", "--json"))["pending"] > keys:
            time.sleep(0.5)
        print(keylane("workers", "q"))
        for command in ("key show q customer-7", "assignments q", "history q", "key list q --sort depth"):
            times = [first_line_ms(*command.split()) for _ in range(21)]
            print(f"{command}: median {statistics.median(times):.0f} ms, most {max(times):.0f} ms")


{"overhead": overhead, "lookups": lookups}[sys.argv[2]](*map(int, sys.argv[3:]))
