"""Producers and consumers that use the SQS API through boto3."""

import functools
import time
from collections import defaultdict
from typing import Any

import boto3
import botocore.config
import botocore.exceptions

from history import Ack, Delivery, Lease
from waiting import RunError
from workload import CALL_SECONDS, LEASE_SECONDS, Workload

Json = dict[str, Any]


@functools.cache
def connect(server: str) -> Any:
    config = botocore.config.Config(
        connect_timeout=CALL_SECONDS, read_timeout=CALL_SECONDS, retries={"total_max_attempts": 1}
    )
    session = boto3.Session("any", "any", region_name="us-east-1")
    return session.client("sqs", endpoint_url=f"http://{server}", config=config)


class SqsClient:
    def __init__(self, name: str, servers: list[str], load: Workload) -> None:
        self._name, self._load = name, load
        self._clients = [connect(server) for server in servers]
        self._client = load.random.choice(self._clients)

    def send(self) -> None:
        push = self._load.new_push(self._name, may_be_timer=False)
        message = {
            "MessageBody": self._load.payload(push.event),
            "MessageGroupId": push.key,
            "MessageDeduplicationId": push.event,
        }
        while self._call("send_message", push.queue, **message) is None:
            pass
        push.outcome, push.returned = "ok", time.time()
        self._load.activity["sqs sent"] += 1

    def work(self, queue: str) -> None:
        called = time.time()
        reply = self._call(
            "receive_message",
            queue,
            MaxNumberOfMessages=10,
            WaitTimeSeconds=1,
            VisibilityTimeout=LEASE_SECONDS,
            MessageSystemAttributeNames=["MessageGroupId"],
        )
        seen = time.time()
        groups: dict[str, list[Json]] = defaultdict(list)
        for message in (reply or {}).get("Messages", []):
            groups[message["Attributes"]["MessageGroupId"]].append(message)
        leases = [self._record(queue, key, groups[key], called, seen) for key in groups]
        for lease in leases:
            given_up = self._handle(lease, groups[lease.key])
            lease.held.append((seen, min(given_up, called + LEASE_SECONDS)))

    def _record(self, queue: str, key: str, group: list[Json], called: float, seen: float) -> Lease:
        lease = Lease(queue=queue, key=key, client=self._name, token=0, called=called)
        for message in group:
            event, id = self._load.event_in(message["Body"]), int(message["MessageId"][-12:], 16)
            lease.deliveries.append(Delivery(event=event, id=id, seen=seen))
        self._load.history.leases.append(lease)
        self._load.activity["sqs handled"] += len(group)
        return lease

    def _handle(self, lease: Lease, group: list[Json]) -> float:
        """Returns the time at which the messages were given up."""
        expiry = lease.called + LEASE_SECONDS
        for delivery, message in zip(lease.deliveries, group, strict=True):
            if self._load.handling().outcome == "postpone":
                # As if the client had died.
                return expiry
            ack = Ack(event=delivery.event, called=time.time())
            lease.acks.append(ack)
            handle = message["ReceiptHandle"]
            try:
                while self._call("delete_message", lease.queue, ReceiptHandle=handle) is None:
                    pass
            except RunError as error:
                if time.time() < expiry or "receipt handle has expired" not in str(error):
                    raise
            ack.returned = time.time()
            # A late delete may be refused, or succeed although it deletes nothing.
            if ack.returned >= expiry:
                break
            ack.outcome = "ok"
        return ack.called

    def _call(self, action: str, queue: str, **request: object) -> Json | None:
        """Returns `None` if the outcome is unknown, or the request should be sent again."""
        url = f"{self._client.meta.endpoint_url}/000000000000/{queue}"
        try:
            return dict(getattr(self._client, action)(QueueUrl=url, **request))
        except (botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError):
            pass
        except botocore.exceptions.ClientError as error:
            if error.response["Error"]["Code"] not in ("ServiceUnavailable", "RequestThrottled"):
                raise RunError(f"{action} on {url} has failed: {error}") from None
        self._client = self._load.random.choice(self._clients)
        time.sleep(0.1)
        return None
