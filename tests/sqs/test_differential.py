"""The same random calls go to Keylane and to moto, and must get the same replies.

Where the two differ, AWS's documentation decides. Every accepted difference is listed here.
SQS_TEST_SEEDS sets how many series of calls are made in each protocol.

The calls stay out of these situations, which the other test files cover:

- ReceiveRequestAttemptId, DeduplicationScope, RedriveAllowPolicy and move tasks. Moto lacks them.
- A handle of a message that was received again. The reference for DeleteMessage says that the
  message "might not be deleted". Moto deletes it, and Keylane leaves it to its new receiver.
- A change of visibility after the timeout. The reference says that it "might result in an error",
  and has MessageNotInflight for it, which moto never returns.
- A FIFO queue's dead letters. The Developer Guide has their deduplication id replaced by their
  message id, and moto keeps it.
- Policies and encryption, which Keylane refuses by name, and moto stores without applying.

In these, the documentation sides with moto or with neither, and Keylane differs by design:

- SQS refuses a second purge, and a deleted queue's name, for 60 seconds, since the first call can
  take that long. Keylane has no such wait, so moto's wait between purges is turned off.
- SqsManagedSseEnabled is true on a new SQS queue. Keylane does not encrypt its files.

One call goes only to Keylane: a repeat of a message that was deleted. The reference for SendMessage
says that SQS tracks a deduplication id "even after the message is received and deleted". Moto does
not.

The status of ReceiptHandleIsInvalid is not compared. It is 404 in AWS's model, and 400 in moto.

A duplicate's MessageId is not compared: Keylane returns the first message's, and moto a new one.
"""

import logging
import os

import pytest
from moto.moto_server.threaded_moto_server import ThreadedMotoServer

from comparison import Comparison, Side
from random_calls import RandomCalls
from support import INVALID, Queue, connect, numbers, text

SEEDS = int(os.environ.get("SQS_TEST_SEEDS", "1"))
STEPS = 250
PREFIX = "AWS.SimpleQueueService."

IGNORED_FIELDS = {
    "SqsManagedSseEnabled": "see above",
    "SequenceNumber": "every FIFO message has one, but moto needs an explicit deduplication id",
    "DeadLetterQueueSourceArn": "it is a system attribute in the service model, but not in moto",
    "MD5OfMessageSystemAttributes": "it is part of SendMessageResult, but not in moto",
}


def send(**attributes):
    return "send_message", {"MessageBody": "x", "MessageAttributes": attributes}


def delete_batch(ids):
    entries = [{"Id": it, "ReceiptHandle": f"h{n}"} for n, it in enumerate(ids)]
    return "delete_message_batch", {"Entries": entries}


def set_attribute(name, value):
    return "set_queue_attributes", {"Attributes": {name: value}}


# Calls that moto accepts, and that the documentation forbids by the rule named here. They go only
# to Keylane, since they would change moto's queues.
REFUSALS = {
    "SendMessage allows only the characters of XML": (
        "send_message",
        {"MessageBody": "\x01"},
        "InvalidMessageContents",
    ),
    "DelaySeconds is 0 to 900": ("send_message", {"MessageBody": "x", "DelaySeconds": -1}, INVALID),
    "MessageDeduplicationId applies only to FIFO queues": (
        "send_message",
        {"MessageBody": "x", "MessageDeduplicationId": "d"},
        INVALID,
    ),
    "a message has up to 10 attributes": (
        *send(**{f"n{n}": text("x") for n in range(11)}),
        INVALID,
    ),
    "an attribute's name must not start with AWS.": (*send(**{"AWS.x": text("x")}), INVALID),
    "an attribute's name must not have periods in a row": (*send(**{"a..b": text("x")}), INVALID),
    "an attribute's value must not be empty": (*send(a=text("")), INVALID),
    "a Number attribute holds a number": (*send(a=text("x", "Number")), INVALID),
    "a visibility timeout is at least 0": ("receive_message", {"VisibilityTimeout": -1}, INVALID),
    "DeleteMessageBatch takes up to 10 entries": (
        *delete_batch(numbers(11)),
        f"{PREFIX}TooManyEntriesInBatchRequest",
    ),
    "the ids of a batch are distinct": (
        *delete_batch("aa"),
        f"{PREFIX}BatchEntryIdsNotDistinct",
    ),
    "ChangeMessageVisibilityBatch needs an entry": (
        "change_message_visibility_batch",
        {"Entries": []},
        f"{PREFIX}EmptyBatchRequest",
    ),
    "a queue's DelaySeconds is 0 to 900": (
        *set_attribute("DelaySeconds", "901"),
        "InvalidAttributeValue",
    ),
    "SetQueueAttributes knows only the listed names": (
        *set_attribute("Colour", "red"),
        "InvalidAttributeName",
    ),
}


@pytest.fixture(scope="module")
def moto():
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOTO_SQS_ENFORCE_STRICT_QUEUE_PURGE_BEHAVIOUR", "false")
        server.start()
        yield connect("{}:{}".format(*server.get_host_and_port()))
        server.stop()


def compare(sqs, moto, seed):
    sides = Side(sqs, IGNORED_FIELDS), Side(moto, IGNORED_FIELDS)
    RandomCalls(Comparison(*sides), seed, list(REFUSALS.values())).run(STEPS)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_calls_get_the_same_replies(sqs, moto, seed):
    compare(sqs, moto, f"{sqs.meta.service_model.protocol} {seed}")


def test_moto_accepts_every_call_that_is_kept_from_it(moto):
    side = Side(moto, IGNORED_FIELDS)
    for rule, (action, parameters, _) in REFUSALS.items():
        reply = side.call(action, {"QueueUrl": Queue.create(moto).name, **parameters}, {None: "m"})
        assert "Error" not in reply, rule


def reverse_messages(parsed, **_):
    parsed.get("Messages", []).reverse()


def lose_a_message(parsed, **_):
    if len(parsed.get("Messages", [])) > 1:
        parsed["Messages"].pop()


def spoil_a_digest(parsed, **_):
    for message in parsed.get("Messages", []):
        message["MD5OfBody"] = message["MD5OfBody"][::-1]


@pytest.mark.parametrize("fault", [reverse_messages, lose_a_message, spoil_a_digest])
def test_the_comparison_notices_a_fault(server, moto, fault):
    faulty = connect(server.address)
    faulty.meta.events.register("after-call.sqs.ReceiveMessage", fault)
    with pytest.raises(AssertionError, match=r"^receive_message"):
        compare(faulty, moto, "json 0")
