"""The Python SDK's driver. ../README.md has its protocol."""

import contextlib
import itertools
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from datetime import datetime, timezone
from functools import cached_property, partial
from typing import Any

from opentelemetry import context, propagate, trace

import keylane

Fields = dict[str, Any]


class Driver(keylane.Interceptor):
    """Has a method for each command. As an interceptor, it learns the outcome of each event."""

    def __init__(self, options: Fields) -> None:
        self.options = options
        tls = keylane.Tls(ca=options["ca"].encode()) if options["ca"] else None
        self.client = keylane.Client(options["addresses"], token=options["token"] or None, tls=tls)
        self.stop = keylane.Stop()
        self.call_numbers = itertools.count(1)
        self.waiting: dict[int, queue.SimpleQueue[Fields]] = {}
        self.output_lock = threading.Lock()

    def run(self) -> None:
        for line in sys.stdin.buffer:
            command = json.loads(line)
            getattr(self, command["do"])(command)
        os._exit(0)

    def report(self, name: str, **fields: object) -> None:
        self.write({"is": name, **fields})

    def write(self, report: Fields) -> None:
        with self.output_lock:
            line = json.dumps({**report, "at": time.time_ns() // 10**6})
            sys.stdout.write(line + "\n")
            sys.stdout.flush()

    @cached_property
    def producer(self) -> keylane.Producer:
        timeout = self.options["delivery_timeout_ms"] / 1000
        return self.client.producer(
            self.options["queue"], delivery_timeout=timeout, interceptors=[self]
        )

    def send(self, command: Fields) -> None:
        key, payload = command["key"], command["payload"]
        previous = context.attach(propagate.extract({"traceparent": command["traceparent"]}))
        try:
            self.producer.send(
                key,
                payload,
                headers=command["headers"],
                dedup_id=command["dedup_id"],
                timer=timer_of(command["timer"]),
            )
        except keylane.Error as error:
            self.on_acknowledgement(keylane.Event(key, payload), error)
        finally:
            context.detach(previous)

    def on_acknowledgement(
        self, event: keylane.Event, outcome: keylane.Receipt | keylane.Error
    ) -> None:
        names = {"key": event.key, "payload": event.value}
        if isinstance(outcome, keylane.Receipt):
            self.report("stored", **names, duplicate=outcome.duplicate)
        else:
            self.report(
                "failed", **names, error=outcome.kind.value, fate_unknown=outcome.fate_unknown
            )

    def cancel_timer(self, command: Fields) -> None:
        key, name = command["key"], command["name"]
        report = {"is": "cancelled", "key": key, "name": name, "cancelled": False, "error": None}
        try:
            report["cancelled"] = self.producer.cancel_timer(key, name)
        except keylane.Error as error:
            report["error"] = error.kind.value
        self.write(report)

    def close(self, _: Fields) -> None:
        self.in_background("closed", self.producer.close)

    @cached_property
    def worker(self) -> keylane.Worker:
        return self.client.worker(
            self.options["queue"],
            name=self.options["name"],
            concurrency=self.options["concurrency"],
            stop=self.stop,
        )

    def work(self, _: Fields) -> None:
        self.in_background("stopped", lambda: self.worker.run(self.handle))

    def work_batches(self, command: Fields) -> None:
        run = self.worker.run_per_key if command["per_key"] else self.worker.run_batches
        handler = partial(self.handle_batch, fails_alone=command["fails_alone"])
        self.in_background("stopped", lambda: run(command["max_events"], handler))

    def finish(self, command: Fields) -> None:
        if commands := self.waiting.pop(command["call"], None):
            commands.put(command)

    def drain(self, _: Fields) -> None:
        self.stop.drain()

    def pending(self, _: Fields) -> None:
        admin = self.client.admin()
        self.in_background("pending", lambda: admin.queue(self.options["queue"]).pending)

    def in_background(self, report: str, action: Callable[[], int | None]) -> None:
        def run() -> None:
            try:
                self.report(report, count=action(), error=None)
            except keylane.Error as error:
                self.report(report, count=0, error=error.kind.value)

        threading.Thread(target=run).start()

    def handle_batch(self, events: list[keylane.Delivery], fails_alone: bool) -> None:
        self.report("batch", payloads=[event.text() for event in events])
        failed_keys = set()
        for event in events:
            try:
                if event.key not in failed_keys:
                    self.handle(event)
            except Exception as error:
                if not fails_alone:
                    raise
                event.fail(error if isinstance(error, keylane.Failure) else str(error))
                failed_keys.add(event.key)

    def handle(self, event: keylane.Delivery) -> None:
        call = next(self.call_numbers)
        commands = self.waiting[call] = queue.SimpleQueue()
        self.report(
            "started",
            call=call,
            key=event.key,
            payload=event.text(),
            headers=event.headers,
            attempt=event.attempt,
            token=str(event.token),
            state=event.state.decode(),
            trace_id=f"{trace.get_current_span().get_span_context().trace_id:032x}",
        )
        try:
            while not event.is_lost:
                with contextlib.suppress(queue.Empty):
                    return self.end(event, commands.get(timeout=0.05))
            self.report("lost", call=call)
            return self.end(event, commands.get())
        finally:
            self.report("ended", call=call)

    def end(self, event: keylane.Delivery, command: Fields) -> None:
        if command["state"] is not None:
            event.set_state(command["state"].encode())
        for name in command["cancel_timers"]:
            event.cancel_timer(name)
        for index, emit in enumerate(command["emit"]):
            try:
                event.emit(
                    emit["queue"],
                    emit["key"],
                    emit["payload"] * emit["repeat"],
                    type=emit["type"],
                    headers=emit["headers"],
                    dedup_id=emit["dedup_id"],
                    delay=emit["delay_ms"] / 1000,
                    timer=timer_of(emit["timer"]),
                )
            except keylane.Error as error:
                self.report("refused", call=command["call"], index=index, error=error.kind.value)
        raise_outcome(command)


def timer_of(timer: Fields | None) -> keylane.Timer | None:
    if timer is None:
        return None
    if timer["at_ms"] is None:
        return keylane.Timer(name=timer["name"], after=timer["after_ms"] / 1000)
    at = datetime.fromtimestamp(timer["at_ms"] / 1000, timezone.utc)
    return keylane.Timer(name=timer["name"], at=at)


def raise_outcome(command: Fields) -> None:
    match command["outcome"]:
        case "error":
            raise RuntimeError("planned")
        case "retry":
            raise keylane.Failure("planned", retry_in=command["delay_ms"] / 1000)
        case "postpone":
            raise keylane.Failure.postpone(command["delay_ms"] / 1000, scope=command["scope"])
        case "give_up":
            raise keylane.Failure.give_up("planned")


if __name__ == "__main__":
    Driver(json.loads(sys.argv[1])).run()
