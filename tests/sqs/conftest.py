import os
import subprocess
from types import SimpleNamespace

import pytest
from keylane.testing import Server

pytest.register_assert_rewrite("support", "comparison")

from support import Queue, connect  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--all-clients", action="store_true", help="also run Node, Go and Java")


def pytest_configure():
    """Keeps every AWS client away from the developer's account, and from the metadata service."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
    )


@pytest.fixture(scope="session")
def server():
    """A server that tests share. Each test has queues of its own."""
    with Server() as server:
        yield server
        assert "panicked" not in server.log()


@pytest.fixture(scope="session", params=["json", "query"])
def sqs(request, server):
    return connect(server.address, request.param)


@pytest.fixture
def standard(sqs):
    return Queue.create(sqs)


@pytest.fixture
def fifo(sqs):
    return Queue.create(sqs, fifo=True)


@pytest.fixture(params=["standard", "fifo"])
def queue(request, sqs):
    return Queue.create(sqs, fifo=request.param == "fifo")


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """The paths of an authority, and of a certificate and key that it signed for 127.0.0.1."""
    directory = tmp_path_factory.mktemp("tls")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc"
    for flags in [
        "-subj /CN=authority -keyout ca-key.pem -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=keylane -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca-key.pem"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ]:
        subprocess.run(f"{request} {flags}".split(), cwd=directory, check=True, capture_output=True)
    return SimpleNamespace(**{it: str(directory / f"{it}.pem") for it in ["ca", "cert", "key"]})
