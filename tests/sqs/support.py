"""AWS clients that talk to a local server, a shorthand for one queue, and ways to wait."""

import functools
import http.client
import json
import os
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import boto3
import botocore.session
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError
from keylane.testing import Server

# How long a test waits for something that should happen at once, even on an overloaded machine.
TIMEOUT = 60
# A visibility timeout or delay, in seconds, that no test outlasts.
LONG = 900
REGION = "us-east-1"
DUMMY = ("dummy-key", "dummy-secret")

INVALID = "InvalidParameterValue"
NO_QUEUE = "AWS.SimpleQueueService.NonExistentQueue"
NOT_IN_FLIGHT = "AWS.SimpleQueueService.MessageNotInflight"


@functools.cache
def _session(protocol):
    session = botocore.session.Session()
    if protocol == "query":
        session.set_config_variable("data_path", str(Path(sys.prefix, "query/botocore/data")))
    return boto3.Session(botocore_session=session)


def connect(address, protocol="json", credentials=DUMMY, ca=None, retries=None):
    """Returns a boto3 client that does not check a request, nor repeat it without `retries`."""
    retries = retries or {"total_max_attempts": 1}
    sqs = _session(protocol).client(
        "sqs",
        endpoint_url=f"{'https' if ca else 'http'}://{address}",
        region_name=REGION,
        aws_access_key_id=credentials[0],
        aws_secret_access_key=credentials[1],
        verify=ca,
        config=Config(parameter_validation=False, retries=retries, proxies={}),
    )
    assert sqs.meta.service_model.protocol == protocol
    return sqs


def http_request(address, body=None, headers=(), method="POST", path="/"):
    """Sends one request as it is given, and returns the status, headers and body of the reply."""
    connection = http.client.HTTPConnection(address, timeout=TIMEOUT)
    try:
        connection.request(method, path, body, dict(headers))
        reply = connection.getresponse()
        return SimpleNamespace(status=reply.status, headers=reply.headers, body=reply.read())
    finally:
        connection.close()


def json_headers(action):
    return {"Content-Type": "application/x-amz-json-1.0", "X-Amz-Target": f"AmazonSQS.{action}"}


def eventually(what, probe):
    """Calls `probe` until it returns a true value, and returns that."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := probe()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return value


@contextmanager
def refused(*codes, naming="", status=400):
    """Expects an error with one of these codes, whose message contains `naming`."""
    with pytest.raises(ClientError) as raised:
        yield
    response = raised.value.response
    assert response["Error"]["Code"] in codes, response["Error"]
    assert naming in response["Error"]["Message"]
    assert response["ResponseMetadata"]["HTTPStatusCode"] == status


def unique(fifo=False):
    return f"q{uuid.uuid4().hex[:12]}{'.fifo' if fifo else ''}"


def bodies(messages):
    return [message["Body"] for message in messages]


def numbers(count):
    return [str(n) for n in range(count)]


def text(value, kind="String"):
    return {"DataType": kind, "StringValue": value}


def binary(value, kind="Binary"):
    return {"DataType": kind, "BinaryValue": value}


class Queue:
    def __init__(self, sqs, name):
        self.sqs, self.name, self.is_fifo = sqs, name, name.endswith(".fifo")
        self.url = sqs.get_queue_url(QueueName=name)["QueueUrl"]

    @classmethod
    def create(cls, sqs, fifo=False, name=None, **attributes):
        name = name or unique(fifo)
        attributes = {"VisibilityTimeout": LONG, **attributes}
        if fifo:
            attributes["FifoQueue"] = "true"
        sqs.create_queue(QueueName=name, Attributes={k: str(v) for k, v in attributes.items()})
        return cls(sqs, name)

    @functools.cached_property
    def arn(self):
        return self.attributes("QueueArn")["QueueArn"]

    def call(self, action, **parameters):
        return getattr(self.sqs, action)(QueueUrl=self.url, **parameters)

    def attributes(self, *names):
        reply = self.call("get_queue_attributes", AttributeNames=list(names or ["All"]))
        return reply.get("Attributes", {})

    def set(self, **attributes):
        self.call("set_queue_attributes", Attributes={k: str(v) for k, v in attributes.items()})

    def counts(self):
        """Returns how many messages are visible, in flight and delayed."""
        names = [f"ApproximateNumberOfMessages{it}" for it in ["", "NotVisible", "Delayed"]]
        attributes = self.attributes(*names)
        return tuple(int(attributes[name]) for name in names)

    def wait_for_counts(self, visible=0, in_flight=0, delayed=0):
        wanted = (visible, in_flight, delayed)
        eventually(f"the counts {wanted}", lambda: self.counts() == wanted)

    def message(self, body, group="g", **parameters):
        """Returns the parameters of a send. On a FIFO queue, they make a new message of `group`."""
        if self.is_fifo:
            parameters = {"MessageGroupId": group, "MessageDeduplicationId": unique(), **parameters}
        return {"MessageBody": body, **parameters}

    def send(self, body, group="g", **parameters):
        return self.call("send_message", **self.message(body, group, **parameters))

    def batch(self, action, entries):
        entries = [{"Id": str(n), **entry} for n, entry in enumerate(entries)]
        reply = self.call(action, Entries=entries)
        return reply.get("Successful", []), reply.get("Failed", [])

    def send_all(self, texts, group="g"):
        for start in range(0, len(texts), 10):
            entries = [self.message(body, group) for body in texts[start : start + 10]]
            assert self.batch("send_message_batch", entries)[1] == []

    def receive(self, count=10, **parameters):
        """Makes one call, which asks for every attribute."""
        parameters = {"AttributeNames": ["All"], "MessageAttributeNames": ["All"], **parameters}
        reply = self.call("receive_message", MaxNumberOfMessages=count, **parameters)
        return reply.get("Messages", [])

    def take(self, count=1, **parameters):
        """Receives until it has this many messages."""
        messages = []
        while left := count - len(messages):
            receive = functools.partial(
                self.receive, min(left, 10), WaitTimeSeconds=1, **parameters
            )
            messages += eventually(f"{left} more messages", receive)
        return messages

    def consume(self, count):
        """Receives and deletes this many messages."""
        messages = []
        while left := count - len(messages):
            receive = functools.partial(self.receive, min(left, 10), WaitTimeSeconds=1)
            received = eventually(f"{left} more messages", receive)
            handles = [{"ReceiptHandle": message["ReceiptHandle"]} for message in received]
            assert self.batch("delete_message_batch", handles)[1] == []
            messages += received
        return messages

    def delete(self, message):
        self.call("delete_message", ReceiptHandle=message["ReceiptHandle"])

    def hide(self, message, seconds):
        handle = message["ReceiptHandle"]
        self.call("change_message_visibility", ReceiptHandle=handle, VisibilityTimeout=seconds)


def redrive_policy(target, receives=1):
    return json.dumps({"deadLetterTargetArn": target.arn, "maxReceiveCount": receives})


def keylane(*arguments):
    """Runs the binary, and returns its output."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("KEYLANE_")}
    return run([os.environ["KEYLANE_BINARY"], *arguments], env=environment)


def cli(server, *arguments):
    """Runs a command on a server. Its output is parsed if it is JSON."""
    output = keylane(*arguments, "--server", server.address)
    return json.loads(output) if "--json" in arguments else output


def run(command, timeout=2 * TIMEOUT, **options):
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def create_token(tokens, name, *rights):
    """Adds a token to a file, and returns its access key id and secret."""
    output = keylane("token", "create", name, "--sqs", "--tokens", str(tokens), *rights)
    variables = dict(line.split("=", 1) for line in output.splitlines())
    return variables["AWS_ACCESS_KEY_ID"], variables["AWS_SECRET_ACCESS_KEY"]


def _reserve_address():
    """The port is left in TIME_WAIT, so that only a server that names it can get it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        with socket.create_connection((host, port)):
            listener.accept()[0].close()
    return f"{host}:{port}"


@contextmanager
def three_nodes(*flags):
    addresses = [_reserve_address() for _ in range(3)]
    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:

        def start(address):
            node = Server("--cluster", ",".join(addresses), *flags, address=address)
            return stack.enter_context(node)

        yield list(pool.map(start, addresses))


def find_leader(nodes, *flags):
    """Waits until all three nodes are voters that are in sync, and returns their leader."""

    def leader():
        status = cli(nodes[0], "cluster", "status", "--json", *flags)
        ready = [it for it in status["members"] if it["in_sync"] and it["role"] != "learner"]
        return len(ready) == 3 and status["leader"]

    address = eventually("the cluster to form", leader)
    return next(node for node in nodes if node.address == address)
