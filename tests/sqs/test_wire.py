"""Requests as other clients write them, the exact form of errors, and malformed input."""

import json
from urllib.parse import urlencode, urlsplit
from xml.etree import ElementTree

import pytest

from support import NO_QUEUE, Queue, bodies, connect, http_request, json_headers

FORM = {"Content-Type": "application/x-www-form-urlencoded; charset=utf-8"}
NAMESPACE = {"": "http://queue.amazonaws.com/doc/2012-11-05/"}


@pytest.fixture
def queue(server):
    return Queue.create(connect(server.address))


def find(reply, path):
    return ElementTree.fromstring(reply.body).findtext(path, namespaces=NAMESPACE)


def post_json(server, action, **parameters):
    return http_request(server.address, json.dumps(parameters), json_headers(action))


def post_form(server, action, path="/", **parameters):
    return http_request(
        server.address, urlencode({"Action": action, **parameters}), FORM, path=path
    )


def test_a_json_error_has_both_its_type_and_its_query_code(server):
    reply = post_json(server, "GetQueueUrl", QueueName="absent")
    assert reply.status == 400
    assert reply.headers["content-type"] == "application/x-amz-json-1.0"
    assert reply.headers["x-amzn-query-error"] == f"{NO_QUEUE};Sender"
    assert reply.headers["x-amzn-requestid"]
    error = json.loads(reply.body)
    assert error["__type"] == "com.amazonaws.sqs#QueueDoesNotExist"
    assert error["message"]


def test_an_xml_error_has_its_code_and_a_request_id(server):
    reply = post_form(server, "GetQueueUrl", QueueName="absent")
    assert reply.status == 400
    assert reply.headers.get_content_type() == "text/xml"
    assert (find(reply, "Error/Type"), find(reply, "Error/Code")) == ("Sender", NO_QUEUE)
    assert find(reply, "RequestId")


def test_a_query_can_name_its_queue_by_the_path(server, queue):
    path = urlsplit(queue.url).path
    assert post_form(server, "SendMessage", path, MessageBody="posted").status == 200
    query = urlencode({"Action": "ReceiveMessage", "MessageSystemAttributeName.1": "All"})
    reply = http_request(server.address, method="GET", path=f"{path}?{query}")
    assert find(reply, "ReceiveMessageResult/Message/Body") == "posted"
    assert find(reply, "ReceiveMessageResult/Message/Attribute/Name")
    assert find(reply, "ResponseMetadata/RequestId")


def test_a_queue_url_names_the_host_that_the_client_used_and_any_host_is_accepted(server, queue):
    headers = json_headers("GetQueueUrl") | {"Host": "keylane:7420"}
    reply = http_request(server.address, json.dumps({"QueueName": queue.name}), headers)
    url = json.loads(reply.body)["QueueUrl"]
    assert url == f"http://keylane:7420{urlsplit(queue.url).path}"
    assert post_json(server, "SendMessage", QueueUrl=url, MessageBody="hello").status == 200
    assert bodies(queue.take()) == ["hello"]


def test_the_newer_name_for_system_attributes_works(queue):
    queue.send("hello")
    (message,) = queue.take(AttributeNames=[], MessageSystemAttributeNames=["SentTimestamp"])
    assert list(message["Attributes"]) == ["SentTimestamp"]


def test_text_that_an_error_repeats_stays_text(server, queue):
    name = "</Message><Code>Forged</Code>&\r\nx-forged: 1\x00\x1b\uffff"
    reply = post_form(server, "GetQueueAttributes", QueueUrl=queue.url, **{"AttributeName.1": name})
    codes = ElementTree.fromstring(reply.body).findall(".//Code", NAMESPACE)
    assert [code.text for code in codes] == ["InvalidAttributeName"]
    reply = post_json(server, "GetQueueAttributes", QueueUrl=queue.url, AttributeNames=[name])
    assert reply.headers["x-amzn-query-error"] == "InvalidAttributeName;Sender"
    assert "x-forged" not in reply.headers
    assert json.loads(reply.body)["message"]


def test_unknown_actions_and_missing_parameters_are_named(server):
    reply = post_form(server, "MakeCoffee")
    assert (reply.status, find(reply, "Error/Code")) == (400, "InvalidAction")
    reply = post_json(server, "MakeCoffee")
    assert reply.status == 400
    assert b"MakeCoffee" in reply.body
    for reply in [post_form(server, "CreateQueue"), post_json(server, "CreateQueue")]:
        assert reply.status == 400
        assert b"QueueName" in reply.body


def test_malformed_json_is_refused(server, queue):
    start = b'{"QueueUrl": "%s", "MessageBody": ' % queue.url.encode()
    for body in [
        b"[]",
        start,
        start + b"7}",
        start + b'"\xff"}',
        start + b'"\\ud800"}',
        start + b'"x"} trailing',
        start + b'"x", "DelaySeconds": 1e99}',
        start + b'"x", "MessageAttributes": {"n": {"DataType": "Binary", "BinaryValue": "!"}}}',
        start + b'"x", "MessageAttributes": ' + b'{"a":' * 100_000,
        start + b"[" * 100_000,
    ]:
        reply = http_request(server.address, body, json_headers("SendMessage"))
        assert reply.status == 400, body[:200]
        assert json.loads(reply.body)["__type"]
    assert queue.counts() == (0, 0, 0)


def test_a_malformed_form_is_refused(server, queue):
    start = urlencode({"QueueUrl": queue.url})
    for rest in [
        "",
        "Action=SendMessage&MessageBody=%FF",
        "Action=SendMessage&MessageBody=x&DelaySeconds=soon",
        "Action=SendMessage&MessageBody=x&MessageAttribute.1.Name=no-value",
        "Action=SendMessageBatch&SendMessageBatchRequestEntry.99999999999999999999.Id=a",
        "Action=SendMessageBatch&SendMessageBatchRequestEntry" + ".1" * 100_000 + "=a",
    ]:
        reply = http_request(server.address, f"{start}&{rest}", FORM)
        assert (reply.status, find(reply, "Error/Type")) == (400, "Sender"), rest[:200]
    assert queue.counts() == (0, 0, 0)


@pytest.mark.parametrize("headers", [FORM, json_headers("SendMessage")], ids=["query", "json"])
def test_an_oversized_request_is_refused_before_its_body_is_sent(server, headers):
    reply = http_request(server.address, headers=headers | {"Content-Length": str(1 << 30)})
    assert reply.status in (400, 413)


def test_a_web_page_cannot_use_a_server_without_tokens(server, queue):
    form = urlencode({"Action": "SendMessage", "QueueUrl": queue.url, "MessageBody": "x"})
    for headers in [{"Origin": "https://site.example"}, {"Host": "site.example"}]:
        assert http_request(server.address, form, FORM | headers).status == 403
    image = {"Sec-Fetch-Site": "cross-site"}
    assert http_request(server.address, None, image, "GET", f"/?{form}").status == 403
    assert queue.counts() == (0, 0, 0)
