import socket
from collections.abc import Iterator

import pytest
from support import Workers, three_nodes

import keylane
from keylane.testing import Server


@pytest.fixture
def client(keylane_server: Server) -> keylane.Client:
    return keylane.Client(keylane_server.address)


@pytest.fixture
def admin(client: keylane.Client) -> keylane.Admin:
    return client.admin()


@pytest.fixture(params=["threads", "asyncio"])
def workers(request: pytest.FixtureRequest, keylane_server: Server) -> Workers:
    return Workers(keylane_server.address, request.param == "asyncio")


@pytest.fixture
def cluster() -> Iterator[list[Server]]:
    with three_nodes() as nodes:
        yield nodes


@pytest.fixture
def dead_address() -> Iterator[str]:
    """A port of our own on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
