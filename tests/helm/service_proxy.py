"""Stands in for kube-proxy: passes each connection to a Service on to one of its ready pods."""

import random
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from commands import run
from control_plane import BRIDGE, ControlPlane


def serve(api: ControlPlane) -> None:
    """Listens at the address of each of the chart's Services. Never returns."""
    known = {"None"}
    while True:
        services = api.get("/api/v1/services?labelSelector=app.kubernetes.io/name=keylane")
        for service in services["items"]:
            if (address := service["spec"]["clusterIP"]) not in known:
                known.add(address)
                run("ip", "address", "add", f"{address}/16", "dev", BRIDGE)
                for port in service["spec"]["ports"]:
                    threading.Thread(target=listen, args=[api, service, port], daemon=True).start()
        time.sleep(0.5)


def listen(api: ControlPlane, service: Any, port: Any) -> None:
    listener = socket.create_server((service["spec"]["clusterIP"], port["port"]))
    namespace, name = service["metadata"]["namespace"], service["metadata"]["name"]
    while True:
        client, _ = listener.accept()
        targets = api.endpoints(namespace, name, port["name"])
        threading.Thread(target=relay, args=[client, targets], daemon=True).start()


def relay(client: socket.socket, targets: list[tuple[str, int]]) -> None:
    with (
        client,
        suppress(OSError, IndexError),
        socket.create_connection(random.choice(targets)) as server,
    ):
        threading.Thread(target=copy, args=[client, server], daemon=True).start()
        copy(server, client)


def copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while data := source.recv(65536):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
