"""The batch forms of send, delete and change visibility."""

import hashlib

import pytest

from support import INVALID, bodies, numbers, refused, text

PREFIX = "AWS.SimpleQueueService."


def failures(failed):
    return {entry["Id"]: (entry["Code"], entry["SenderFault"]) for entry in failed}


def test_each_entry_of_a_send_gets_its_own_result(queue):
    entries = [queue.message(body, MessageAttributes={"n": text(body)}) for body in numbers(10)]
    sent, failed = queue.batch("send_message_batch", entries)
    assert failed == []
    results = {result["Id"]: result for result in sent}
    for message in queue.take(10):
        result = results.pop(message["Body"])
        assert result["MessageId"] == message["MessageId"]
        assert result["MD5OfMessageBody"] == hashlib.md5(message["Body"].encode()).hexdigest()
        assert result["MD5OfMessageAttributes"] == message["MD5OfMessageAttributes"]
        assert result.get("SequenceNumber") == message["Attributes"].get("SequenceNumber")


def test_a_bad_entry_of_a_send_fails_alone(standard):
    entries = [
        {"MessageBody": "first"},
        {"MessageBody": "a\x00"},
        {"MessageBody": "late", "DelaySeconds": 901},
        {"MessageBody": "last"},
    ]
    sent, failed = standard.batch("send_message_batch", entries)
    assert sorted(result["Id"] for result in sent) == ["0", "3"]
    assert failures(failed) == {"1": ("InvalidMessageContents", True), "2": (INVALID, True)}
    assert sorted(bodies(standard.take(2))) == ["first", "last"]
    assert standard.counts() == (0, 2, 0)


def test_the_messages_of_a_batch_share_one_mebibyte(standard):
    half = {"MessageBody": "x" * (1 << 19)}
    with refused(f"{PREFIX}BatchRequestTooLong"):
        standard.batch("send_message_batch", [half, half, {"MessageBody": "x"}])
    assert standard.batch("send_message_batch", [half, half])[1] == []
    standard.wait_for_counts(visible=2)


def test_a_bad_handle_in_a_delete_fails_alone(queue):
    queue.send_all(numbers(2))
    first, second = (message["ReceiptHandle"] for message in queue.take(2))
    entries = [{"ReceiptHandle": handle} for handle in [second, "nonsense", first]]
    deleted, failed = queue.batch("delete_message_batch", entries)
    assert sorted(result["Id"] for result in deleted) == ["0", "2"]
    assert failures(failed) == {"1": ("ReceiptHandleIsInvalid", True)}
    queue.wait_for_counts()


def test_each_entry_of_a_visibility_change_has_its_own_timeout(standard):
    standard.send_all(numbers(3))
    messages = standard.take(3)
    handles = [message["ReceiptHandle"] for message in messages] + ["nonsense"]
    entries = [
        {"ReceiptHandle": handle, "VisibilityTimeout": seconds}
        for handle, seconds in zip(handles, [0, 1000, 43_201, 0], strict=True)
    ]
    changed, failed = standard.batch("change_message_visibility_batch", entries)
    assert sorted(result["Id"] for result in changed) == ["0", "1"]
    assert failures(failed) == {"2": (INVALID, True), "3": ("ReceiptHandleIsInvalid", True)}
    assert bodies(standard.receive(WaitTimeSeconds=20)) == bodies(messages[:1])


@pytest.mark.parametrize(
    "action", ["send_message_batch", "delete_message_batch", "change_message_visibility_batch"]
)
def test_a_malformed_batch_is_refused_whole(standard, action):
    standard.send("hello")
    handle = {"ReceiptHandle": standard.take()[0]["ReceiptHandle"]}
    entry = {
        "send_message_batch": {"MessageBody": "x"},
        "delete_message_batch": handle,
        "change_message_visibility_batch": {**handle, "VisibilityTimeout": 0},
    }[action]
    for ids, code in [
        ([], "EmptyBatchRequest"),
        (numbers(11), "TooManyEntriesInBatchRequest"),
        (["a", "b", "a"], "BatchEntryIdsNotDistinct"),
        (["a", "b:c"], "InvalidBatchEntryId"),
        (["a", "b" * 81], "InvalidBatchEntryId"),
    ]:
        with refused(PREFIX + code):
            standard.call(action, Entries=[{"Id": name, **entry} for name in ids])
    assert standard.counts() == (0, 1, 0)
