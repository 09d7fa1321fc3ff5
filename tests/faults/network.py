"""A network of the run's own: each host has a namespace, and a bridge joins them."""

import contextlib
import subprocess
from collections.abc import Iterator, Sequence

# The host of this process, and so of the HTTP and SQS clients.
HERE = "here"


def run(*command: str) -> None:
    subprocess.run(command, check=True)


class Network:
    def __init__(self, hosts: Sequence[str]) -> None:
        # These addresses are set aside for tests of networks (RFC 2544).
        self.addresses = {host: f"198.18.0.{n}" for n, host in enumerate([*hosts, HERE], 1)}
        run("ip", "netns", "add", "bridge")
        self._run_on("bridge", "ip link add hub up type bridge")
        run("ip", "netns", "attach", HERE, "1")
        for host, address in self.addresses.items():
            if host != HERE:
                run("ip", "netns", "add", host)
            link = f"ip link add name to-{host} up master hub type veth peer name eth0 netns {host}"
            self._run_on("bridge", link)
            self._run_on(host, f"ip address add {address}/24 dev eth0")
            self._run_on(host, "ip link set eth0 up")
            self._run_on(host, "ip link set lo up")

    def launcher(self, host: str) -> list[str]:
        """The start of a command that runs on `host`."""
        return ["nsenter", f"--net=/run/netns/{host}"]

    @contextlib.contextmanager
    def cut(self, source: str, target: str) -> Iterator[None]:
        """Sends packets to a hardware address that nobody has, so they vanish without an error."""
        neighbour = f"{self.addresses[target]} dev eth0"
        self._run_on(source, f"ip neighbour replace {neighbour} lladdr 02:00:00:00:00:01")
        yield
        self._run_on(source, f"ip neighbour delete {neighbour}")

    @contextlib.contextmanager
    def slow(self, host: str, kilobits: int) -> Iterator[None]:
        """What the host sends beyond this rate waits for up to a second, or is dropped."""
        self._run_on(
            host, f"tc qdisc add dev eth0 root tbf rate {kilobits}kbit burst 4k latency 1s"
        )
        yield
        self._run_on(host, "tc qdisc delete dev eth0 root")

    def _run_on(self, host: str, command: str) -> None:
        run(*self.launcher(host), *command.split())
