"""The relay, on which other tests depend, copes with connections that end at any moment."""

import socket

from relay import Relay
from support import TIMEOUT


def test_a_connection_that_has_ended_can_be_held_and_disconnected():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT)
        with Relay(f"127.0.0.1:{server.getsockname()[1]}") as relay:
            host, port = relay.address.split(":")
            socket.create_connection((host, int(port))).close()
            with server.accept()[0] as accepted:
                accepted.settimeout(TIMEOUT)
                assert accepted.recv(1) == b""
            [connection] = relay.hold()
            connection.disconnect_client()
            connection.disconnect_server()
