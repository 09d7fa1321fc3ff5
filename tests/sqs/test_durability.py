"""What survives a restart, and what every node of a cluster knows."""

import contextlib
import itertools
import os
import signal

import pytest
from botocore.exceptions import ClientError
from keylane.testing import Server

from support import (
    Queue,
    bodies,
    cli,
    connect,
    create_token,
    eventually,
    find_leader,
    keylane,
    numbers,
    redrive_policy,
    refused,
    three_nodes,
)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["crash", "checkpoint"])
def test_a_restart_keeps_queues_handles_counts_and_deduplication_ids(how):
    with Server() as server:
        sqs = connect(server.address)
        dead = Queue.create(sqs, fifo=True)
        queue = Queue.create(sqs, fifo=True, RedrivePolicy=redrive_policy(dead, 5))
        queue.call("tag_queue", Tags={"team": "shop"})
        queue.send_all(numbers(4), "a")
        first, second, third = queue.receive(3)
        queue.delete(second)
        queue.send("free", "b", MessageDeduplicationId="once")
        attributes = queue.attributes()

        os.kill(server.pid, how)
        os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
        server.restart()

        queue = Queue(connect(server.address), queue.name)
        eventually("the same attributes", lambda: queue.attributes() == attributes)
        assert queue.call("list_queue_tags")["Tags"] == {"team": "shop"}
        queue.send("duplicate", "b", MessageDeduplicationId="once")
        assert bodies(queue.receive(WaitTimeSeconds=20)) == ["free"]
        queue.delete(first)
        queue.hide(third, 0)
        again, last = queue.receive(WaitTimeSeconds=20)
        assert again["MessageId"] == third["MessageId"]
        assert again["Attributes"] == third["Attributes"] | {"ApproximateReceiveCount": "2"}
        assert last["Body"] == "3"


def test_any_node_of_a_secure_cluster_takes_any_call_and_any_handle(tmp_path, certificates):
    tokens = tmp_path / "tokens.toml"
    keys = create_token(tokens, "shop", "--admin", "*")
    token = keylane("token", "create", "ada", "--tokens", str(tokens), "--admin", "*").strip()
    flags = ["--tls-cert", certificates.cert, "--tls-key", certificates.key]
    with three_nodes(*flags, "--tls-cluster-ca", certificates.ca, "--tokens", str(tokens)) as nodes:
        find_leader(nodes, "--tls-ca", certificates.ca, "--token", token)
        clients = [connect(node.address, credentials=keys, ca=certificates.ca) for node in nodes]
        for creator in clients:
            dead = Queue.create(creator, fifo=True)
            name = Queue.create(creator, fifo=True, RedrivePolicy=redrive_policy(dead, 2)).name
            turns = itertools.cycle([Queue(sqs, name) for sqs in clients])
            for body in numbers(3):
                next(turns).send(body)
                (message,) = next(turns).take()
                next(turns).hide(message, 0)
                (message,) = next(turns).take()
                assert message["Body"] == body
                next(turns).delete(message)
            next(turns).wait_for_counts()

            next(turns).send("poison")
            for _ in range(2):
                next(turns).take(VisibilityTimeout=0)
            assert next(turns).receive() == []
            dead.wait_for_counts(visible=1)
            creator.start_message_move_task(SourceArn=dead.arn)
            assert bodies(next(turns).take()) == ["poison"]


def test_a_source_queue_that_is_down_is_not_taken_to_be_absent():
    with three_nodes("--replicas", "1", "--shard-pool", "3") as nodes:
        leader = find_leader(nodes)
        sqs = connect(leader.address)
        dead = Queue.create(sqs)
        policy = redrive_policy(dead)
        shards = cli(leader, "cluster", "shards", "--json")["shards"]
        (home,) = (it["planned"] for it in shards if it["queues"])
        # Each of these goes to a node that has no queue yet.
        sources = sorted(Queue.create(sqs, RedrivePolicy=policy).url for _ in range(2))

        def listed():
            # This node may not know the new shards' leaders yet.
            with contextlib.suppress(ClientError):
                return dead.call("list_dead_letter_source_queues")

        assert eventually("a list", listed)["queueUrls"] == sources

        next(it for it in nodes if it is not leader and it.address not in home).kill()
        with refused("ServiceUnavailable", naming="RedrivePolicy", status=503):
            dead.call("list_dead_letter_source_queues")
        with refused("ServiceUnavailable", naming="RedrivePolicy", status=503):
            sqs.start_message_move_task(SourceArn=dead.arn)
        assert len(sqs.list_queues()["QueueUrls"]) == 3
