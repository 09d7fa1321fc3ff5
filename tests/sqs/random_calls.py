"""A seeded series of calls. `test_differential.py` says which situations it stays out of."""

import itertools
import json
import random
from dataclasses import dataclass, field

from support import LONG, binary, numbers, text, unique

CHARACTERS = "ab <>&\"'+%=\\\t\r\né漢😀"
# With no more than a reply can hold, a FIFO queue has no choice in which messages it returns.
MOST_IN_FIFO = 10


@dataclass
class QueueState:
    name: str
    by_content: bool = False
    stored: int = 0
    # The labels of messages whose latest handle is good, and whether each is in flight.
    received: dict = field(default_factory=dict)
    # Messages that were sent to a FIFO queue since its last delete, and before that.
    recent: list = field(default_factory=list)
    earlier: list = field(default_factory=list)

    @property
    def is_fifo(self):
        return self.name.endswith(".fifo")


class RandomCalls:
    """`refusals` are bad calls that go only to our side, with the code that each must get."""

    def __init__(self, comparison, seed, refusals):
        self.both, self.random, self.refusals = comparison, random.Random(seed), refusals
        self.prefix, self.counter, self.groups = unique(), itertools.count(), {}
        self.dead, self.standard = self.create("dead"), self.create("standard")
        self.fifo = self.create("ids.fifo", FifoQueue="true")
        content = self.create("content.fifo", FifoQueue="true", ContentBasedDeduplication="true")
        content.by_content = True
        self.queues = [self.dead, self.standard, self.standard, self.fifo, self.fifo, content]
        self.redrive(self.standard)

    def run(self, steps):
        weights = {
            self.send: 5,
            self.send_batch: 3,
            self.repeat_deleted: 1,
            self.receive: 6,
            self.delete: 4,
            self.change_visibility: 5,
            self.read_attributes: 2,
            self.set_attribute: 1,
            self.redrive: 0.3,
            self.tag: 1,
            self.purge: 0.3,
            self.create_or_delete: 1,
            self.bad_call: 2,
            self.refusal: 2,
        }
        for step in self.random.choices(list(weights), list(weights.values()), k=steps):
            step(self.random.choice(self.queues))
        for queue in self.queues:
            self.receive(queue)

    def call(self, queue, action, labels=None, **parameters):
        return self.both.call(action, {"QueueUrl": queue.name, **parameters}, labels)

    def create(self, suffix, **attributes):
        name = f"{self.prefix}-{suffix}"
        self.both.call("create_queue", {"QueueName": name, "Attributes": attributes})
        return QueueState(name)

    def some(self, items, most):
        items = list(items)
        return self.random.sample(items, self.random.randint(0, min(most, len(items))))

    def text(self):
        return "".join(self.random.choices(CHARACTERS, k=self.random.randint(1, 12)))

    def message(self, queue):
        """Returns a label, and the parameters of a send."""
        label = f"m{next(self.counter)}"
        values = {
            "a.text": text(self.text()),
            "a.number": text(str(self.random.randint(1, 999)), "Number"),
            "Label": text(self.text(), "String.custom"),
            "bytes": binary(self.random.randbytes(5)),
        }
        message = {"MessageBody": label + self.text()}
        if attributes := dict(self.some(values.items(), 4)):
            message["MessageAttributes"] = attributes
        if not queue.is_fifo:
            if self.random.random() < 0.2:
                message["DelaySeconds"] = self.random.choice([0, LONG])
            if self.random.random() < 0.2:
                message["MessageGroupId"] = "tenant"
            return label, message

        self.groups[label] = message["MessageGroupId"] = self.random.choice("abc")
        if not queue.by_content:
            message["MessageDeduplicationId"] = label
        if queue.recent and self.random.random() < 0.25:
            same = "MessageBody" if queue.by_content else "MessageDeduplicationId"
            message[same] = self.random.choice(queue.recent)[same]
        else:
            queue.recent.append(message)
            queue.stored += 1
        return label, message

    def send(self, queue):
        if queue.stored < MOST_IN_FIFO:
            label, message = self.message(queue)
            if self.random.random() < 0.2:
                trace = text("Root=1-5759e988-bd862e3fe1be46a994272793")
                message = {**message, "MessageSystemAttributes": {"AWSTraceHeader": trace}}
            self.call(queue, "send_message", {None: label}, **message)

    def send_batch(self, queue):
        count = self.random.randint(0, MOST_IN_FIFO - queue.stored)
        entries = [{"Id": it, **message} for it, message in map(self.message, [queue] * count)]
        labels = {entry["Id"]: entry["Id"] for entry in entries}
        self.call(queue, "send_message_batch", labels, Entries=entries)

    def repeat_deleted(self, queue):
        """Goes only to our side, which must accept it and store nothing."""
        if queue.earlier:
            parameters = {"QueueUrl": queue.name, **self.random.choice(queue.earlier)}
            assert "Error" not in self.both.ours.call("send_message", parameters, {None: "repeat"})

    def receive(self, queue):
        system = ["All", "All", "ApproximateReceiveCount", "MessageGroupId", "SentTimestamp"]
        parameters = {
            "QueueUrl": queue.name,
            "MaxNumberOfMessages": 10,
            "VisibilityTimeout": LONG,
            "AttributeNames": self.some(system, 2),
            "MessageAttributeNames": self.some(["All", ".*", "a.*", "bytes", "label"], 2),
        }
        labels = self.both.receive_all(parameters, lambda label: self.groups.get(label, label))
        queue.received = {it: True for it, in_flight in queue.received.items() if in_flight}
        queue.received.update(dict.fromkeys(labels, True))

    def settle(self, queue, action, entries):
        if len(entries) == 1:
            self.call(queue, action, **entries[0])
        elif entries:
            entries = [{"Id": str(n), **entry} for n, entry in enumerate(entries)]
            self.call(queue, f"{action}_batch", Entries=entries)

    def delete(self, queue):
        labels = self.some(queue.received, 6)
        handles = labels + self.some(["nonsense"], 1)
        self.settle(queue, "delete_message", [{"ReceiptHandle": it} for it in handles])
        for label in labels:
            del queue.received[label]
            if queue.is_fifo:
                queue.stored -= 1
                queue.earlier, queue.recent = queue.earlier + queue.recent, []

    def change_visibility(self, queue):
        entries = []
        for label in self.some((it for it, in_flight in queue.received.items() if in_flight), 10):
            seconds = self.random.choice([0, 0, 0, LONG])
            entries.append({"ReceiptHandle": label, "VisibilityTimeout": seconds})
            queue.received[label] = seconds > 0
        self.settle(queue, "change_message_visibility", entries)

    def read_attributes(self, queue):
        names = ["All", "All", "All", "DelaySeconds", "RedrivePolicy", "QueueArn"]
        self.call(queue, "get_queue_attributes", AttributeNames=self.some(names, 2))
        self.call(queue, "list_dead_letter_source_queues")

    def set_attribute(self, queue):
        attributes = {
            "VisibilityTimeout": self.random.randint(0, 43_200),
            "MessageRetentionPeriod": self.random.randint(LONG, 1_209_600),
            "MaximumMessageSize": self.random.randint(1024, 1 << 20),
            "DelaySeconds": 0 if queue.is_fifo else self.random.choice([0, 0, LONG]),
        }
        name, value = self.random.choice(list(attributes.items()))
        self.call(queue, "set_queue_attributes", Attributes={name: str(value)})

    def redrive(self, _queue):
        receives = self.random.randint(1, 2)
        policy = {"deadLetterTargetArn": f"ARN:{self.dead.name}", "maxReceiveCount": receives}
        value = json.dumps(policy) if self.random.random() < 0.9 else ""
        self.call(self.standard, "set_queue_attributes", Attributes={"RedrivePolicy": value})

    def tag(self, queue):
        key = self.random.choice(["team", "Team", "a b"])
        if self.random.random() < 0.6:
            self.call(queue, "tag_queue", Tags={key: self.random.choice(["x", "é", "default"])})
        else:
            self.call(queue, "untag_queue", TagKeys=[key])
        self.call(queue, "list_queue_tags")

    def purge(self, queue):
        self.call(queue, "purge_queue")
        queue.stored, queue.received, queue.recent, queue.earlier = 0, {}, [], []

    def create_or_delete(self, _queue):
        name = f"{self.prefix}-spare"
        if self.random.random() < 0.7:
            self.create("spare", DelaySeconds=self.random.choice("01"))
        else:
            self.call(QueueState(name), "delete_queue")
        self.both.call("get_queue_url", {"QueueName": name})
        self.both.call("list_queues", {"QueueNamePrefix": self.random.choice([self.prefix, name])})

    def bad_call(self, queue):
        message = {"MessageBody": "x"}
        if queue.is_fifo:
            message |= {"MessageGroupId": "g", "MessageDeduplicationId": "bad"}
        calls = [
            ("send_message", {**message, "DelaySeconds": 901}),
            ("send_message", {**message, "MessageAttributes": {"a": text("x", "Colour")}}),
            ("send_message_batch", {"Entries": [{"Id": it, **message} for it in numbers(11)]}),
            ("send_message_batch", {"Entries": [{"Id": "same", **message}] * 2}),
            ("send_message_batch", {"Entries": [{"Id": "a b", **message}]}),
            ("receive_message", {"MaxNumberOfMessages": self.random.choice([0, 11])}),
            ("receive_message", {"WaitTimeSeconds": self.random.choice([-1, 21])}),
            ("receive_message", {"VisibilityTimeout": 43_201}),
            ("change_message_visibility", {"ReceiptHandle": "nonsense", "VisibilityTimeout": 0}),
            ("delete_message_batch", {"Entries": []}),
            ("get_queue_attributes", {"AttributeNames": ["Colour"]}),
            ("tag_queue", {"Tags": dict.fromkeys(numbers(51), "x")}),
        ]
        if queue is self.fifo:
            calls.append(("send_message", {"MessageBody": "x", "MessageGroupId": "g"}))
            calls.append(("send_message", {"MessageBody": "x", "MessageDeduplicationId": "d"}))
        action, parameters = self.random.choice(calls)
        assert "Error" in self.call(queue, action, **parameters)

    def refusal(self, _queue):
        action, parameters, code = self.random.choice(self.refusals)
        reply = self.both.ours.call(action, {"QueueUrl": self.standard.name, **parameters})
        assert reply == {"Error": code, "Status": 400}, (action, parameters)
