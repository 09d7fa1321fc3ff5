"""Signatures, the rights of tokens, and TLS."""

import datetime
import json
import re
from types import SimpleNamespace
from unittest import mock
from urllib.parse import urlsplit

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import ClientError, ConnectionClosedError
from keylane.testing import Server

from support import (
    REGION,
    Queue,
    bodies,
    cli,
    connect,
    create_token,
    eventually,
    http_request,
    json_headers,
    redrive_policy,
    refused,
    unique,
)

MISMATCH = "SignatureDoesNotMatch"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server with a token for each right on "mine*", and one that may do anything."""
    tokens = tmp_path_factory.mktemp("access") / "tokens.toml"
    rights = ["push", "work", "read", "admin"]
    keys = {right: create_token(tokens, right, f"--{right}", "mine*") for right in rights}
    keys["root"] = create_token(tokens, "root", "--admin", "*")
    with Server("--tokens", str(tokens)) as server:
        yield SimpleNamespace(server=server, address=server.address, tokens=tokens, keys=keys)


@pytest.fixture(params=["json", "query"])
def client(request, site):
    return lambda keys: connect(site.address, request.param, keys)


@pytest.fixture
def mine(site):
    return Queue.create(
        connect(site.address, credentials=site.keys["root"]), name=f"mine{unique()}"
    )


def denied():
    return refused("AccessDenied", "AccessDeniedException", status=403)


def signed_send(site, queue, minutes=0, region=REGION):
    """Returns the body and headers of a send, signed at some minutes from now."""
    body = json.dumps({"QueueUrl": queue.url, "MessageBody": "pay 10"})
    request = AWSRequest("POST", f"http://{site.address}/", json_headers("SendMessage"), body)
    when = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=minutes)
    with mock.patch("botocore.auth.get_current_datetime", return_value=when):
        SigV4Auth(Credentials(*site.keys["root"]), "sqs", region).add_auth(request)
    return body, dict(request.headers)


def outcome(reply):
    return reply.status, reply.headers.get("x-amzn-query-error", "").removesuffix(";Sender")


def test_a_producer_and_a_worker_need_only_their_own_rights(site, client, mine):
    producer, worker = (Queue(client(site.keys[it]), mine.name) for it in ["push", "work"])
    producer.send("a+b c%20 é")
    producer.send_all(["second"])
    first, second = worker.take(2)
    worker.hide(first, 0)
    worker.delete(second)
    assert bodies(worker.consume(1)) == bodies([first])
    assert worker.counts() == (0, 0, 0)
    # This is how Celery finds its queue.
    for user in [producer, worker]:
        assert user.sqs.list_queues(QueueNamePrefix=mine.name)["QueueUrls"] == [mine.url]


def test_a_call_without_its_right_is_denied(site, client, mine):
    mine.send("hello")
    handle = {"ReceiptHandle": mine.take()[0]["ReceiptHandle"]}
    change = {**handle, "VisibilityTimeout": 0}
    calls = [
        ("push", "send_message", {"MessageBody": "x"}),
        ("push", "send_message_batch", {"Entries": [{"Id": "a", "MessageBody": "x"}]}),
        ("work", "receive_message", {}),
        ("work", "delete_message", handle),
        ("work", "delete_message_batch", {"Entries": [{"Id": "a", **handle}]}),
        ("work", "change_message_visibility", change),
        ("work", "change_message_visibility_batch", {"Entries": [{"Id": "a", **change}]}),
        ("admin", "set_queue_attributes", {"Attributes": {"DelaySeconds": "1"}}),
        ("admin", "tag_queue", {"Tags": {"a": "b"}}),
        ("admin", "untag_queue", {"TagKeys": ["a"]}),
        ("admin", "purge_queue", {}),
        ("admin", "delete_queue", {}),
    ]
    for right in ["push", "work", "read"]:
        sqs = client(site.keys[right])
        for needed, action, parameters in calls:
            if needed != right:
                with denied():
                    getattr(sqs, action)(QueueUrl=mine.url, **parameters)
        with denied():
            sqs.start_message_move_task(SourceArn=mine.arn)
    assert mine.counts() == (0, 1, 0)


def test_a_token_reaches_only_its_own_queues(site, client):
    theirs, sqs = Queue.create(client(site.keys["root"])), client(site.keys["admin"])
    theirs.send("secret")
    own = Queue.create(sqs, name=f"mine{unique()}")
    assert theirs.url not in sqs.list_queues()["QueueUrls"]
    for call in [
        lambda: sqs.create_queue(QueueName=unique()),
        lambda: sqs.get_queue_url(QueueName=theirs.name),
        lambda: sqs.get_queue_attributes(QueueUrl=theirs.url, AttributeNames=["All"]),
        lambda: sqs.list_queue_tags(QueueUrl=theirs.url),
        lambda: sqs.send_message(QueueUrl=theirs.url, MessageBody="x"),
        lambda: sqs.receive_message(QueueUrl=theirs.url),
        lambda: sqs.list_message_move_tasks(SourceArn=theirs.arn),
        lambda: own.set(RedrivePolicy=redrive_policy(theirs)),
    ]:
        with denied():
            call()

    theirs.set(RedrivePolicy=redrive_policy(own))
    assert own.call("list_dead_letter_source_queues").get("queueUrls", []) == []
    with denied():
        sqs.start_message_move_task(SourceArn=own.arn, DestinationArn=theirs.arn)
    assert theirs.counts() == (1, 0, 0)


def test_a_worker_needs_no_right_on_the_dead_letter_queue(site, client, mine):
    dead = Queue.create(mine.sqs)
    mine.set(RedrivePolicy=redrive_policy(dead))
    mine.send("poison")
    worker = Queue(client(site.keys["work"]), mine.name)
    worker.take(VisibilityTimeout=0)
    assert worker.receive() == []
    assert bodies(dead.take()) == ["poison"]


def test_wrong_credentials_are_refused(site, client):
    key, secret = site.keys["root"]
    with refused(MISMATCH, status=403):
        client((key, site.keys["push"][1])).list_queues()
    with refused("InvalidClientTokenId", status=403):
        client(("AKIAUNKNOWN", secret)).list_queues()
    unsigned = http_request(site.address, "{}", json_headers("ListQueues"))
    assert outcome(unsigned) == (403, "MissingAuthenticationToken")


def test_neither_a_key_id_nor_the_tokens_file_holds_a_secret(site):
    key, secret = site.keys["root"]
    stored = site.tokens.read_text()
    assert secret not in stored
    for token in [key, *re.findall(r'"([^"]{16,})"', stored)]:
        with pytest.raises(AssertionError, match="token"):
            cli(site.server, "queue", "list", "--token", token)
    assert cli(site.server, "queue", "list", "--json", "--token", f"{key}:{secret}") is not None


def test_a_request_that_was_changed_after_signing_is_refused(site, mine):
    body, headers = signed_send(site, mine)
    for reply in [
        http_request(site.address, body.replace("pay 10", "pay 99"), headers),
        http_request(site.address, body, headers | json_headers("PurgeQueue")),
        http_request(site.address, body, headers, path="/?MessageBody=other"),
    ]:
        assert outcome(reply) == (403, MISMATCH)
    cut = headers | {"Authorization": headers["Authorization"].partition(",")[0]}
    assert http_request(site.address, body, cut).status in (400, 403)
    assert http_request(site.address, body, headers).status == 200
    assert mine.counts() == (1, 0, 0)


def test_a_signature_is_good_for_fifteen_minutes_in_any_region(site, mine):
    for minutes in [-20, 20]:
        reply = http_request(site.address, *signed_send(site, mine, minutes))
        # From these, an SDK learns that its clock is wrong, and by how much.
        assert outcome(reply) == (403, MISMATCH)
        assert b"Signature expired" in reply.body
        assert reply.headers["date"]
    assert http_request(site.address, *signed_send(site, mine, -4, "eu-north-1")).status == 200
    assert mine.counts() == (1, 0, 0)


def test_a_presigned_url_works_until_it_is_changed(site, mine):
    sqs = connect(site.address, "query", site.keys["push"])
    url = sqs.generate_presigned_url("send_message", {"QueueUrl": mine.url, "MessageBody": "a b"})
    path = f"/?{urlsplit(url).query}"
    assert http_request(site.address, path=path.replace("a%20b", "c")).status == 403
    assert http_request(site.address, path=path).status == 200
    assert bodies(mine.receive()) == ["a b"]


def test_a_token_works_until_its_entry_is_deleted(site, client):
    def works():
        try:
            return bool(sqs.list_queues())
        except (ClientError, ConnectionClosedError):
            return False

    before = site.tokens.read_text()
    key, secret = create_token(site.tokens, unique(), "--read", "*")
    sqs = client((key, secret))
    eventually("the token to be loaded", works)
    replacement = site.tokens.with_suffix(".new")
    replacement.write_text(before)
    replacement.replace(site.tokens)
    eventually("the token to be revoked", lambda: not works())
    with refused("InvalidClientTokenId", status=403):
        client((key, secret)).list_queues()
    assert secret not in site.server.log()


@pytest.mark.parametrize("protocol", ["json", "query"])
def test_with_tls_a_queue_has_an_https_url(certificates, protocol):
    with Server("--tls-cert", certificates.cert, "--tls-key", certificates.key) as server:
        queue = Queue.create(connect(server.address, protocol, ca=certificates.ca))
        assert queue.url.startswith(f"https://{server.address}/")
        queue.send("private")
        assert bodies(queue.consume(1)) == ["private"]
