"""A producer and a worker in each language. They are the conformance suite's drivers."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from driver import Call, Driver

from history import Ack, Delivery, Lease, Push
from network import Network
from waiting import RunError
from workload import Emit, Handling, Workload

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = {
    "rust": [f"{ROOT}/target/debug/examples/conformance_driver"],
    "python": [sys.executable, f"{ROOT}/clients/conformance/drivers/python_driver.py"],
    "typescript": ["node", f"{ROOT}/clients/typescript/build/conformance/driver.js"],
    "go": [f"{ROOT}/target/conformance/go_driver"],
}
# On a busy machine, a process may learn this many seconds late that it has lost a lease.
SCHEDULING_DELAY = 1
# So that a long outage on a slow machine leaves no backlog that takes even longer to drain.
MOST_UNCONFIRMED = 30
# What a send may fail with, once its `delivery_timeout` has passed.
TIMEOUT_ERRORS = ("timed_out", "unavailable", "server_full", "behind_refused")


class SdkProcess:
    """One process of an SDK, from its start until it is killed."""

    def __init__(self, name: str, command: list[str], servers: list[str], load: Workload) -> None:
        self.name, self._load = name, load
        self._language = name.partition("-")[0]
        self._pushes: dict[str, Push] = {}
        self._leases: dict[tuple[str, int], Lease] = {}
        self._calls: list[tuple[Call, Lease]] = []
        # With the short one, some sends fail. The previous release cannot fence their batches.
        timeouts = [600_000, 4_000] if load.is_upgraded else [600_000]
        options = {
            "addresses": ",".join(load.random.sample(servers, len(servers))),
            "queue": load.orders,
            "token": "",
            "ca": "",
            "delivery_timeout_ms": load.random.choice(timeouts),
            "name": name,
            "concurrency": 4,
        }
        self.driver = Driver(command, options, [])
        self.driver.work(self._on_call)

    def send(self) -> None:
        self.record_outcomes()
        if len(self._pushes) >= MOST_UNCONFIRMED:
            return
        push = self._load.new_push(self.name)
        self._pushes[push.event] = push
        payload = self._load.payload(push.event)
        if push.is_timer:
            name = self._load.random.choice(["", push.event])
            self.driver.send_timer(push.key, payload, name, after_ms=self._load.timer_ms())
        else:
            self.driver.send(push.key, payload)

    def has_all_outcomes(self) -> bool:
        return not self._pushes

    def record_outcomes(self) -> None:
        for kind in ("stored", "failed"):
            reports = self.driver.reports[kind]
            while reports:
                report = reports.pop(0)
                push = self._pushes.pop(self._load.event_in(report["payload"]))
                push.returned = (report["at"] + 1) / 1000
                if kind == "stored":
                    push.outcome = "ok"
                    self._load.activity[f"{self._language} sent"] += 1
                elif report["error"] not in TIMEOUT_ERRORS:
                    self._load.errors.append(
                        RunError(f"{push.event} has failed: {report['error']}")
                    )
                elif not report["fate_unknown"]:
                    push.outcome = "refused"

    def check_running(self) -> None:
        if stopped := self.driver.reports["stopped"]:
            raise RunError(f"the worker {self.name} has stopped: {stopped}")
        self.driver.wait_for("it was killed", lambda: True)

    def kill(self) -> None:
        self.driver.halt(signal.SIGKILL)
        self.driver.close()
        killed = time.time() * 1000
        self.record_outcomes()
        for call, lease in self._calls:
            end = min(call.ended, call.lost, call.halted, killed) / 1000 - SCHEDULING_DELAY
            lease.held.append((call.started / 1000, end))

    def _on_call(self, call: Call) -> None:
        load, event = self._load, self._load.event_in(call.payload)
        # The driver keeps its calls, and a soak's payloads would fill the memory.
        call.payload = ""
        delivery = Delivery(event=event, state=call.state, seen=time.time())
        if lease := self._leases.get((call.key, call.token)):
            lease.deliveries.append(delivery)
        else:
            lease = Lease(
                queue=load.orders, key=call.key, client=self.name, token=call.token, called=0
            )
            lease.deliveries.append(delivery)
            self._leases[call.key, call.token] = lease
            load.history.leases.append(lease)
        # The previous release hands a key over as soon as a connection breaks.
        if load.is_upgraded:
            self._calls.append((call, lease))
        load.activity[f"{self._language} handled"] += 1
        handling = load.handling()
        if handling.seconds:
            threading.Timer(handling.seconds, self._finish, (call, lease, event, handling)).start()
        else:
            self._finish(call, lease, event, handling)

    def _finish(self, call: Call, lease: Lease, event: str, handling: Handling) -> None:
        if handling.outcome != "ack":
            call.finish(handling.outcome, delay_ms=200)
            return
        ack, emits = self._load.new_ack(lease.queue, lease.key, event)
        lease.acks.append(ack)
        call.finish(state=state_of(ack), emit=[emit_command(lease.key, it) for it in emits])


def state_of(ack: Ack) -> str | None:
    return ack.event if ack.sets_state else None


def emit_command(key: str, emit: Emit) -> dict[str, Any]:
    timer = (
        None if emit.timer_ms is None else {"name": "", "after_ms": emit.timer_ms, "at_ms": None}
    )
    unused = {"repeat": 1, "type": "", "dedup_id": "", "headers": {}, "delay_ms": 0}
    return {"queue": emit.queue, "key": key, "payload": emit.payload, "timer": timer, **unused}


class SdkClient:
    """One language's client, on a host of its own. A new process replaces one that is killed."""

    def __init__(
        self, language: str, network: Network, servers: list[str], load: Workload, logs: Path
    ) -> None:
        self._language, self._servers, self._load = language, servers, load
        with_log = ["sh", "-c", 'exec "$@" 2>>"$0"', f"{logs}/{language}.log"]
        self._command = [*network.launcher(language), *with_log, *PROGRAMS[language]]
        self._starts = 0
        self._lock = threading.Lock()
        self._process: SdkProcess | None = None
        self._start()
        load.keep_sending(self._send)

    def supervise(self) -> None:
        with self._lock:
            if self._process:
                self._process.check_running()
                self._process.record_outcomes()

    def has_all_outcomes(self) -> bool:
        return not self._process or self._process.has_all_outcomes()

    def kill(self) -> None:
        with self._lock:
            if self._process:
                self._process.kill()
            self._process = None

    @contextlib.contextmanager
    def down(self) -> Iterator[None]:
        self.supervise()
        self.kill()
        yield
        self._start()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        assert self._process
        self._process.driver.halt(signal.SIGSTOP)
        yield
        self._process.driver.thaw()

    def _start(self) -> None:
        self._starts += 1
        name = f"{self._language}-{self._starts}"
        self._process = SdkProcess(name, self._command, self._servers, self._load)

    def _send(self) -> None:
        with self._lock:
            if self._process:
                self._process.send()
