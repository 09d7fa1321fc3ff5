"""An SQS queue is a Keylane queue: the SDK and the operators' commands work on it."""

import base64
import hashlib
import json

import keylane
import pytest
from botocore.exceptions import ClientError

from support import LONG, Queue, bodies, cli, connect, numbers, refused, text, unique


def push(server, queue, key, payload, **options):
    with keylane.Client(server.address).producer(queue) as producer:
        producer.send(key, payload, **options)


def work_off(server, queue):
    lines = cli(server, "work", queue.name, "--until-empty").splitlines()
    return [json.loads(line) for line in lines]


def test_a_worker_gets_the_group_as_key_and_string_attributes_as_headers(server, fifo):
    fifo.send("é", "acme", MessageAttributes={"colour": text("red")})
    (event,) = work_off(server, fifo)
    assert (event["key"], event["payload"], event["headers"]["colour"]) == ("acme", "é", "red")
    assert fifo.receive() == []


def test_a_worker_gets_the_messages_of_a_standard_queue(server, standard):
    standard.send_all(numbers(3))
    assert sorted(event["payload"] for event in work_off(server, standard)) == numbers(3)


def test_a_pushed_event_is_received_with_its_key_and_headers(server, sqs):
    name = unique()
    for body in numbers(2):
        push(server, name, "acme", body, headers={"colour": "red"})
    queue = Queue(sqs, name)
    (first,) = queue.take(VisibilityTimeout=LONG)
    assert (first["Body"], first["MessageAttributes"]) == ("0", {"colour": text("red")})
    assert first["Attributes"]["MessageGroupId"] == "acme"
    assert queue.receive() == []
    queue.delete(first)
    assert bodies(queue.consume(1)) == ["1"]


def test_a_pushed_event_that_sqs_could_not_hold_spoils_no_reply(server, fifo):
    key = "a key <é> " + "k" * 900
    for payload in [b"\xff\x00", b"\x01", b"", b"plain"]:
        push(server, fifo.name, key, payload, headers={"odd name<": "\x01"})
    messages = fifo.consume(4)
    assert messages[3]["Body"] == "plain"
    assert base64.b64decode(messages[0]["Body"]) == b"\xff\x00"
    attributes = messages[0]["MessageAttributes"]
    assert attributes["keylane.encoding"] == text("base64")
    assert json.loads(attributes["keylane.headers"]["StringValue"]) == {"odd name<": "\x01"}
    for message in messages:
        assert message["MD5OfBody"] == hashlib.md5(message["Body"].encode()).hexdigest()
    assert len(set(bodies(messages))) == 4
    fifo.wait_for_counts()


def test_a_worker_waits_for_a_key_that_is_in_flight(server, fifo):
    fifo.send_all(["a1", "a2"], "a")
    (held,) = fifo.take()
    fifo.send("b1", "b")
    stop, handled = keylane.Stop(), []

    def handle(event):
        handled.append(event.payload)
        if event.key == "b":
            handled.append("deleting")
            fifo.delete(held)
        else:
            stop.drain()

    keylane.Client(server.address).worker(fifo.name, stop=stop).run(handle)
    assert handled == [b"b1", "deleting", b"a2"]


def test_an_operator_sees_the_queue_its_keys_and_its_messages(server, fifo):
    fifo.send_all(numbers(3), "acme")
    fifo.take()
    assert fifo.name in [it["name"] for it in cli(server, "queue", "list", "--json")]
    assert cli(server, "queue", "show", fifo.name, "--json")["pending"] == 3
    assert [it["payload"] for it in cli(server, "peek", fifo.name, "--json")] == numbers(3)
    assert [it["key"] for it in cli(server, "key", "list", fifo.name, "--json")] == ["acme"]
    shown = cli(server, "key", "show", fifo.name, "acme", "--json")
    assert shown["status"] not in ("ready", "no-worker", "empty"), shown["explanation"]


def test_an_operator_can_pause_and_resume_deliveries(server, queue):
    cli(server, "queue", "pause", queue.name)
    queue.send("hello")
    assert queue.receive() == []
    cli(server, "queue", "resume", queue.name)
    assert bodies(queue.take()) == ["hello"]


def test_an_operator_can_skip_and_redrive_a_message_in_flight(server, fifo):
    fifo.send_all(["stuck", "behind"])
    fifo.take()
    cli(server, "key", "skip", fifo.name, "g", "--yes")
    assert bodies(fifo.consume(1)) == ["behind"]
    cli(server, "dead", "redrive", fifo.name, "--all")
    assert bodies(fifo.consume(1)) == ["stuck"]


def test_an_operator_can_purge_and_ban_a_group(server, fifo):
    fifo.send_all(numbers(2))
    fifo.take()
    cli(server, "key", "purge", fifo.name, "g", "--yes")
    cli(server, "key", "ban", fifo.name, "g")
    with pytest.raises(ClientError, match="banned"):
        fifo.send("refused")
    cli(server, "key", "unban", fifo.name, "g")
    fifo.send("after")
    assert bodies(fifo.take()) == ["after"]


def test_a_full_queue_refuses_with_an_error_that_sdks_retry(server, fifo):
    cli(server, "queue", "update", fifo.name, "--set", "max_pending=2")
    fifo.send_all(numbers(2))
    with refused("RequestThrottled", naming="max_pending", status=403):
        fifo.send("refused")
    with refused("RequestThrottled", naming="max_pending", status=403):
        fifo.batch("send_message_batch", [fifo.message("refused")])


@pytest.mark.parametrize("mode", ["legacy", "standard"])
def test_boto3_retries_a_send_until_the_queue_has_room(server, standard, mode):
    cli(server, "queue", "update", standard.name, "--set", "max_pending=1")
    standard.send("first")
    protocol, consumed = standard.sqs.meta.service_model.protocol, []
    sqs = connect(server.address, protocol, retries={"mode": mode})

    def make_room(**_):
        if not consumed:
            consumed.extend(standard.consume(1))

    sqs.meta.events.register("response-received.sqs.SendMessage", make_room)
    reply = sqs.send_message(QueueUrl=standard.url, MessageBody="second")
    assert reply["ResponseMetadata"]["RetryAttempts"] == 1
    assert bodies(consumed + standard.take()) == ["first", "second"]


def test_a_full_group_fails_only_its_entries_of_a_batch(server, fifo):
    cli(server, "queue", "update", fifo.name, "--set", "max_pending_per_key=2")
    entries = [fifo.message(body) for body in numbers(3)]
    _, (failed,) = fifo.batch("send_message_batch", entries)
    assert (failed["Id"], failed["Code"], failed["SenderFault"]) == ("2", "RequestThrottled", False)
    assert bodies(fifo.consume(2)) == numbers(2)
    assert fifo.batch("send_message_batch", entries)[1] == []
    assert bodies(fifo.receive()) == ["2"]


def test_a_message_is_gone_after_the_retention_period(server, queue):
    queue.set(MessageRetentionPeriod=60)
    assert cli(server, "queue", "show", queue.name, "--json")["settings"]["retention"] == "1m"
    queue.send_all(["received", "never received"])
    queue.take(VisibilityTimeout=0)
    # SQS allows no less than a minute.
    cli(server, "queue", "update", queue.name, "--set", "retention=100ms")
    queue.wait_for_counts()
    assert queue.receive() == []


def test_a_queue_with_several_shards_keeps_each_group_in_order(server, sqs):
    name = unique(fifo=True)
    cli(server, "queue", "create", name, "--set", "shards=4")
    queue = Queue(sqs, name)
    assert queue.attributes()["DeduplicationScope"] == "messageGroup"
    with refused("InvalidAttributeValue", naming="DeduplicationScope"):
        queue.set(DeduplicationScope="queue")

    for body in [*numbers(5), "0"]:
        entries = [queue.message(body, group, MessageDeduplicationId=body) for group in numbers(10)]
        assert queue.batch("send_message_batch", entries)[1] == []
    queue.wait_for_counts(visible=50)
    messages = queue.consume(50)
    for group in numbers(10):
        own = [it for it in messages if it["Attributes"]["MessageGroupId"] == group]
        assert bodies(own) == numbers(5)
    assert len({message["MessageId"] for message in messages}) == 50
    queue.wait_for_counts()


def test_a_short_poll_and_a_repeated_attempt_look_at_every_shard(server, sqs):
    name = unique(fifo=True)
    cli(server, "queue", "create", name, "--set", "shards=4")
    queue = Queue(sqs, name)
    for group in numbers(8):
        queue.send(group, group)
        first = queue.receive(ReceiveRequestAttemptId=group, VisibilityTimeout=LONG)
        assert bodies(first) == [group]
        assert queue.receive(ReceiveRequestAttemptId=group, VisibilityTimeout=LONG) == first
