"""Programs that were written for SQS, and are given only an endpoint and credentials."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import boto3
import celery
import pytest
from keylane.testing import Server

from support import REGION, Queue, connect, create_token, eventually, numbers, run, unique

PROGRAMS = Path(__file__).parent / "programs"
# For a download and a build.
BUILD_TIMEOUT = 1200
ROUND_TRIP = [f"<é{n}> ff{n:02x}" for n in range(10)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server with tokens, so that it checks the signatures that each client makes."""
    tokens = tmp_path_factory.mktemp("programs") / "tokens.toml"
    key, secret = keys = create_token(tokens, "app", "--admin", "*")
    with Server("--tokens", str(tokens)) as server:
        endpoint = f"http://{server.address}"
        environment = os.environ | {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_REGION": REGION,
            "AWS_DEFAULT_REGION": REGION,
        }
        sqs = connect(server.address, credentials=keys)
        yield SimpleNamespace(
            address=server.address, endpoint=endpoint, keys=keys, environment=environment, sqs=sqs
        )


@pytest.fixture
def all_clients(request):
    if not request.config.getoption("--all-clients"):
        pytest.skip("it runs with --all-clients")


def test_boto3_resources(site):
    session = boto3.Session(*site.keys, region_name=REGION)
    sqs = session.resource("sqs", endpoint_url=site.endpoint)
    name = unique()
    sqs.create_queue(QueueName=name, Attributes={"VisibilityTimeout": "600"})
    queue = sqs.get_queue_by_name(QueueName=name)
    assert list(sqs.queues.filter(QueueNamePrefix=name)) == [queue]
    queue.send_message(MessageBody="hello")
    (message,) = queue.receive_messages(WaitTimeSeconds=20)
    assert message.body == "hello"
    message.delete()
    assert queue.attributes["ApproximateNumberOfMessagesNotVisible"] == "0"
    queue.delete()


def test_debians_awscli(site):
    def aws(*arguments):
        command = ["/usr/bin/aws", "--endpoint-url", site.endpoint, "sqs", *arguments]
        return json.loads(run(command, env=site.environment) or "{}")

    name = unique(fifo=True)
    attributes = "FifoQueue=true,ContentBasedDeduplication=true,VisibilityTimeout=600"
    url = aws("create-queue", "--queue-name", name, "--attributes", attributes)["QueueUrl"]
    queue = f"--queue-url={url}"
    aws("send-message", queue, "--message-body", "<a> & b", "--message-group-id", "acme")
    (message,) = aws("receive-message", queue, "--attribute-names", "All")["Messages"]
    assert (message["Body"], message["Attributes"]["MessageGroupId"]) == ("<a> & b", "acme")
    aws("delete-message", queue, "--receipt-handle", message["ReceiptHandle"])
    Queue(site.sqs, name).wait_for_counts()


def test_celery(site, tmp_path):
    key, secret = (quote(it, safe="") for it in site.keys)
    broker, results = f"sqs://{key}:{secret}@{site.address}", tmp_path / "results"
    results.touch()
    names = [unique(), unique(fifo=True)]
    with celery.Celery(broker=broker) as app:
        for n in range(10):
            app.send_task("record", [n], queue=names[n % 2])

    command = [sys.executable, "-m", "celery", "--app", "tasks", "worker", "--concurrency", "1"]
    environment = site.environment | {"CELERY_BROKER_URL": broker, "RESULTS": str(results)}
    with subprocess.Popen(
        [*command, "--queues", ",".join(names)], cwd=PROGRAMS, env=environment
    ) as worker:
        try:
            eventually("ten results", lambda: len(results.read_text().split()) >= 10)
            for name in names:
                Queue(site.sqs, name).wait_for_counts()
        finally:
            worker.terminate()
    assert sorted(results.read_text().split()) == numbers(10)


@pytest.mark.usefixtures("all_clients")
def test_sqs_consumer_on_node(site, tmp_path):
    directory = shutil.copytree(PROGRAMS / "node", tmp_path / "node")
    run(["npm", "ci", "--ignore-scripts"], BUILD_TIMEOUT, cwd=directory)
    queue = Queue.create(site.sqs, fifo=True)
    queue.send_all(numbers(5))
    command = ["node", "consumer.js", site.endpoint, queue.url, "5"]
    output = run(command, cwd=directory, env=site.environment)
    assert output.splitlines() == ["0 1", "1 1", "2 1", "3 1", "3 2", "4 1"]
    queue.wait_for_counts()


@pytest.mark.usefixtures("all_clients")
def test_the_aws_sdk_for_go(site, tmp_path):
    program, name = str(tmp_path / "program"), unique(fifo=True)
    run(["go", "build", "-o", program, "."], BUILD_TIMEOUT, cwd=PROGRAMS / "go")
    assert run([program, site.endpoint, name], env=site.environment).splitlines() == ROUND_TRIP
    Queue(site.sqs, name).wait_for_counts()


@pytest.mark.usefixtures("all_clients")
def test_the_aws_sdk_for_java(site, tmp_path):
    directory, name = PROGRAMS / "java", unique(fifo=True)
    goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
    fetch = ["mvn", "--batch-mode", "--quiet", "--strict-checksums", goal]
    run([*fetch, f"-DoutputDirectory={tmp_path}"], BUILD_TIMEOUT, cwd=directory)
    command = ["java", "--class-path", f"{tmp_path}/*", "RoundTrip.java", site.endpoint, name]
    assert run(command, cwd=directory, env=site.environment).splitlines() == ROUND_TRIP
    Queue(site.sqs, name).wait_for_counts()
