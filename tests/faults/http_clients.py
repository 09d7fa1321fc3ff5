"""Producers and workers that use the HTTP API."""

import base64
import json
import math
import time
from typing import Any
from urllib.parse import urlencode

import urllib3

from history import Delivery, Lease, Push
from waiting import RunError
from workload import CALL_SECONDS, LEASE_SECONDS, Emit, Workload

Json = dict[str, Any]


class HttpClient:
    def __init__(self, name: str, servers: list[str], load: Workload) -> None:
        self._name, self._servers, self._load = name, servers, load
        self._server = load.random.choice(servers)
        self._pool = urllib3.PoolManager(retries=False, timeout=CALL_SECONDS)

    def send(self) -> None:
        push = self._load.new_push(self._name)
        query = {"key": push.key}
        if push.is_timer:
            query |= {"timer": push.event, "after": f"{self._load.timer_ms()}ms"}
        path = f"/v1/queues/{push.queue}/events?{urlencode(query)}"
        while (
            self._post(path, self._load.payload(push.event), {"Idempotency-Key": push.event})
            is None
        ):
            pass
        push.outcome, push.returned = "ok", time.time()
        self._load.activity["http sent"] += 1
        if push.is_timer and self._load.random.random() < 0.5:
            self._cancel(push)

    def work(self, queue: str) -> None:
        # Beside the SDKs' workers, a pull takes one key, so that a slow handler holds up no other.
        keys = 1 if queue == self._load.orders else 10
        request = {"queue": queue, "wait": "1s", "maxKeys": keys, "maxEventsPerKey": 5}
        called = time.time()
        reply = self._call("WorkerService/Pull", request) or {}
        seen = time.time()
        leases = [self._record(queue, it, called, seen) for it in reply.get("leases", [])]
        if succeeded := [lease for lease in leases if self._handle(lease)]:
            self._ack(queue, succeeded)

    def _cancel(self, push: Push) -> None:
        push.outcome = "unknown"
        request = {"queue": push.queue, "key": push.key, "name": push.event}
        if (reply := self._call("ProducerService/CancelTimer", request)) is not None:
            push.outcome = "refused" if reply.get("cancelled") else "ok"

    def _record(self, queue: str, granted: Json, called: float, seen: float) -> Lease:
        key, token = granted["key"], int(granted["token"])
        lease = Lease(queue=queue, key=key, client=self._name, token=token, called=called)
        for event in granted["events"]:
            name = self._load.event_in(decode(event["payload"]))
            lease.deliveries.append(Delivery(event=name, id=int(event["id"]), seen=seen))
        lease.deliveries[0].state = decode(granted.get("state", ""))
        self._load.history.leases.append(lease)
        self._load.activity["http handled"] += len(lease.deliveries)
        return lease

    def _handle(self, lease: Lease) -> bool:
        """Returns whether to ack the lease's events."""
        handling, first = self._load.handling(), lease.deliveries[0]
        if lease.queue == self._load.orders:
            time.sleep(handling.seconds)
        # In place of a postponement, the lease is left to expire, as if the client had died.
        given_up = math.inf if handling.outcome == "postpone" else time.time()
        lease.held.append((first.seen, min(given_up, lease.called + LEASE_SECONDS)))
        if handling.outcome == "error":
            nack = {"key": lease.key, "token": lease.token, "id": first.id}
            self._call("WorkerService/Nack", {"queue": lease.queue, "nacks": [nack]})
        return handling.outcome == "ack"

    def _ack(self, queue: str, leases: list[Lease]) -> None:
        request, repeats = {"queue": queue, "acks": [self._new_ack(it) for it in leases]}, 0
        while (reply := self._call("WorkerService/Ack", request)) is None:
            repeats += 1
        for position, lease in enumerate(leases):
            for ack in lease.acks:
                ack.returned = time.time()
                if position not in reply.get("stale", []):
                    ack.outcome = "ok"
                elif not repeats:
                    ack.outcome = "refused"

    def _new_ack(self, lease: Lease) -> Json:
        entry: Json = {"key": lease.key, "token": lease.token, "emit": []}
        for delivery in lease.deliveries:
            ack, emits = self._load.new_ack(lease.queue, lease.key, delivery.event)
            lease.acks.append(ack)
            entry["throughId"] = delivery.id
            entry["emit"] += [emit_json(lease.key, emit) for emit in emits]
            if ack.sets_state:
                entry["state"] = encode(ack.event)
        return entry

    def _call(self, method: str, request: Json) -> Json | None:
        headers = {"Content-Type": "application/json"}
        return self._post(f"/keylane.v1.{method}", json.dumps(request), headers)

    def _post(self, path: str, body: str, headers: dict[str, str]) -> Json | None:
        """Returns `None` if the outcome is unknown, or the request should be sent again."""
        url = f"http://{self._server}{path}"
        try:
            response = self._pool.request("POST", url, body=body, headers=headers)
        except urllib3.exceptions.HTTPError:
            pass
        else:
            if response.status == 200:
                return dict(response.json())
            if response.status not in (429, 503):
                raise RunError(f"{url} has answered {response.status}: {response.data!r}")
        self._server = self._load.random.choice(self._servers)
        time.sleep(0.1)
        return None


def emit_json(key: str, emit: Emit) -> Json:
    event: Json = {"key": key, "payload": encode(emit.payload)}
    if emit.timer_ms is not None:
        event["timer"] = {"after": f"{emit.timer_ms / 1000}s"}
    return {"queue": emit.queue, "event": event}


def encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def decode(text: str) -> str:
    return base64.b64decode(text).decode()
