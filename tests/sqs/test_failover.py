"""Each key stays in order and nothing is lost, while a worker and then the leader are killed.

To use the rows of a CSV file, set SQS_TEST_CSV to its path and SQS_TEST_KEY to its key's column.
"""

import csv
import itertools
import json
import os
import random
import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from botocore.exceptions import BotoCoreError, ClientError

from support import TIMEOUT, Queue, cli, connect, eventually, find_leader, three_nodes

HERE = Path(__file__).parent
NAME = "events.fifo"


def load_events():
    """Returns (key, body) pairs. No two bodies are the same."""
    if path := os.environ.get("SQS_TEST_CSV"):
        with Path(path).open(newline="") as file:
            rows, column = list(csv.DictReader(file)), os.environ["SQS_TEST_KEY"]
        return [(row[column], json.dumps([n, row])) for n, row in enumerate(rows)]
    keys = random.Random(1).choices(range(50), [1 / rank for rank in range(1, 51)], k=900)
    return [(f"key-{key}", str(n)) for n, key in enumerate(keys)]


def by_key(events):
    lanes = {}
    for key, body in events:
        lanes.setdefault(key, []).append(body)
    return lanes


def check_deliveries(events, deliveries):
    """A delivery is (key, body, message id, receive count). Returns how many were repeats."""
    assert len(set(deliveries)) == len(deliveries), "two receives of a message had the same count"
    firsts = list(dict.fromkeys(delivery[:3] for delivery in deliveries))
    assert by_key(first[:2] for first in firsts) == by_key(events)
    return len(deliveries) - len(firsts)


@pytest.mark.parametrize(
    "deliveries",
    [
        [("k", "a", "1", 1)],
        [("k", "b", "2", 1), ("k", "a", "1", 1)],
        [("k", "a", "1", 1), ("k", "b", "2", 1), ("k", "b", "3", 1)],
        [("k", "a", "1", 1), ("k", "a", "1", 1), ("k", "b", "2", 1)],
    ],
    ids=["lost", "out of order", "stored twice", "given out twice"],
)
def test_the_check_notices_a_fault(deliveries):
    with pytest.raises(AssertionError):
        check_deliveries([("k", "a"), ("k", "b")], deliveries)


def send(queues, events):
    """Repeats each batch, on one node after another, until all of it is confirmed."""

    def is_stored(entries):
        try:
            return next(queues).batch("send_message_batch", entries)[1] == []
        except (BotoCoreError, ClientError) as error:
            print(error)

    for start in range(0, len(events), 10):
        batch = events[start : start + 10]
        entries = [{"MessageGroupId": key, "MessageBody": body} for key, body in batch]
        eventually("a batch to be stored", lambda entries=entries: is_stored(entries))


def start_worker(stack, nodes, log, hang_after=0):
    arguments = [NAME, str(log), str(hang_after), *(node.address for node in nodes)]
    command = [sys.executable, "-m", "programs.worker", *arguments]
    worker = stack.enter_context(subprocess.Popen(command, cwd=HERE, stdout=subprocess.PIPE))
    stack.callback(worker.kill)
    return worker


def wait_until_empty(queue):
    def pending():
        try:
            return sum(queue.counts())
        except ClientError:
            return sys.maxsize

    # This fails only if the backlog stops shrinking, since the total time depends on the machine.
    while left := pending():
        eventually(f"fewer than {left} messages", lambda: pending() < left)


@pytest.mark.parametrize("shards", [1, 3])
def test_each_key_stays_in_order_when_a_worker_and_then_the_leader_are_killed(tmp_path, shards):
    events, log = load_events(), tmp_path / "handled.jsonl"
    third = len(events) // 3
    with three_nodes() as nodes, ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        leader = find_leader(nodes)
        settings = [f"shards={shards}", "sqs.content_dedup=true", "sqs.visibility_timeout=3s"]
        cli(leader, "queue", "create", NAME, *(f"--set={it}" for it in settings))
        queues = [Queue(connect(node.address), NAME) for node in nodes]
        turns = itertools.cycle(queues)

        victim = start_worker(stack, nodes, log, hang_after=25)
        send(turns, events[:third])
        assert select.select([victim.stdout], [], [], TIMEOUT)[0]
        assert victim.stdout.readline() == b"hanging\n"
        victim.kill()

        for first in range(2):
            start_worker(stack, nodes[first:] + nodes[:first], log)
        size = log.stat().st_size
        send(turns, events[third : 2 * third])
        eventually("the workers to start", lambda: log.stat().st_size > size)
        leader = find_leader(nodes)
        killed = pool.submit(leader.kill)
        send(turns, events[2 * third :])
        killed.result()
        wait_until_empty(queues[nodes.index(leader) - 1])

    deliveries = []
    for message in map(json.loads, log.read_text().splitlines()):
        key, count = (
            message["Attributes"][it] for it in ["MessageGroupId", "ApproximateReceiveCount"]
        )
        deliveries.append((key, message["Body"], message["MessageId"], count))
    repeats = check_deliveries(events, deliveries)
    assert repeats > 0, "the messages of the killed worker came again"
    print(f"{len(events)} events of {len(by_key(events))} keys, with {repeats} repeats")
