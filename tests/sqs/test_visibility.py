"""Visibility timeouts and receipt handles."""

import contextlib
import time

from botocore.exceptions import ClientError

from support import INVALID, LONG, NOT_IN_FLIGHT, Queue, bodies, cli, eventually, numbers, refused


def test_a_message_comes_back_after_the_timeout_of_its_receive(queue):
    queue.send("hello")
    start = time.monotonic()
    (first,) = queue.take(VisibilityTimeout=1)
    (second,) = queue.receive(WaitTimeSeconds=20)
    assert time.monotonic() - start >= 0.99
    assert second["MessageId"] == first["MessageId"]
    assert second["ReceiptHandle"] != first["ReceiptHandle"]
    # The second receive named no timeout, so the queue's applies again.
    assert queue.receive() == []
    assert queue.counts() == (0, 1, 0)


def test_a_queue_gives_its_timeout_to_later_receives(queue):
    queue.send("hello")
    queue.set(VisibilityTimeout=0)
    assert bodies(queue.take() + queue.take()) == ["hello", "hello"]


def test_a_timeout_can_be_shortened(queue):
    queue.send("hello")
    (message,) = queue.take()
    start = time.monotonic()
    queue.hide(message, 1)
    assert bodies(queue.receive(WaitTimeSeconds=20)) == ["hello"]
    assert time.monotonic() - start >= 0.99


def test_a_timeout_can_be_extended(standard):
    def extend():
        # On a stalled machine the second is over too soon, and the message comes again.
        (message,) = standard.take(VisibilityTimeout=1)
        with contextlib.suppress(ClientError):
            standard.hide(message, LONG)
            return True

    standard.send("hello")
    eventually("an extension that is in time", extend)
    assert standard.receive(WaitTimeSeconds=2) == []


def test_a_message_stays_hidden_for_twelve_hours_at_most(standard):
    standard.send("hello")
    (message,) = standard.take()
    standard.hide(message, 43_000)
    for seconds in [-1, 43_201]:
        with refused(INVALID, naming="VisibilityTimeout"):
            standard.hide(message, seconds)
    # The twelve hours count from the receive.
    assert standard.receive(WaitTimeSeconds=1) == []
    with refused(INVALID, naming="VisibilityTimeout"):
        standard.hide(message, 43_200)


def test_a_late_delete_counts_if_nobody_has_received_the_message_since(queue):
    queue.send("late")
    (message,) = queue.take(VisibilityTimeout=0)
    queue.wait_for_counts(visible=1)
    queue.delete(message)
    assert queue.receive() == []
    queue.wait_for_counts()


def test_a_late_change_can_release_a_message_but_not_hide_it_again(queue):
    queue.send("late")
    (message,) = queue.take(VisibilityTimeout=0)
    queue.wait_for_counts(visible=1)
    with refused(NOT_IN_FLIGHT):
        queue.hide(message, LONG)
    queue.hide(message, 0)
    assert bodies(queue.take()) == ["late"]


def test_an_old_handle_does_nothing_to_a_message_that_was_received_again(queue):
    queue.send("hello")
    (old,) = queue.take(VisibilityTimeout=0)
    (new,) = queue.take()
    with refused(INVALID, naming="has expired"):
        queue.hide(old, 0)
    # SQS reports success on a standard queue, and an expired handle on a FIFO queue.
    with refused(INVALID, naming="has expired") if queue.is_fifo else contextlib.nullcontext():
        queue.delete(old)
    _, failed = queue.batch("delete_message_batch", [{"ReceiptHandle": old["ReceiptHandle"]}])
    assert [it["Code"] for it in failed] == (["ReceiptHandleIsInvalid"] if queue.is_fifo else [])
    assert queue.counts() == (0, 1, 0)
    queue.delete(new)
    queue.wait_for_counts()


def test_a_delete_can_be_repeated_and_deletes_nothing_else(queue):
    queue.send_all(["first", "second"])
    (first,) = queue.take()
    queue.delete(first)
    queue.take()
    queue.delete(first)
    with refused(NOT_IN_FLIGHT, INVALID):
        queue.hide(first, 0)
    assert queue.counts() == (0, 1, 0)


def test_a_handle_that_the_queue_did_not_give_out_is_refused(sqs, standard):
    other = Queue.create(sqs)
    for queue in [standard, other]:
        queue.send("hello")
    handle, foreign = (queue.take()[0]["ReceiptHandle"] for queue in [standard, other])
    for bad in ["nonsense", "é<&>", handle[: len(handle) // 2], handle * 30, foreign]:
        with refused("ReceiptHandleIsInvalid", status=404):
            standard.delete({"ReceiptHandle": bad})
        with refused("ReceiptHandleIsInvalid", status=404):
            standard.hide({"ReceiptHandle": bad}, 0)
    assert standard.counts() == other.counts() == (0, 1, 0)


def test_a_handle_from_a_deleted_queue_does_nothing_to_its_successor(sqs, queue):
    queue.send("old")
    (old,) = queue.take()
    queue.call("delete_queue")
    successor = Queue.create(sqs, queue.is_fifo, queue.name)
    successor.send("new")
    successor.take()
    with contextlib.suppress(ClientError):
        successor.delete(old)
    assert successor.counts() == (0, 1, 0)


def test_the_retry_limits_of_workers_neither_hold_nor_drop_a_message(server, queue):
    settings = ["max_attempts=1", "on_exhausted=skip", "on_loss=drop", "handler_timeout=1s"]
    cli(server, "queue", "update", queue.name, *(f"--set={it}" for it in settings))
    queue.send("stubborn")
    for count in range(1, 16):
        (message,) = queue.take(VisibilityTimeout=LONG if count % 2 else 0)
        assert message["Attributes"]["ApproximateReceiveCount"] == str(count)
        if count % 2:
            queue.hide(message, 0)
    assert cli(server, "queue", "show", queue.name, "--json")["dead"] == 0


def test_many_messages_can_be_in_flight_at_once(standard):
    standard.send_all(numbers(300))
    assert sorted(bodies(standard.take(300)), key=int) == numbers(300)
    assert standard.receive() == []
