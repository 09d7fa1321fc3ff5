"""Sends one call to two servers, and compares their replies without what each may choose freely.

In a call and in a reply, a queue's URL and ARN are written as its name and `ARN:name`. A message's
id and latest receipt handle are written as the label that its sender gave it.
"""

import json

from botocore.exceptions import ClientError

from support import Queue

# Only the presence of these is compared.
OPAQUE = {
    "ApproximateFirstReceiveTimestamp",
    "CreatedTimestamp",
    "LastModifiedTimestamp",
    "ReceiptHandle",
    "SenderId",
    "SentTimestamp",
}


class Side:
    """One server. `ignored` names fields to drop from its replies."""

    def __init__(self, sqs, ignored):
        self.sqs, self.ignored = sqs, ignored
        self.labels, self.handles = {}, {}
        probe = Queue.create(sqs)
        self.url, self.arn = (it.removesuffix(probe.name) for it in [probe.url, probe.arn])

    def call(self, action, parameters, labels=None):
        """`labels` has the label of each message that the call sends, by the id of its entry."""
        try:
            reply = getattr(self.sqs, action)(**self._expand(parameters))
        except ClientError as error:
            code = error.response["Error"]["Code"]
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            return {"Error": code, "Status": None if code == "ReceiptHandleIsInvalid" else status}
        del reply["ResponseMetadata"]
        for result in [reply, *reply.get("Successful", [])]:
            if "MessageId" in result:
                self.labels.setdefault(result.pop("MessageId"), labels[result.get("Id")])
        for message in reply.get("Messages", []):
            message["MessageId"] = self.labels[message["MessageId"]]
            self.handles[message["MessageId"]] = message["ReceiptHandle"]
        return self._reduce(reply)

    def receive_all(self, parameters):
        """Receives until nothing comes. Which messages share a reply is the server's choice."""
        messages = []
        while "Messages" in (reply := self.call("receive_message", parameters)):
            messages += reply["Messages"]
        return {**reply, "Messages": messages}

    def _expand(self, value, name=None):
        if isinstance(value, dict):
            return {key: self._expand(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self._expand(item) for item in value]
        if name == "QueueUrl":
            return self.url + value
        if name == "ReceiptHandle":
            return self.handles.get(value, value)
        return value.replace("ARN:", self.arn) if name == "RedrivePolicy" else value

    def _reduce(self, value, name=None):
        if isinstance(value, dict):
            items = {key: self._reduce(item, key) for key, item in value.items()}
            # The Query protocol cannot tell an empty list from none, and no error's text is fixed.
            dropped = {*self.ignored, "Message"}
            return {k: v for k, v in items.items() if k not in dropped and v not in ([], {})}
        if isinstance(value, list):
            items = [self._reduce(item) for item in value]
            if name == "Messages":
                return items
            return sorted(items, key=lambda it: it["Id"] if isinstance(it, dict) else it)
        if name in OPAQUE:
            return "..."
        if isinstance(value, str):
            value = value.replace(self.url, "").replace(self.arn, "ARN:")
        return json.loads(value) if name == "RedrivePolicy" else value


class Comparison:
    def __init__(self, ours, theirs):
        self.ours, self.theirs = ours, theirs

    def call(self, action, parameters, labels=None):
        print(action, parameters)
        reply = self.ours.call(action, parameters, labels)
        assert reply == self.theirs.call(action, parameters, labels), action
        return reply

    def receive_all(self, parameters, group_of):
        """Compares the order only within each group, which `group_of` gets from a label."""
        print("receive_message", parameters)
        replies = [side.receive_all(parameters) for side in [self.ours, self.theirs]]
        for reply in replies:
            reply["Messages"].sort(key=lambda message: group_of(message["MessageId"]))
        assert replies[0] == replies[1], "receive_message"
        return [message["MessageId"] for message in replies[0]["Messages"]]
