"""Message groups, deduplication, and receives that are repeated."""

import hashlib
import itertools
import string

import pytest

from support import INVALID, LONG, Queue, bodies, numbers, refused, text


def test_each_group_is_delivered_in_order_with_rising_sequence_numbers(fifo):
    for start in range(0, 60, 10):
        entries = [fifo.message(str(n), f"g{n % 3}") for n in range(start, start + 10)]
        fifo.batch("send_message_batch", entries)
    messages = fifo.consume(60)
    for group in range(3):
        own = [it for it in messages if it["Attributes"]["MessageGroupId"] == f"g{group}"]
        assert bodies(own) == numbers(60)[group::3]
        sequence = [int(it["Attributes"]["SequenceNumber"]) for it in own]
        assert all(a < b for a, b in itertools.pairwise(sequence))
    fifo.wait_for_counts()


def test_a_group_in_flight_waits_and_other_groups_do_not(fifo):
    fifo.send_all(["a1", "a2"], "a")
    (first,) = fifo.take()
    fifo.send("a3", "a")
    fifo.send("b1", "b")
    assert bodies(fifo.receive(WaitTimeSeconds=20)) == ["b1"]
    fifo.delete(first)
    assert bodies(fifo.receive(WaitTimeSeconds=20)) == ["a2", "a3"]


@pytest.mark.parametrize("order", ["210", "120", "021"])
def test_the_messages_of_a_group_can_be_deleted_in_any_order(fifo, order):
    fifo.send_all(numbers(4))
    messages = fifo.receive(3)
    assert bodies(messages) == numbers(3)
    for index in order:
        assert fifo.receive() == []
        fifo.delete(messages[int(index)])
    assert bodies(fifo.receive(WaitTimeSeconds=20)) == ["3"]


def test_only_the_messages_that_were_not_deleted_come_back(fifo):
    fifo.send_all(numbers(4))
    first, second, third = fifo.receive(3)
    fifo.delete(second)
    fifo.hide(third, 0)
    assert fifo.receive() == []
    fifo.hide(first, 0)
    again = fifo.receive(WaitTimeSeconds=20)
    counts = [(it["Body"], it["Attributes"]["ApproximateReceiveCount"]) for it in again]
    assert counts == [("0", "2"), ("2", "2"), ("3", "1")]


def test_a_group_stays_locked_while_any_of_its_messages_is_in_flight(fifo):
    fifo.send_all(numbers(2))
    first, second = fifo.receive()
    fifo.hide(first, 0)
    assert fifo.receive() == []
    fifo.delete(second)
    assert bodies(fifo.take()) == ["0"]


def test_a_send_needs_a_group_and_a_deduplication_id(fifo):
    with refused("MissingParameter", naming="MessageGroupId"):
        fifo.call("send_message", MessageBody="x", MessageDeduplicationId="d")
    with refused(INVALID, naming="MessageDeduplicationId"):
        fifo.call("send_message", MessageBody="x", MessageGroupId="g")
    with refused(INVALID, naming="DelaySeconds"):
        fifo.send("x", DelaySeconds=1)
    assert fifo.counts() == (0, 0, 0)


def test_an_entry_without_a_group_fails_its_whole_batch(fifo):
    with refused(INVALID, "MissingParameter", naming="MessageGroupId"):
        fifo.batch("send_message_batch", [fifo.message("a"), {"MessageBody": "b"}])
    assert fifo.counts() == (0, 0, 0)


@pytest.mark.parametrize("name", ["MessageGroupId", "MessageDeduplicationId"])
def test_an_id_is_up_to_128_letters_digits_and_punctuation_marks(fifo, name):
    for value in ["x" * 129, "a b", "é"]:
        with refused(INVALID, naming=name):
            fifo.send("x", **{name: value})
    longest = ("{a}" + string.punctuation).ljust(128, "x")
    fifo.send("x", **{name: longest})
    assert fifo.consume(1)[0]["Attributes"][name] == longest


def test_a_duplicate_is_dropped_across_the_queue_even_after_a_delete(fifo):
    first = fifo.send("first", "a", MessageDeduplicationId="same")
    again = fifo.send("again", "b", MessageDeduplicationId="same")
    assert again["MessageId"] == first["MessageId"]
    assert again["SequenceNumber"] == first["SequenceNumber"]
    # SDKs compare this with the body that they sent.
    assert again["MD5OfMessageBody"] == hashlib.md5(b"again").hexdigest()
    assert bodies(fifo.consume(1)) == ["first"]
    fifo.send("after the delete", "a", MessageDeduplicationId="same")
    assert fifo.receive() == []


def test_a_duplicate_in_the_middle_of_a_batch_leaves_the_rest(fifo):
    entries = [fifo.message(str(n), MessageDeduplicationId=it) for n, it in enumerate("abac")]
    sent, _ = fifo.batch("send_message_batch", entries)
    assert len(sent) == 4
    assert bodies(fifo.receive()) == ["0", "1", "3"]


def test_deduplication_can_be_limited_to_the_group(sqs):
    scope = {"DeduplicationScope": "messageGroup", "FifoThroughputLimit": "perMessageGroupId"}
    queue = Queue.create(sqs, fifo=True, **scope)
    assert queue.attributes(*scope) == scope
    for body, group in [("a", "a"), ("b", "b"), ("again", "a")]:
        queue.send(body, group, MessageDeduplicationId="same")
    assert sorted(bodies(queue.consume(2))) == ["a", "b"]
    assert queue.receive() == []


def test_content_based_deduplication_hashes_the_body_alone(fifo):
    fifo.set(ContentBasedDeduplication="true")
    digest = hashlib.sha256("é".encode()).hexdigest()
    for parameters in [
        {},
        {"MessageAttributes": {"differs": text("yes")}},
        {"MessageDeduplicationId": digest},
        {"MessageDeduplicationId": "explicit"},
    ]:
        fifo.call("send_message", MessageBody="é", MessageGroupId="g", **parameters)
    ids = [message["Attributes"]["MessageDeduplicationId"] for message in fifo.receive()]
    assert ids == [digest, "explicit"]


def test_a_fifo_queue_delays_every_message(sqs):
    queue = Queue.create(sqs, fifo=True, DelaySeconds=LONG)
    queue.send_all(numbers(2))
    assert queue.receive() == []
    queue.wait_for_counts(delayed=2)
    queue.set(DelaySeconds=0)
    queue.send("behind them")
    assert queue.counts() == (0, 0, 3)


def test_a_repeated_attempt_gets_the_same_messages_and_handles(fifo):
    fifo.send_all(["a1", "a2"], "a")
    first = fifo.receive(ReceiveRequestAttemptId="attempt")
    fifo.send("b1", "b")
    assert bodies(first) == ["a1", "a2"]
    assert fifo.receive(ReceiveRequestAttemptId="attempt") == first
    assert bodies(fifo.receive(ReceiveRequestAttemptId="another")) == ["b1"]
    for message in first:
        fifo.delete(message)
    assert fifo.receive(ReceiveRequestAttemptId="attempt") == []
    fifo.wait_for_counts(in_flight=1)


def test_a_repeated_attempt_resets_the_visibility_timeout(fifo):
    fifo.send("hello")
    fifo.receive(ReceiveRequestAttemptId="attempt")
    assert bodies(fifo.receive(ReceiveRequestAttemptId="attempt", VisibilityTimeout=0)) == ["hello"]
    assert bodies(fifo.take()) == ["hello"]


def test_a_repeated_attempt_does_not_get_what_another_has_received_since(fifo):
    fifo.send("hello")
    fifo.receive(ReceiveRequestAttemptId="attempt", VisibilityTimeout=0)
    fifo.take()
    assert fifo.receive(ReceiveRequestAttemptId="attempt") == []
