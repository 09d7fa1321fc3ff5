"""The suite's side of the driver protocol."""

import contextlib
import json
import queue
import signal
import subprocess
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field

from support import eventually

NEVER = float("inf")


@dataclass
class Call:
    """One call of a handler. Times are the wall clock's, in milliseconds."""

    driver: "Driver"
    number: int
    key: str
    payload: str
    attempt: int
    token: int
    state: str
    headers: dict = field(repr=False)
    trace_id: str = field(repr=False)
    started: float
    # When the SDK told the handler that its lease is lost.
    lost: float = NEVER
    ended: float = NEVER
    outcome: str | None = None

    @property
    def halted(self):
        """When the test killed or froze the process, which no SDK can make up for."""
        return min((start for start, end in self.driver.halts if self.started < end), default=NEVER)

    @property
    def was_interrupted(self):
        """Whether the SDK told the handler to stop, or cancelled it."""
        return self.lost != NEVER or (self.ended != NEVER and self.outcome is None)

    def finish(self, outcome="ack", delay_ms=0, state=None, scope="key", cancel_timers=(), emit=()):
        # The result of an interrupted handler must not count.
        self.outcome = "ignored" if self.was_interrupted else outcome
        effects = {"state": state, "scope": scope, "cancel_timers": cancel_timers, "emit": emit}
        self.driver.command(
            "finish", call=self.number, outcome=outcome, delay_ms=delay_ms, **effects
        )


def hold(_call):
    """Leaves a handler running."""


class Driver:
    """A driver's process. It appends its handler calls to `history`, which drivers share."""

    def __init__(self, program, options, history):
        self.name = options["name"]
        self.calls = []
        # The start and end of each time for which the process did not run.
        self.halts = []
        # The reports that are not about a handler call, by name.
        self.reports = defaultdict(list)
        self._history, self._numbered, self._on_call = history, {}, hold
        self._commands = queue.SimpleQueue()
        self._process = subprocess.Popen(
            [*program, json.dumps(options)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._threads = [threading.Thread(target=each) for each in (self._read, self._write)]
        for thread in self._threads:
            thread.start()

    def __repr__(self):
        return self.name

    def command(self, name, /, **fields):
        self._commands.put(json.dumps({"do": name, **fields}).encode() + b"\n")

    def send(self, key, payload, **fields):
        defaults = {"dedup_id": "", "headers": {}, "traceparent": "", "timer": None}
        self.command("send", key=key, payload=payload, **(defaults | fields))

    def send_timer(self, key, payload, name="", after_ms=None, at_ms=None):
        self.send(key, payload, timer={"name": name, "after_ms": after_ms, "at_ms": at_ms})

    def cancel_timer(self, key, name):
        """Waits for the producer's answer, and returns it."""
        self.command("cancel_timer", key=key, name=name)
        report = self.report("cancelled")
        assert (report["key"], report["name"], report["error"]) == (key, name, None)
        return report["cancelled"]

    def send_all(self, events):
        for key, payload in events:
            self.send(key, payload)

    def work(self, on_call=Call.finish):
        """Starts the worker. `on_call` sees each handler call, and by default acks it."""
        self._on_call = on_call
        self.command("work")
        return self

    def work_batches(self, max_events, on_call=Call.finish, per_key=False, fails_alone=False):
        """Like `work`, with a batch handler that makes a call for each of its events in turn."""
        self._on_call = on_call
        options = {"max_events": max_events, "per_key": per_key, "fails_alone": fails_alone}
        self.command("work_batches", **options)
        return self

    def finish_all(self, finish=Call.finish):
        """Finishes the running handler calls and all later ones, by default with an ack."""
        self._on_call = finish
        for call in self.calls.copy():
            if call.outcome is None and call.ended == NEVER:
                finish(call)

    def wait_for(self, what, probe):
        def checked():
            assert self._process.poll() is None, f"the driver exited before {what}"
            return probe()

        return eventually(f"{what} from {self.name}", checked)

    def report(self, name):
        """Waits for a report with this name, and takes it."""
        return self.wait_for(name, lambda: self.reports[name]).pop(0)

    def call(self, index):
        """Waits for the handler call with this index, counted from 0."""
        return self.wait_for(f"call {index}", lambda: self.calls[index:])[0]

    def outcomes(self, count):
        """Waits until `count` events are stored or have failed. Returns each payload's error."""
        stored, failed = self.reports["stored"], self.reports["failed"]
        self.wait_for(f"{count} outcomes", lambda: len(stored) + len(failed) >= count)
        return {report["payload"]: report.get("error") for report in stored + failed}

    def close_producer(self):
        self.command("close")
        assert self.report("closed")["error"] is None
        assert self.reports["failed"] == []

    def drain(self):
        self.command("drain")
        assert self.report("stopped")["error"] is None

    def halt(self, how):
        """Sends SIGKILL or SIGSTOP."""
        self.halts.append([time.time_ns() // 10**6, NEVER])
        self._process.send_signal(how)

    def thaw(self):
        self.halts[-1][1] = time.time_ns() // 10**6
        self._process.send_signal(signal.SIGCONT)

    def close(self):
        self._process.kill()
        self._commands.put(None)
        for thread in self._threads:
            thread.join()
        self._process.wait()

    def _write(self):
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            for line in iter(self._commands.get, None):
                pipe.write(line)
                if self._commands.empty():
                    pipe.flush()

    def _read(self):
        with self._process.stdout as pipe:
            for line in pipe:
                # A kill can cut the last line short.
                if line.endswith(b"\n"):
                    self._receive(json.loads(line))

    def _receive(self, report):
        name = report.pop("is")
        if name == "started":
            number, at, token = report.pop("call"), report.pop("at"), int(report.pop("token"))
            call = self._numbered[number] = Call(self, number, token=token, started=at, **report)
            self._history.append(call)
            self.calls.append(call)
            self._on_call(call)
        elif name in ("lost", "ended"):
            setattr(self._numbered[report["call"]], name, report["at"])
        else:
            self.reports[name].append(report)
