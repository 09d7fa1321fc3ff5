"""Creating, finding, changing and deleting queues."""

import json
import time

import pytest

from support import INVALID, LONG, NO_QUEUE, Queue, bodies, numbers, refused, unique

DEFAULTS = {
    "ApproximateNumberOfMessages": "0",
    "ApproximateNumberOfMessagesDelayed": "0",
    "ApproximateNumberOfMessagesNotVisible": "0",
    "DelaySeconds": "0",
    "MaximumMessageSize": "1048576",
    "MessageRetentionPeriod": "345600",
    "ReceiveMessageWaitTimeSeconds": "0",
    "VisibilityTimeout": "30",
}
FIFO_DEFAULTS = {
    "ContentBasedDeduplication": "false",
    "DeduplicationScope": "queue",
    "FifoQueue": "true",
    "FifoThroughputLimit": "perQueue",
}
RANGES = {
    "DelaySeconds": (0, 900),
    "MaximumMessageSize": (1024, 1_048_576),
    "MessageRetentionPeriod": (60, 1_209_600),
    "ReceiveMessageWaitTimeSeconds": (0, 20),
    "VisibilityTimeout": (0, 43_200),
}
UNSUPPORTED = ["AWS.SimpleQueueService.UnsupportedOperation", "InvalidAttributeName"]


@pytest.mark.parametrize("is_fifo", [False, True])
def test_a_new_queue_has_the_defaults_of_sqs(sqs, is_fifo):
    name, before = unique(is_fifo), int(time.time())
    created = sqs.create_queue(QueueName=name, Attributes={"FifoQueue": "true"} if is_fifo else {})
    queue = Queue(sqs, name)
    assert created["QueueUrl"] == queue.url
    endpoint, account, last = queue.url.rsplit("/", 2)
    assert (endpoint, len(account), last) == (sqs.meta.endpoint_url, 12, name)

    attributes = queue.attributes()
    arn = attributes.pop("QueueArn").split(":")
    assert arn[:3] + arn[4:] == ["arn", "aws", "sqs", account, name]
    assert before <= int(attributes.pop("CreatedTimestamp")) <= time.time()
    assert before <= int(attributes.pop("LastModifiedTimestamp")) <= time.time()
    assert attributes.pop("SqsManagedSseEnabled", "false") == "false"
    assert attributes == DEFAULTS | (FIFO_DEFAULTS if is_fifo else {})


def test_creating_a_queue_again_succeeds_only_with_the_same_attributes(sqs):
    queue = Queue.create(sqs, DelaySeconds=5)
    for attributes in [{}, {"DelaySeconds": "5"}, {"MaximumMessageSize": "1048576"}]:
        again = sqs.create_queue(QueueName=queue.name, Attributes=attributes)
        assert again["QueueUrl"] == queue.url
    with pytest.raises(sqs.exceptions.QueueNameExists):
        sqs.create_queue(QueueName=queue.name, Attributes={"DelaySeconds": "6"})
    assert queue.attributes("DelaySeconds") == {"DelaySeconds": "5"}


def test_a_name_is_up_to_80_letters_digits_hyphens_and_underscores(sqs):
    longest = unique().ljust(75, "x")
    for name in [f"_{unique()}", f"{unique()}-", f"0{unique().upper()}", f"{longest}xxxxx"]:
        queue = Queue.create(sqs, name=name)
        queue.send("hello")
        assert bodies(queue.take()) == ["hello"]
    assert Queue.create(sqs, fifo=True, name=f"{longest}.fifo").counts() == (0, 0, 0)


def test_bad_names_are_refused(sqs):
    for name in ["a b", "a/b", "a.b", "é", "x" * 81, unique(fifo=True)]:
        with refused(INVALID):
            sqs.create_queue(QueueName=name)
    for name in [unique(), ".fifo", "x" * 76 + ".fifo"]:
        with refused(INVALID):
            sqs.create_queue(QueueName=name, Attributes={"FifoQueue": "true"})


@pytest.mark.parametrize("name", RANGES)
def test_an_attribute_keeps_to_its_range(sqs, standard, name):
    low, high = RANGES[name]
    for value in [low, high]:
        standard.set(**{name: value})
        assert standard.attributes(name) == {name: str(value)}
    absent = unique()
    for value in [low - 1, high + 1, "ten", "1.5", "9" * 30]:
        with refused("InvalidAttributeValue", naming=name):
            standard.set(**{name: value})
        with refused("InvalidAttributeValue", naming=name):
            Queue.create(sqs, name=absent, **{name: value})
    assert standard.attributes(name) == {name: str(high)}
    with refused(NO_QUEUE):
        sqs.get_queue_url(QueueName=absent)


def test_one_bad_attribute_leaves_the_others_unchanged(standard):
    with refused("InvalidAttributeValue"):
        standard.set(DelaySeconds=7, VisibilityTimeout=-1)
    assert standard.attributes("DelaySeconds") == {"DelaySeconds": "0"}


def test_only_the_attributes_that_are_asked_for_are_returned(standard):
    assert standard.attributes("DelaySeconds", "RedrivePolicy", "Policy") == {"DelaySeconds": "0"}
    assert not standard.call("get_queue_attributes").get("Attributes")
    with refused("InvalidAttributeName", naming="Colour"):
        standard.attributes("Colour")


def test_attributes_that_cannot_be_set_are_refused(standard, fifo):
    for name in ["Colour", "QueueArn", "ApproximateNumberOfMessages", "ContentBasedDeduplication"]:
        with refused("InvalidAttributeName", naming=name):
            standard.set(**{name: "true"})
    with refused("InvalidAttributeName", "InvalidAttributeValue", naming="FifoQueue"):
        standard.set(FifoQueue="true")
    for name, value in [
        ("FifoQueue", "false"),
        ("ContentBasedDeduplication", "perhaps"),
        ("DeduplicationScope", "world"),
        ("FifoThroughputLimit", "perMessageGroupId"),
    ]:
        with refused("InvalidAttributeValue", naming=name):
            fifo.set(**{name: value})


def test_policies_and_encryption_are_refused_by_name(sqs, standard):
    policy = {"Statement": [{"Effect": "Deny", "Principal": "*", "Action": "sqs:*"}]}
    for name, value in [
        ("Policy", json.dumps(policy)),
        ("KmsMasterKeyId", "alias/aws/sqs"),
        ("SqsManagedSseEnabled", "true"),
    ]:
        with refused(*UNSUPPORTED, "InvalidAttributeValue", naming=name):
            standard.set(**{name: value})
        with refused(*UNSUPPORTED, "InvalidAttributeValue", naming=name):
            Queue.create(sqs, **{name: value})
    with refused(*UNSUPPORTED, naming="AddPermission"):
        standard.call("add_permission", Label="l", AWSAccountIds=["1" * 12], Actions=["*"])
    with refused(*UNSUPPORTED, naming="RemovePermission"):
        standard.call("remove_permission", Label="l")


def test_queues_are_listed_by_prefix_and_in_pages(sqs):
    prefix = unique()
    urls = [Queue.create(sqs, name=f"{prefix}-{n}").url for n in range(5)]
    Queue.create(sqs, name=f"{prefix.upper()}-0")
    listed = sqs.list_queues(QueueNamePrefix=prefix)
    assert sorted(listed["QueueUrls"]) == urls
    assert "NextToken" not in listed
    assert set(urls) <= set(sqs.list_queues()["QueueUrls"])
    assert "QueueUrls" not in sqs.list_queues(QueueNamePrefix=f"{prefix}-none")

    paginator = sqs.get_paginator("list_queues")
    pages = list(paginator.paginate(QueueNamePrefix=prefix, PaginationConfig={"PageSize": 2}))
    assert [len(page["QueueUrls"]) for page in pages] == [2, 2, 1]
    assert sorted(url for page in pages for url in page["QueueUrls"]) == urls
    for size in [0, 1001]:
        with refused(INVALID, naming="MaxResults"):
            sqs.list_queues(MaxResults=size)
    with refused(INVALID, naming="NextToken"):
        sqs.list_queues(MaxResults=2, NextToken="not/a+token==")


def test_tags_keep_their_text(sqs):
    tags = {"team": "a", "Team": "b", "empty": "", "a b/c=d": " é ", "default": "default"}
    name = unique()
    sqs.create_queue(QueueName=name, tags=tags)
    queue = Queue(sqs, name)
    assert queue.call("list_queue_tags")["Tags"] == tags

    queue.call("tag_queue", Tags={"team": "c", "new": "d"})
    queue.call("untag_queue", TagKeys=["Team", "never set"])
    del tags["Team"]
    assert queue.call("list_queue_tags")["Tags"] == tags | {"team": "c", "new": "d"}
    queue.call("untag_queue", TagKeys=[*tags, "new"])
    assert not queue.call("list_queue_tags").get("Tags")


def test_tags_have_limits(standard):
    for tags in [{"k" * 129: "v"}, {"k": "v" * 257}, dict.fromkeys(numbers(51), "v")]:
        with refused(INVALID):
            standard.call("tag_queue", Tags=tags)
    most = {str(n).ljust(128, "k"): "v" * 256 for n in range(50)}
    standard.call("tag_queue", Tags=most)
    assert standard.call("list_queue_tags")["Tags"] == most


def test_messages_are_counted_as_visible_in_flight_or_delayed(standard):
    standard.send_all(numbers(6))
    standard.send("later", DelaySeconds=LONG)
    first, second = standard.take(2)
    standard.wait_for_counts(visible=4, in_flight=2, delayed=1)
    standard.delete(first)
    standard.hide(second, 0)
    standard.wait_for_counts(visible=5, delayed=1)


def test_a_purge_deletes_messages_in_every_state(queue):
    queue.send_all(numbers(3))
    queue.take()
    queue.set(DelaySeconds=LONG)
    queue.send("delayed", "other")
    queue.set(DelaySeconds=0)
    queue.call("purge_queue")
    queue.wait_for_counts()
    queue.send("after")
    assert bodies(queue.take()) == ["after"]


def test_every_call_on_a_deleted_queue_says_that_it_does_not_exist(sqs, standard):
    standard.send("hello")
    handle = {"ReceiptHandle": standard.take()[0]["ReceiptHandle"]}
    standard.call("delete_queue")
    for action, parameters in {
        "send_message": {"MessageBody": "x"},
        "send_message_batch": {"Entries": [{"Id": "a", "MessageBody": "x"}]},
        "receive_message": {},
        "delete_message": handle,
        "delete_message_batch": {"Entries": [{"Id": "a", **handle}]},
        "change_message_visibility": {**handle, "VisibilityTimeout": 1},
        "get_queue_attributes": {"AttributeNames": ["All"]},
        "set_queue_attributes": {"Attributes": {"DelaySeconds": "1"}},
        "tag_queue": {"Tags": {"a": "b"}},
        "untag_queue": {"TagKeys": ["a"]},
        "list_queue_tags": {},
        "list_dead_letter_source_queues": {},
        "purge_queue": {},
        "delete_queue": {},
    }.items():
        with refused(NO_QUEUE):
            standard.call(action, **parameters)
    with pytest.raises(sqs.exceptions.QueueDoesNotExist):
        sqs.get_queue_url(QueueName=standard.name)


def test_a_queue_that_is_created_again_has_nothing_of_the_old_one(sqs):
    old = Queue.create(sqs, fifo=True, ContentBasedDeduplication="true")
    old.call("tag_queue", Tags={"a": "b"})
    old.send("old", MessageDeduplicationId="same")
    old.call("delete_queue")

    new = Queue.create(sqs, fifo=True, name=old.name)
    new.send("new", MessageDeduplicationId="same")
    assert bodies(new.take()) == ["new"]
    assert new.attributes()["ContentBasedDeduplication"] == "false"
    assert not new.call("list_queue_tags").get("Tags")
