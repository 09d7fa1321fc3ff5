"""Addresses, TLS, tokens and trace contexts work alike for producers, workers and admin calls."""

import pytest
from credentials import certificate, pem, token_entry
from harness import numbered
from support import eventually

import keylane
from keylane.testing import Server

TRACE_ID = "5f2c0e7d9b1a4c3e8d6f0a1b2c3d4e5f"


def assert_every_call_works(harness, driver):
    events = numbered(4, "ab")
    driver.send_all(events)
    driver.close_producer()
    driver.command("pending")
    answer = driver.report("pending")
    assert (answer["count"], answer["error"]) == (len(events), None)
    driver.work()
    harness.assert_undisturbed(events)
    driver.drain()


@pytest.fixture
def authority(harness, tmp_path):
    """Starts a server with TLS and the tokens "all" and "reader". Returns the authority's PEM."""
    issuer = certificate("authority")
    ca, (cert, key) = pem(issuer)[0], pem(certificate("localhost", issuer))
    tokens = token_entry("all", "admin") + token_entry("reader", "read")
    files = {"tls-cert": cert, "tls-key": key, "tokens": tokens.encode()}
    for flag, content in files.items():
        (tmp_path / flag).write_bytes(content)
    server = harness.enter_context(Server(*(f"--{flag}={tmp_path / flag}" for flag in files)))
    harness.connect([server], token="all", tls=keylane.Tls(ca=ca))
    harness.admin.create_queue("q")
    return ca.decode()


def test_every_call_moves_on_from_a_dead_address(harness):
    harness.serve()
    dead = harness.relay()
    dead.cut()
    assert_every_call_works(harness, harness.driver(f"{dead.address},{harness.addresses}"))


def test_a_program_can_start_before_its_server_and_its_queue(harness):
    harness.serve()
    harness.admin.delete_queue("q")
    relay = harness.relay()
    relay.cut()
    driver = harness.driver(relay.address).work()
    eventually("the worker to keep trying", lambda: relay.refused >= 2)
    relay.resume()
    eventually("a connection", lambda: relay.connections)
    driver.command("pending")
    assert driver.report("pending")["error"] == "queue_not_found"
    driver.send("k", "0")
    driver.close_producer()
    harness.assert_undisturbed([("k", "0")])


def test_every_call_works_with_tls_and_a_token(harness, authority):
    assert_every_call_works(harness, harness.driver(ca=authority, token="all"))


@pytest.mark.usefixtures("authority")
def test_nothing_is_sent_to_a_server_of_another_authority(harness):
    stranger = pem(certificate("stranger"))[0].decode()
    driver = harness.driver(ca=stranger, token="all", delivery_timeout_ms=1500)
    driver.send("k", "0")
    assert not driver.report("failed")["fate_unknown"]
    harness.assert_stored([])


@pytest.mark.parametrize(
    ("token", "error"), [("wrong", "unauthenticated"), ("reader", "forbidden")]
)
def test_a_refused_token_is_reported_and_not_retried(harness, authority, token, error):
    driver = harness.driver(ca=authority, token=token).work()
    driver.send("k", "0")
    driver.command("pending")
    failure = driver.report("failed")
    assert (failure["error"], failure["fate_unknown"]) == (error, False)
    assert driver.report("stopped")["error"] == error
    assert driver.report("pending")["error"] == (None if token == "reader" else error)


def test_a_handler_gets_its_events_headers_and_its_senders_trace(harness):
    harness.serve()
    driver, headers = harness.driver(concurrency=1), {"région": "日本", "empty": ""}
    driver.send("k", "é🔑", headers=headers, traceparent=f"00-{TRACE_ID}-00000000000000a1-01")
    driver.send("k", "", headers=headers)
    driver.send("k", "bad trace", headers={"traceparent": "not one"})
    driver.work().close_producer()
    harness.assert_undisturbed([("k", "é🔑"), ("k", ""), ("k", "bad trace")])
    traced, plain, _ = driver.calls
    assert traced.trace_id == TRACE_ID
    assert traced.headers.pop("traceparent").startswith(f"00-{TRACE_ID}-")
    assert traced.headers == plain.headers == headers
    assert plain.trace_id.strip("0") == ""
