"""Redrive policies, and the tasks that move messages out of a dead-letter queue."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from keylane.testing import Server

from support import (
    INVALID,
    Queue,
    binary,
    bodies,
    cli,
    connect,
    eventually,
    numbers,
    redrive_policy,
    refused,
    unique,
)

NOT_FOUND = "ResourceNotFoundException"


def with_dead_letters(queue, receives=1):
    dead = Queue.create(queue.sqs, queue.is_fifo)
    queue.set(RedrivePolicy=redrive_policy(dead, receives))
    return dead


def fail_all(queue):
    """Receives without deleting, until every message is in the dead-letter queue."""

    def is_empty():
        while queue.receive(VisibilityTimeout=0):
            pass
        return queue.counts() == (0, 0, 0)

    eventually("the messages to become dead letters", is_empty)


def latest_task(dead):
    return dead.sqs.list_message_move_tasks(SourceArn=dead.arn)["Results"][0]


def wait_for_task(dead, status):
    eventually(f"the task to be {status}", lambda: latest_task(dead)["Status"] == status)
    return latest_task(dead)


def test_a_message_that_is_received_too_often_moves_whole(queue):
    dead = with_dead_letters(queue, receives=2)
    attributes = {"raw": binary(b"\xff")}
    sent = queue.send("poison", MessageAttributes=attributes)
    for _ in range(2):
        queue.take(VisibilityTimeout=0)
    assert dead.counts() == (0, 0, 0)
    assert queue.receive() == []

    (letter,) = dead.take()
    assert (letter["Body"], letter["MessageAttributes"]) == ("poison", attributes)
    assert letter["MessageId"] == sent["MessageId"]
    assert letter["Attributes"]["DeadLetterQueueSourceArn"] == queue.arn
    assert letter["Attributes"]["ApproximateReceiveCount"] == "3"
    if queue.is_fifo:
        assert letter["Attributes"]["MessageGroupId"] == "g"
        assert letter["Attributes"]["MessageDeduplicationId"] == sent["MessageId"]
    queue.wait_for_counts()


def test_a_group_goes_on_after_its_dead_letter(fifo):
    dead = with_dead_letters(fifo)
    fifo.send_all(["poison", "good"])
    fifo.take(VisibilityTimeout=0)
    assert bodies(fifo.receive(1, WaitTimeSeconds=20)) == ["good"]
    assert bodies(dead.take()) == ["poison"]


def test_two_sources_can_use_the_same_deduplication_id(sqs):
    dead = Queue.create(sqs, fifo=True)
    for body in "ab":
        source = Queue.create(sqs, fifo=True, RedrivePolicy=redrive_policy(dead))
        source.send(body, MessageDeduplicationId="same")
        fail_all(source)
    assert bodies(dead.consume(2)) == ["a", "b"]


def test_a_message_is_kept_when_its_dead_letter_queue_is_gone(fifo):
    dead = with_dead_letters(fifo)
    fifo.send_all(["poison", "behind"])
    fifo.take(VisibilityTimeout=0)
    dead.call("delete_queue")
    assert bodies(fifo.receive(1, VisibilityTimeout=0)) in ([], ["poison"])
    fifo.set(RedrivePolicy="")
    assert bodies(fifo.consume(2)) == ["poison", "behind"]


def test_a_policy_can_be_read_and_removed(sqs, standard):
    dead = Queue.create(sqs)
    standard.set(RedrivePolicy=redrive_policy(dead, "3"))
    policy = json.loads(standard.attributes()["RedrivePolicy"])
    assert policy == {"deadLetterTargetArn": dead.arn, "maxReceiveCount": 3}
    assert Queue.create(sqs, name=standard.name, RedrivePolicy=redrive_policy(dead, 3))
    standard.set(RedrivePolicy="")
    assert "RedrivePolicy" not in standard.attributes()


def test_bad_policies_are_refused(sqs, standard, fifo):
    dead = Queue.create(sqs)
    for policy in [
        "not json",
        json.dumps({"maxReceiveCount": 1}),
        json.dumps({"deadLetterTargetArn": "not an arn", "maxReceiveCount": 1}),
        redrive_policy(dead).replace(dead.name, unique()),
        redrive_policy(dead, 0),
        redrive_policy(dead, 1001),
        redrive_policy(fifo),
        redrive_policy(standard),
    ]:
        with refused(INVALID, "InvalidAttributeValue", naming="RedrivePolicy"):
            standard.set(RedrivePolicy=policy)
    assert "RedrivePolicy" not in standard.attributes()


def test_a_dead_letter_queue_can_choose_its_sources(sqs):
    allowed, other = Queue.create(sqs), Queue.create(sqs)
    allow = {"redrivePermission": "byQueue", "sourceQueueArns": [allowed.arn]}
    dead = Queue.create(sqs, RedriveAllowPolicy=json.dumps(allow))
    assert json.loads(dead.attributes()["RedriveAllowPolicy"]) == allow
    allowed.set(RedrivePolicy=redrive_policy(dead))
    with refused(INVALID, "InvalidAttributeValue"):
        other.set(RedrivePolicy=redrive_policy(dead))


def test_source_queues_are_listed_in_pages(sqs):
    dead = Queue.create(sqs)
    assert dead.call("list_dead_letter_source_queues").get("queueUrls", []) == []
    urls = sorted(Queue.create(sqs, RedrivePolicy=redrive_policy(dead)).url for _ in range(3))
    assert sorted(dead.call("list_dead_letter_source_queues")["queueUrls"]) == urls
    first = dead.call("list_dead_letter_source_queues", MaxResults=2)
    rest = dead.call("list_dead_letter_source_queues", MaxResults=2, NextToken=first["NextToken"])
    assert sorted(first["queueUrls"] + rest["queueUrls"]) == urls
    assert "NextToken" not in rest


def test_a_task_moves_messages_back_to_their_sources_as_new_ones(sqs, queue):
    dead = with_dead_letters(queue)
    other = Queue.create(sqs, queue.is_fifo, RedrivePolicy=redrive_policy(dead))
    queue.send_all(numbers(12))
    old_id = other.send("other")["MessageId"]
    # The second round shows that a message that moves again is not taken for a duplicate.
    for _ in range(2):
        fail_all(queue)
        fail_all(other)
        dead.wait_for_counts(visible=13)
        assert sqs.start_message_move_task(SourceArn=dead.arn)["TaskHandle"]
        task = wait_for_task(dead, "COMPLETED")
        assert task.pop("StartedTimestamp") > 0
        assert task == {
            "Status": "COMPLETED",
            "SourceArn": dead.arn,
            "ApproximateNumberOfMessagesMoved": 13,
            "ApproximateNumberOfMessagesToMove": 13,
        }
    assert len(sqs.list_message_move_tasks(SourceArn=dead.arn)["Results"]) == 1
    assert len(sqs.list_message_move_tasks(SourceArn=dead.arn, MaxResults=10)["Results"]) == 2

    moved = bodies(queue.consume(12))
    assert (moved if queue.is_fifo else sorted(moved, key=int)) == numbers(12)
    (message,) = other.take()
    assert message["MessageId"] != old_id
    assert message["Attributes"]["ApproximateReceiveCount"] == "1"
    dead.wait_for_counts()


def test_a_slow_task_can_be_cancelled_and_loses_nothing(sqs, standard):
    dead, target = with_dead_letters(standard), Queue.create(sqs)
    dead.send_all(numbers(200))
    slow = {"SourceArn": dead.arn, "DestinationArn": target.arn, "MaxNumberOfMessagesPerSecond": 1}
    handle = sqs.start_message_move_task(**slow)["TaskHandle"]
    assert latest_task(dead).items() >= {**slow, "Status": "RUNNING", "TaskHandle": handle}.items()
    with refused(INVALID, "AWS.SimpleQueueService.UnsupportedOperation"):
        sqs.start_message_move_task(**slow)

    eventually("a message to move", lambda: target.counts()[0])
    assert sqs.cancel_message_move_task(TaskHandle=handle)["ApproximateNumberOfMessagesMoved"] < 200
    assert "TaskHandle" not in wait_for_task(dead, "CANCELLED")
    eventually("every message", lambda: dead.counts()[0] + target.counts()[0] == 200)
    assert dead.counts()[0] > 0


def test_a_task_fails_when_its_destination_is_deleted(sqs, standard):
    dead, target = with_dead_letters(standard), Queue.create(sqs)
    dead.send_all(numbers(200))
    sqs.start_message_move_task(
        SourceArn=dead.arn, DestinationArn=target.arn, MaxNumberOfMessagesPerSecond=1
    )
    target.call("delete_queue")
    assert wait_for_task(dead, "FAILED")["FailureReason"]
    assert sum(dead.counts()) > 0


def test_a_task_that_waits_for_a_full_destination_counts_no_receives(server, sqs, standard):
    dead = with_dead_letters(standard)
    dead.send("waiting")
    standard.send("in the way")
    cli(server, "queue", "update", standard.name, "--set", "max_pending=1")
    task = sqs.start_message_move_task(SourceArn=dead.arn, DestinationArn=standard.arn)

    def refusals():
        return cli(server, "queue", "show", standard.name, "--json")["counters"]["refused"]

    eventually("two tries", lambda: refusals() >= 2)
    sqs.cancel_message_move_task(TaskHandle=task["TaskHandle"])
    wait_for_task(dead, "CANCELLED")
    assert dead.take()[0]["Attributes"]["ApproximateReceiveCount"] == "1"


def test_a_repeated_attempt_gets_what_was_left_after_a_move(fifo):
    with_dead_letters(fifo)
    fifo.send_all(numbers(3))
    fifo.take(VisibilityTimeout=0)
    first = fifo.receive(ReceiveRequestAttemptId="attempt")
    assert bodies(first) == ["1", "2"]
    assert fifo.receive(ReceiveRequestAttemptId="attempt") == first


def test_a_waiting_receive_does_not_follow_a_policy_that_was_removed(standard):
    dead = with_dead_letters(standard)
    standard.send("hello")
    (message,) = standard.take()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(standard.receive, WaitTimeSeconds=20)
        standard.wait_for_counts(in_flight=1)
        standard.set(RedrivePolicy="")
        standard.hide(message, 0)
        assert bodies(waiting.result()) == ["hello"]
    assert dead.counts() == (0, 0, 0)


def test_bad_tasks_are_refused(sqs, standard, fifo):
    dead = with_dead_letters(standard)
    absent = dead.arn.replace(dead.name, unique())
    for parameters in [
        {"SourceArn": standard.arn},
        {"SourceArn": dead.arn, "DestinationArn": fifo.arn},
        {"SourceArn": dead.arn, "MaxNumberOfMessagesPerSecond": 501},
    ]:
        with refused(INVALID):
            sqs.start_message_move_task(**parameters)
    for parameters in [{"SourceArn": absent}, {"SourceArn": dead.arn, "DestinationArn": absent}]:
        with refused(NOT_FOUND, status=404):
            sqs.start_message_move_task(**parameters)
    with pytest.raises(sqs.exceptions.ResourceNotFoundException):
        sqs.list_message_move_tasks(SourceArn=absent)
    with refused(INVALID, naming="TaskHandle"):
        sqs.cancel_message_move_task(TaskHandle="nonsense")
    assert sqs.list_message_move_tasks(SourceArn=dead.arn).get("Results", []) == []


def test_a_task_goes_on_after_a_crash_with_no_loss_and_no_duplicate():
    with Server() as server:
        sqs = connect(server.address)
        source = Queue.create(sqs, fifo=True)
        dead = with_dead_letters(source)
        dead.send_all(numbers(60))
        sqs.start_message_move_task(
            SourceArn=dead.arn, DestinationArn=source.arn, MaxNumberOfMessagesPerSecond=20
        )
        eventually("a message to move", lambda: source.counts()[0])
        server.restart()
        wait_for_task(dead, "COMPLETED")
        assert bodies(source.consume(60)) == numbers(60)
        assert source.counts() == dead.counts() == (0, 0, 0)
