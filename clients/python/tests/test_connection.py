"""Addresses, TLS, tokens, traces, and living beside a user's own stubs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from credentials import certificate, pem, token_entry
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from support import TIMEOUT, eventually, in_background, push, wait_until_empty

import keylane
from keylane import ErrorKind, _limits
from keylane.testing import Server

REPOSITORY = Path(__file__).resolve().parents[3]


def round_trip(client):
    handled, stop = [], keylane.Stop()
    push(client, [("k", 1)])
    with in_background(stop, lambda: client.worker("q", stop=stop).run(handled.append)):
        wait_until_empty(client)
    assert len(handled) == 1


def refusal(action):
    with pytest.raises(keylane.Error) as raised:
        action()
    return raised.value.kind


def test_every_kind_of_call_moves_on_from_a_dead_address(keylane_server, dead_address):
    def client():
        return keylane.Client([dead_address, keylane_server.address])

    client().admin().create_queue("q")
    push(client(), [("k", 1)])
    stop = keylane.Stop()
    with in_background(stop, lambda: client().worker("q", stop=stop).run(lambda _: None)):
        wait_until_empty(client())


def test_an_admin_call_says_which_address_failed(dead_address):
    with pytest.raises(keylane.Error, match=dead_address) as raised:
        keylane.Client(dead_address).admin().delete_queue("q")
    assert (raised.value.kind, raised.value.fate_unknown) == (ErrorKind.UNAVAILABLE, False)


@pytest.mark.parametrize("address", ["", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:99999", "a b:1"])
def test_a_malformed_address_is_refused_at_once(address):
    assert refusal(lambda: keylane.Client(address)) is ErrorKind.CONFIG


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(tmp_path, mutual):
    authority = certificate("authority")
    ca, stranger = pem(authority)[0], pem(certificate("stranger"))[0]
    files = dict(zip(["tls-cert", "tls-key"], pem(certificate("server", authority)), strict=True))
    identity = {}
    if mutual:
        files["tls-client-ca"] = ca
        identity = dict(zip(["cert", "key"], pem(certificate("client", authority)), strict=True))
    for flag, content in files.items():
        (tmp_path / flag).write_bytes(content)
    wrong = [None, keylane.Tls(ca=stranger, domain="server", **identity)]
    wrong += [keylane.Tls(ca=ca, domain="another", **identity)]
    wrong += [keylane.Tls(ca=ca, domain="server")] if mutual else []
    with Server(*(f"--{flag}={tmp_path / flag}" for flag in files)) as server:
        round_trip(
            keylane.Client(server.address, tls=keylane.Tls(ca=ca, domain="server", **identity))
        )
        for tls in wrong:
            admin = keylane.Client(server.address, tls=tls).admin()
            assert refusal(lambda admin=admin: admin.queue("q")) is ErrorKind.UNAVAILABLE


def test_tokens(tmp_path):
    tokens = tmp_path / "tokens.toml"
    tokens.write_text(token_entry("all", "admin") + token_entry("reader", "read"))
    with Server(f"--tokens={tokens}") as server:
        round_trip(keylane.Client(server.address, token="all"))
        for token in (None, "wrong", "reader"):
            kind = ErrorKind.FORBIDDEN if token == "reader" else ErrorKind.UNAUTHENTICATED
            client = keylane.Client(server.address, token=token)
            assert refusal(lambda client=client: push(client, [("k", 1)])) is kind
            assert refusal(lambda client=client: client.worker("q").run(print)) is kind
            assert refusal(lambda client=client: client.admin().purge_queue("q")) is kind


@pytest.fixture(scope="module")
def tracer():
    trace.set_tracer_provider(TracerProvider())
    return trace.get_tracer("test")


def test_the_senders_span_is_the_parent_of_the_handlers(client, workers, tracer):
    with tracer.start_as_current_span("send") as sender:
        push(client, [("traced", 1)])
    push(client, [("untraced", 1)])
    spans = {}
    with workers.running(lambda event: spans.update({event.key: trace.get_current_span()})):
        wait_until_empty(client)
    parent, sent = spans["traced"].parent, sender.get_span_context()
    assert (parent.trace_id, parent.span_id) == (sent.trace_id, sent.span_id)
    assert spans["untraced"] is trace.INVALID_SPAN


def test_an_emitted_event_carries_the_handlers_span(client, admin, workers, tracer):
    with tracer.start_as_current_span("send"):
        push(client, [("traced", 1)])
    spans = []

    def handle(event):
        spans.append(trace.get_current_span().get_span_context())
        event.emit("out", event.key, 1)

    admin.create_queue("out")
    with workers.running(handle):
        event = eventually("the emitted event", lambda: next(admin.peek("out"), None))
    assert f"{spans[0].trace_id:032x}-{spans[0].span_id:016x}" in event.headers["traceparent"]


def test_a_users_own_stubs_load_beside_the_sdk(tmp_path):
    protos = [str(path) for path in (REPOSITORY / "proto").rglob("*.proto")]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{REPOSITORY / 'proto'}"]
    subprocess.run([*protoc, f"--python_out={tmp_path}", *protos], check=True)
    code = "from keylane.v1 import producer_pb2; import keylane; producer_pb2.Event, keylane.Client"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=TIMEOUT)


def test_the_limits_are_the_servers():
    source = (
        (REPOSITORY / "crates/keylane-core/src/limits.rs")
        .read_text()
        .replace("Duration::from_secs", "")
    )
    theirs = dict(re.findall(r"pub const (\w+): \w+ = (.*);", source))
    ours = {name: value for name, value in vars(_limits).items() if name.isupper()}
    assert ours == {name: eval(theirs[name], dict(ours)) for name in ours}
