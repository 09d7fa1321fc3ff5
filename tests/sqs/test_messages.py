"""Bodies, attributes, digests, limits, delays and long polling."""

import hashlib
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import INVALID, LONG, TIMEOUT, Queue, binary, bodies, numbers, refused, text

MIB = 1 << 20
AWKWARD = [
    " outer spaces ",
    "line\r\nends\rand\ttabs\n",
    "<Body>&amp;</Body></Message><![CDATA[x]]>",
    "\"quotes\" 'and' \\backslashes\\u0041",
    "a+b=c&d%20e%",
    "é 漢 😀 \x7f \x85 \u2028 \ud7ff \ue000 \ufffd \U0010ffff",
]
TYPED = {
    "plain": text("hello"),
    "Upper": text(" <a>&\r\n é "),
    "labelled": text("{}", "String.json"),
    "count": text("-12.5", "Number"),
    "price.net": text("7", "Number.eur"),
    "bytes": binary(bytes(range(256))),
    "a-b_c": binary(b"\x89PNG", "Binary.png"),
}


def md5(body):
    return hashlib.md5(body.encode()).hexdigest()


def md5_of_attributes(attributes):
    """The digest that the SQS Developer Guide defines, under "Message metadata"."""

    def sized(data):
        return len(data).to_bytes(4, "big") + data

    encoded = b""
    for name, value in sorted(attributes.items()):
        encoded += sized(name.encode()) + sized(value["DataType"].encode())
        if "StringValue" in value:
            encoded += b"\1" + sized(value["StringValue"].encode())
        else:
            encoded += b"\2" + sized(value["BinaryValue"])
    return hashlib.md5(encoded).hexdigest()


def test_a_body_arrives_unchanged_with_its_id_and_digest(queue):
    sent = {body: queue.send(body) for body in AWKWARD}
    messages = queue.take(len(sent))
    assert sorted(bodies(messages)) == sorted(AWKWARD)
    for message in messages:
        reply = sent[message["Body"]]
        assert message["MD5OfBody"] == reply["MD5OfMessageBody"] == md5(message["Body"])
        assert message["MessageId"] == reply["MessageId"] == str(uuid.UUID(reply["MessageId"]))
        assert "MD5OfMessageAttributes" not in {**message, **reply}
        assert "MessageAttributes" not in message
    assert len({message["MessageId"] for message in messages}) == len(sent)


def test_ids_differ_between_queues(sqs):
    assert len({Queue.create(sqs).send("same")["MessageId"] for _ in range(2)}) == 2


def test_characters_that_sqs_forbids_are_refused(standard):
    for character in "\x00\x08\x0b\x1f\ufffe\uffff":
        with refused("InvalidMessageContents"):
            standard.send(f"a{character}b")
        with refused("InvalidMessageContents", INVALID):
            standard.send("a", MessageAttributes={"name": text(character)})
    with refused("MissingParameter", INVALID, naming="MessageBody"):
        standard.send("")
    assert standard.counts() == (0, 0, 0)


def test_typed_attributes_arrive_unchanged_with_their_digest(queue):
    sent = queue.send("hello", MessageAttributes=TYPED)
    (message,) = queue.take()
    assert message["MessageAttributes"] == TYPED
    assert sent["MD5OfMessageAttributes"] == md5_of_attributes(TYPED)
    assert message["MD5OfMessageAttributes"] == md5_of_attributes(TYPED)


def test_a_receive_returns_and_digests_only_the_attributes_that_it_names(standard):
    standard.send("hello", MessageAttributes=TYPED)
    for asked, names in [
        ([], []),
        ([".*"], TYPED),
        (["*"], TYPED),
        (["plain", "absent"], ["plain"]),
        (["upper"], []),
        (["price.*", "bytes"], ["price.net", "bytes"]),
    ]:
        (message,) = standard.take(MessageAttributeNames=asked, VisibilityTimeout=0)
        wanted = {name: TYPED[name] for name in names}
        assert message.get("MessageAttributes", {}) == wanted
        assert message.get("MD5OfMessageAttributes") == (
            md5_of_attributes(wanted) if names else None
        )


def test_bad_attributes_are_refused(standard):
    names = ["AWS.x", "amazon.x", ".a", "a.", "a..b", "a b", "é", "n" * 257]
    values = [
        text(""),
        binary(b""),
        text("x", "Colour"),
        text("x", "string"),
        text("x", "String." + "t" * 250),
        text("twelve", "Number"),
        text("x", "Binary"),
        binary(b"x", "String"),
    ]
    for attributes in [
        *({name: text("x")} for name in names),
        *({"name": value} for value in values),
        {f"n{n}": text("x") for n in range(11)},
    ]:
        with refused(INVALID):
            standard.send("hello", MessageAttributes=attributes)
    assert standard.counts() == (0, 0, 0)


def test_system_attributes_tell_when_and_how_often(queue):
    start = int(time.time() * 1000)
    queue.send("hello")
    first = queue.take(VisibilityTimeout=0)[0]["Attributes"]
    second = queue.take(VisibilityTimeout=0)[0]["Attributes"]
    names = {"SenderId", "SentTimestamp", "ApproximateFirstReceiveTimestamp"}
    if queue.is_fifo:
        names |= {"MessageGroupId", "MessageDeduplicationId", "SequenceNumber"}
    assert first.keys() == names | {"ApproximateReceiveCount"}
    assert first["ApproximateReceiveCount"] == "1"
    assert second == first | {"ApproximateReceiveCount": "2"}
    sent, received = int(first["SentTimestamp"]), int(first["ApproximateFirstReceiveTimestamp"])
    # The server's clock is steady, so it can be a little off the system's.
    assert start - 1000 <= sent <= received <= time.time() * 1000 + 1000

    (named,) = queue.take(AttributeNames=["ApproximateReceiveCount"], VisibilityTimeout=0)
    assert named["Attributes"] == {"ApproximateReceiveCount": "3"}
    assert "Attributes" not in queue.take(AttributeNames=[])[0]


def test_a_trace_header_is_a_system_attribute(standard):
    header = "Root=1-5759e988-bd862e3fe1be46a994272793;Sampled=1"
    system = {"AWSTraceHeader": text(header)}
    sent = standard.send("hello", MessageSystemAttributes=system)
    assert sent["MD5OfMessageSystemAttributes"] == md5_of_attributes(system)
    (message,) = standard.take()
    assert message["Attributes"]["AWSTraceHeader"] == header
    assert "MessageAttributes" not in message
    with refused(INVALID, naming="SenderId"):
        standard.send("hello", MessageSystemAttributes={"SenderId": text("someone")})


def test_the_largest_message_is_one_mebibyte_of_body_and_attributes(standard):
    # Each of these bytes takes three in a form, and five in XML.
    body = "&" * MIB
    attributes = {"n": binary(b"\xff" * (MIB - len("x" + "n" + "Binary")))}
    standard.send(body)
    assert md5(standard.take()[0]["Body"]) == md5(body)
    standard.send("x", MessageAttributes=attributes)
    assert md5_of_attributes(standard.take()[0]["MessageAttributes"]) == md5_of_attributes(
        attributes
    )
    with refused(INVALID, naming=str(MIB)):
        standard.send("x" * (MIB + 1))
    with refused(INVALID, naming=str(MIB)):
        standard.send("xx", MessageAttributes=attributes)


def test_a_queue_can_lower_the_size_limit_which_counts_bytes(standard):
    standard.set(MaximumMessageSize=1024)
    standard.send("é" * 512)
    with refused(INVALID, naming="1024"):
        standard.send("é" * 512 + "x")


def test_parameters_keep_to_their_ranges(standard):
    for name, values in {
        "MaxNumberOfMessages": [0, 11],
        "WaitTimeSeconds": [-1, 21],
        "VisibilityTimeout": [-1, 43_201],
    }.items():
        for value in values:
            with refused(INVALID, naming=name):
                standard.call("receive_message", **{name: value})
    for value in [-1, 901]:
        with refused(INVALID, naming="DelaySeconds"):
            standard.send("hello", DelaySeconds=value)


def test_a_receive_returns_one_message_unless_it_asks_for_more(queue):
    assert "Messages" not in queue.call("receive_message")
    queue.send_all(numbers(3))
    assert len(queue.call("receive_message", WaitTimeSeconds=20)["Messages"]) == 1


def test_a_delayed_message_waits_and_holds_up_no_other(standard):
    start = time.monotonic()
    standard.send("much later", DelaySeconds=LONG)
    standard.send("later", DelaySeconds=1)
    assert bodies(standard.take()) == ["later"]
    assert time.monotonic() - start >= 0.99


def test_a_message_overrides_the_delay_of_its_queue(standard):
    standard.set(DelaySeconds=LONG)
    standard.send("delayed")
    standard.send("now", DelaySeconds=0)
    assert bodies(standard.receive(WaitTimeSeconds=20)) == ["now"]
    standard.wait_for_counts(in_flight=1, delayed=1)


@pytest.mark.parametrize("set_by", ["call", "queue"])
def test_a_long_poll_waits_for_its_time(standard, set_by):
    if set_by == "queue":
        standard.set(ReceiveMessageWaitTimeSeconds=1)
    start = time.monotonic()
    assert standard.receive(**({"WaitTimeSeconds": 1} if set_by == "call" else {})) == []
    assert time.monotonic() - start >= 0.99


def test_each_waiting_poll_gets_one_of_the_messages_that_arrive(queue):
    with ThreadPoolExecutor(3) as pool:
        polls = [pool.submit(queue.receive, 1, WaitTimeSeconds=20) for _ in range(3)]
        for body in numbers(3):
            queue.send(body, group=body)
        received = [body for poll in polls for body in bodies(poll.result(TIMEOUT))]
    assert sorted(received) == numbers(3)


def test_a_group_on_a_standard_queue_orders_nothing(standard):
    for body in "ab":
        standard.send(body, MessageGroupId="acme")
    messages = standard.take() + standard.take()
    assert [message["Attributes"]["MessageGroupId"] for message in messages] == ["acme"] * 2
    with refused(INVALID, naming="MessageDeduplicationId"):
        standard.send("c", MessageDeduplicationId="only-for-fifo")


def test_groups_of_a_standard_queue_take_turns(standard):
    for body in numbers(30):
        standard.send(body, MessageGroupId="{noisy}%")
    standard.send("quiet", MessageGroupId="{noisy}")
    groups = [message["Attributes"]["MessageGroupId"] for message in standard.take(2)]
    assert groups == ["{noisy}%", "{noisy}"]
