"""Three nodes, each with a host, a disk and a wall clock of its own."""

import contextlib
import json
import shutil
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

import keylane

from network import Network, run
from waiting import TIMEOUT, RunError, eventually

NODES = ("node1", "node2", "node3")
# Only what is used takes memory.
DISK_SIZE = 8 << 30
# These are small, so that a light load reaches them, and a node that was down may need a snapshot.
LIMITS = ("--cache-size=4MiB", "--log-kept=1MiB", "--history-entries=1000")


class Node:
    def __init__(self, name: str, binary: Path, network: Network, logs: Path) -> None:
        self.name, self.binary, self._network = name, binary, network
        self.address = f"{network.addresses[name]}:7420"
        self.log = logs / f"{name}.log"
        self.disk, self._clock = Path("/run", name), Path("/run", f"{name}.clock")
        self.process: subprocess.Popen[bytes] | None = None
        self.disk.mkdir()
        run("mount", "-t", "tmpfs", "-o", f"size={DISK_SIZE}", name, str(self.disk))
        self._set_clock(0)

    def start(self) -> None:
        [library] = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
        clock = [f"LD_PRELOAD={library}", f"FAKETIME_TIMESTAMP_FILE={self._clock}"]
        clock += ["FAKETIME_CACHE_DURATION=1", "FAKETIME_DONT_FAKE_MONOTONIC=1"]
        members = ",".join(f"{self._network.addresses[name]}:7420" for name in NODES)
        command = [*self._network.launcher(self.name), "env", *clock, str(self.binary), "serve"]
        command += ["--data", f"{self.disk}/data", "--listen", self.address, "--cluster", members]
        command += ["--insecure", *LIMITS]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def check_running(self) -> None:
        if (process := self.process) and process.poll() is not None and self.process is process:
            raise RunError(f"{self.name} has ended with status {process.returncode}")

    def stop(self, how: signal.Signals) -> None:
        self.check_running()
        process, self.process = self.process, None
        assert process
        process.send_signal(how)
        status = process.wait(TIMEOUT)
        if status not in (0, -how):
            raise RunError(f"{self.name} has answered {how.name} with status {status}")

    @contextlib.contextmanager
    def down(self, how: signal.Signals) -> Iterator[None]:
        self.stop(how)
        yield
        self.start()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        assert self.process
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def full_disk(self) -> Iterator[None]:
        """Shrinks the disk to what is in use. That fails if the node has just written more."""
        eventually("a full disk", lambda: self._resize(shutil.disk_usage(self.disk).used))
        yield
        eventually("room on the disk", lambda: self._resize(DISK_SIZE))

    @contextlib.contextmanager
    def wrong_clock(self, seconds: int) -> Iterator[None]:
        self._set_clock(seconds)
        yield
        self._set_clock(0)

    def _resize(self, size: int) -> bool:
        command = ["mount", "-o", f"remount,size={size}", str(self.disk)]
        return subprocess.run(command, capture_output=True).returncode == 0

    def _set_clock(self, seconds: int) -> None:
        draft = self._clock.with_suffix(".new")
        draft.write_text(f"{seconds:+}\n")
        draft.replace(self._clock)


class Cluster:
    def __init__(self, binary: Path, network: Network, logs: Path) -> None:
        self.nodes = {name: Node(name, binary, network, logs) for name in NODES}
        self.addresses = [node.address for node in self.nodes.values()]
        self.admin = keylane.Client(self.addresses).admin()

    def start(self) -> None:
        # libfaketime leaves files there when its process is killed.
        run("mount", "-t", "tmpfs", "shm", "/dev/shm")
        for node in self.nodes.values():
            node.start()
        self.wait_until_whole()

    def command(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [
            str(self.nodes["node1"].binary),
            *arguments,
            "--server",
            ",".join(self.addresses),
        ]
        return subprocess.run(command, capture_output=True, text=True)

    def check_running(self) -> None:
        for node in self.nodes.values():
            node.check_running()

    def wait_until_whole(self, version: int = 0) -> None:
        """Waits until three voters follow the leader of shard 0, with at least this version."""

        def is_whole() -> bool:
            self.check_running()
            status = json.loads(self.command("cluster", "status", "--json").stdout or "{}")
            voters = [it for it in status.get("members", []) if it["role"] != "learner"]
            heard = [
                it for it in voters if it["role"] == "leader" or is_recent(it["silence_seconds"])
            ]
            return len(heard) == len(NODES) and status.get("version", 0) >= version

        eventually("three voters", is_whole)


def is_recent(silence: float | None) -> bool:
    return silence is not None and silence < 1
