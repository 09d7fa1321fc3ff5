"""A TCP relay in front of a server, which a test can slow down, break and mend."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, target: str) -> None:
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.connections: list[Connection] = []
        # What becomes of new connections: "pass", "refuse" or "swallow".
        self.mode = "pass"
        self.refused = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def hold(self) -> list["Connection"]:
        """The open connections go silent both ways, and the server does not see them close."""
        held = self.connections.copy()
        for connection in held:
            connection.forwards.clear()
        return held

    def cut(self) -> None:
        """Closes the open connections, and refuses new ones."""
        self.mode = "refuse"
        for connection in self.connections.copy():
            connection.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self.mode == "refuse":
                    client.close()
                    self.refused += 1
                else:
                    server = socket.create_connection(self._target)
                    self.connections.append(Connection(client, server, self.mode == "pass"))

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *_: object) -> None:
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class Connection:
    def __init__(self, client: socket.socket, server: socket.socket, forwards: bool) -> None:
        self.client, self.server = client, server
        self.forwards = threading.Event()
        # What the client has sent while `forwards` was clear, as it was read.
        self.held: list[bytes] = []
        self.answers = b""
        if forwards:
            self.forwards.set()
        for target in (self._upstream, self._downstream):
            threading.Thread(target=target, daemon=True).start()

    def close(self) -> None:
        for end in (self.client, self.server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _upstream(self) -> None:
        with contextlib.suppress(OSError):
            while data := self.client.recv(1 << 16):
                if self.forwards.is_set():
                    self.server.sendall(data)
                else:
                    self.held.append(data)
        if self.forwards.is_set():
            self.close()

    def _downstream(self) -> None:
        with contextlib.suppress(OSError):
            while data := self.server.recv(1 << 16):
                if self.forwards.is_set():
                    self.client.sendall(data)
                else:
                    self.answers += data
        if self.forwards.is_set():
            self.close()
