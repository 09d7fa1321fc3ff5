"""The libraries of Standard Webhooks accept Keylane's signatures, and only the right ones."""

import base64
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import keylane
import pytest
from keylane.testing import Server

HERE = Path(__file__).parent
RECEIVERS = {
    "python": [sys.executable, str(HERE / "receiver.py")],
    "javascript": ["node", str(HERE / "receiver.js")],
}
PAYLOADS = [b"{}", ' {"name": "Zoë 🎈"}\r\n'.encode(), b'"' + b"x." * 500_000 + b'"']


def new_secret(size: int) -> str:
    return "whsec_" + base64.b64encode(os.urandom(size)).decode()


KNOWN, SHORT, LONG = new_secret(32), new_secret(24), new_secret(64)


@pytest.fixture(scope="module", params=RECEIVERS)
def url(request: pytest.FixtureRequest) -> Iterator[str]:
    """The URL of a receiver that has the secret `KNOWN`."""
    with subprocess.Popen([*RECEIVERS[request.param], KNOWN], stdout=subprocess.PIPE) as receiver:
        try:
            assert receiver.stdout
            yield f"http://127.0.0.1:{int(receiver.stdout.readline())}"
        finally:
            receiver.kill()


def failures(server: Server, url: str, secrets: list[str]) -> list[str]:
    """Sends `PAYLOADS`, signed with `secrets`, and returns the reason for each that failed."""

    def run(*arguments: str, stdin: str = "") -> str:
        command = [os.environ["KEYLANE_BINARY"], *arguments, "--server", server.address]
        return subprocess.check_output(command, input=stdin, text=True, timeout=60)

    run("queue", "create", "q", "--set", "max_attempts=1", "--set", "on_exhausted=skip")
    with keylane.Client(server.address).producer("q") as producer:
        for payload in PAYLOADS:
            producer.send("a.b", payload)
    flags = ["--url", url, "--secret-file", "/dev/stdin", "--until-empty"]
    run("work", "q", *flags, stdin="\n".join(secrets))
    return [letter["reason"] for letter in json.loads(run("dead", "list", "q", "--json"))]


@pytest.mark.parametrize(
    "secrets", [[KNOWN], [KNOWN, SHORT], [LONG, KNOWN]], ids=["alone", "first", "last"]
)
def test_a_receiver_accepts_its_secret(
    keylane_server: Server, url: str, secrets: list[str]
) -> None:
    assert failures(keylane_server, url, secrets) == []


def test_a_receiver_refuses_other_secrets(keylane_server: Server, url: str) -> None:
    refusal = f"POST to {url}: status 401 Unauthorized"
    assert failures(keylane_server, url, [SHORT, LONG]) == [refusal] * len(PAYLOADS)
