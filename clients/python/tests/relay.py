"""A TCP relay in front of a server, with which a test can stall or break connections.

The client or the server may close a connection at any moment. For example, a producer may replace
its first connection when it learns that its queue has several shards. So every method here also
works on a connection that has just ended, and no socket is closed while a thread may still use it.
"""

import contextlib
import socket
import threading
from collections.abc import Iterator
from typing import Literal

from support import eventually

# Types of HTTP/2 frames.
_DATA, _HEADERS = 0, 1


class Relay:
    """Listens on `address`, and forwards each connection to `target`."""

    def __init__(self, target: str) -> None:
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        # What happens to new connections. "hold" accepts them and forwards nothing.
        self._mode: Literal["forward", "refuse", "hold"] = "forward"
        # Every connection that was accepted, including those that have ended.
        self.connections: list[Connection] = []
        self.refused = 0
        # Keeps a connection that is being accepted from escaping `hold` or `cut`.
        self._lock = threading.Lock()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def hold(self) -> list["Connection"]:
        """Stops forwarding on all connections, present and future, and returns the present ones.

        When one side then closes a connection, the other side does not notice.
        """
        with self._lock:
            self._mode = "hold"
            for connection in self.connections:
                connection.is_held = True
            return self.connections.copy()

    def hold_replies(self) -> None:
        """Stops forwarding what the server sends on the present connections."""
        with self._lock:
            for connection in self.connections:
                connection.holds_replies = True

    def cut(self) -> None:
        """Ends all connections, and refuses new ones."""
        with self._lock:
            self._mode = "refuse"
            for connection in self.connections:
                connection.disconnect()

    def resume(self) -> None:
        """Forwards new connections again, and disconnects the clients of those that are held."""
        with self._lock:
            self._mode = "forward"
            for connection in self.connections:
                if connection.is_held:
                    connection.disconnect_client()

    def _accept(self) -> None:
        while True:
            try:
                client, _ = self._listener.accept()
            except ConnectionAbortedError:
                continue
            except OSError:
                return
            with self._lock:
                if self._mode == "refuse":
                    client.close()
                    self.refused += 1
                    continue
                try:
                    server = socket.create_connection(self._target)
                except OSError:
                    client.close()
                else:
                    self.connections.append(Connection(client, server, self._mode == "hold"))

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *_: object) -> None:
        _shut_down(self._listener)
        self._acceptor.join()
        self._listener.close()
        for connection in self.connections:
            connection.close()


class Connection:
    """One client's connection, and the relay's own connection to the server for it."""

    def __init__(self, client: socket.socket, server: socket.socket, is_held: bool) -> None:
        self._client, self._server = client, server
        self.is_held = is_held
        self.holds_replies = False
        # What each side has sent while the connection was held.
        self.from_client, self.from_server = bytearray(), bytearray()
        self._threads = [
            threading.Thread(target=self._forward, args=arguments, daemon=True)
            for arguments in [
                (client, server, self.from_client),
                (server, client, self.from_server),
            ]
        ]
        for thread in self._threads:
            thread.start()

    def send_to_server(self, data: bytes) -> None:
        self._server.sendall(data)

    def deliver_held_request(self, text: bytes) -> None:
        """Sends the server the held HTTP/2 frames up to the one with `text`, and awaits an answer.

        The request thus arrives late, but without the frame that cancels its stream.
        """
        held, skipped = bytes(self.from_client), len(self.from_server)
        self.send_to_server(next(held[:end] for _, end in _frames(held) if text in held[:end]))

        def has_answer() -> bool:
            return any(kind in (_DATA, _HEADERS) for kind, _ in _frames(self.from_server[skipped:]))

        eventually("the server's answer", has_answer)

    def disconnect_client(self) -> None:
        _shut_down(self._client)

    def disconnect_server(self) -> None:
        _shut_down(self._server)

    def disconnect(self) -> None:
        self.disconnect_client()
        self.disconnect_server()

    def close(self) -> None:
        """Ends the threads, and only then frees the sockets that they use."""
        self.disconnect()
        for thread in self._threads:
            thread.join()
        self._client.close()
        self._server.close()

    def _forward(self, source: socket.socket, target: socket.socket, held: bytearray) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if self.is_held or (self.holds_replies and source is self._server):
                    held += data
                else:
                    target.sendall(data)
        if not self.is_held:
            self.disconnect()


def _frames(data: bytes | bytearray) -> Iterator[tuple[int, int]]:
    """The type and the end of each HTTP/2 frame."""
    end = 0
    while end + 9 <= len(data):
        kind, end = data[end + 3], end + 9 + int.from_bytes(data[end : end + 3], "big")
        yield kind, end


def _shut_down(end: socket.socket) -> None:
    # This fails if the peer has reset the connection, which has then ended already.
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
