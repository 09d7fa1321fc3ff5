"""A client's servers: their addresses and credentials, and which of them to try first."""

import os
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import grpc

from .. import _limits
from .._clock import monotonic
from .._errors import Error, ErrorKind, is_network_failure
from .channel import Channel

_ADDRESS = re.compile(r"(?:(https?)://)?((?:[\w.-]+|\[[0-9A-Fa-f:.]+\]):(\d{1,5}))/?", re.ASCII)
# How long a server is avoided after a failure to reach it.
_UNREACHABLE_FOR = 10.0
_CHANNEL_OPTIONS = (
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Despite its name, this is the connect timeout. It is short, so that an address that drops
    # packets does not keep the client from trying the others.
    ("grpc.min_reconnect_backoff_ms", 3_000),
    # Each channel gets its own TCP connection, so backpressure on a push never delays an ack.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
)


@dataclass(frozen=True, kw_only=True)
class Tls:
    """How to connect with TLS. Certificates and keys are PEM, as bytes.

    `ca` replaces the authorities that gRPC trusts by default. `cert` and `key` identify this
    client for mutual TLS. `domain` is the name in the server's certificate, if that is not the
    address's host.
    """

    ca: bytes | None = field(default=None, repr=False)
    cert: bytes | None = field(default=None, repr=False)
    key: bytes | None = field(default=None, repr=False)
    domain: str | None = None

    def __post_init__(self) -> None:
        for name, pem in (("ca", self.ca), ("cert", self.cert), ("key", self.key)):
            if pem is not None and not (isinstance(pem, bytes) and b"-----BEGIN " in pem):
                message = f"Tls.{name} must be the bytes of a PEM file: use Path(...).read_bytes()"
                raise Error(ErrorKind.CONFIG, message)
        if (self.cert is None) != (self.key is None):
            raise Error(ErrorKind.CONFIG, "mutual TLS needs both Tls.cert and Tls.key")


@dataclass(frozen=True, eq=False)
class Connection:
    """A gRPC channel to the server that has this index among the client's addresses."""

    index: int
    address: str
    channel: Channel


class Servers:
    """A server or a cluster's members. `preferred` is the index of the one to try first."""

    def __init__(
        self,
        addresses: str | Sequence[str] | None,
        token: str | None,
        tls: Tls | None,
        timeout: float,
    ) -> None:
        if addresses is None:
            addresses = os.environ.get("KEYLANE_SERVER") or "127.0.0.1:7420"
        listed = addresses if isinstance(addresses, str) else ",".join(addresses)
        self._targets = [_parse_address(address.strip(), tls) for address in listed.split(",")]
        self.preferred = 0
        self._unreachable_at: dict[int, float] = {}
        if token is not None and not re.fullmatch(r"[ -~]+", token.strip()):
            raise Error(ErrorKind.CONFIG, "the token must be one line of plain text")
        self._metadata = (("authorization", f"Bearer {token.strip()}"),) if token else ()
        _limits.check_range("timeout", timeout, 0.001, _limits.LONGEST_DURATION)
        self.timeout = timeout

    def __len__(self) -> int:
        return len(self._targets)

    def connect(self, index: int) -> Connection:
        """Returns a new channel to one of the servers. It does no I/O until it is used."""
        address, tls = self._targets[index]
        # Without the scheme, gRPC would read a host called "unix" as a socket's path.
        target = f"dns:///{address}"
        if tls is None:
            channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        else:
            name = [("grpc.ssl_target_name_override", tls.domain)] if tls.domain else []
            credentials = grpc.ssl_channel_credentials(tls.ca, tls.key, tls.cert)
            channel = grpc.secure_channel(target, credentials, [*_CHANNEL_OPTIONS, *name])
        return Connection(index, address, Channel(channel, self._metadata))

    def reachable(self, members: Sequence[str]) -> list[int]:
        """Returns the indexes of those `members` that are among the client's addresses.

        It leaves out a member that was recently unreachable. The other nodes can forward to it.
        """
        since = monotonic() - _UNREACHABLE_FOR
        indexes = {
            address: index
            for index, (address, _) in enumerate(self._targets)
            if self._unreachable_at.get(index, since) <= since
        }
        return [indexes[member] for member in members if member in indexes]

    def mark_failed(self, connection: Connection, error: Error) -> None:
        """Prefers the next server after an outage, unless another call has already moved on."""
        if is_network_failure(error):
            self._unreachable_at[connection.index] = monotonic()
        if self.preferred == connection.index:
            count, since = len(self._targets), monotonic() - _UNREACHABLE_FOR
            others = [(connection.index + step) % count for step in range(1, count)]
            # Recently unreachable servers come last, in the order in which they failed.
            self.preferred = min(
                others,
                key=lambda index: max(self._unreachable_at.get(index, since), since),
                default=connection.index,
            )


def _parse_address(address: str, tls: Tls | None) -> tuple[str, Tls | None]:
    match = _ADDRESS.fullmatch(address)
    if match is None or not 0 < int(match[3]) < 1 << 16:
        message = f"{address!r} is not an address: write HOST:PORT, as in 127.0.0.1:7420"
        raise Error(ErrorKind.CONFIG, message)
    return match[2], tls or (Tls() if match[1] == "https" else None)


def backoff(failures: int) -> float:
    """Returns an exponential delay, with jitter so that clients do not all retry together."""
    return min(0.01 * 2.0 ** min(failures, 10), 1.0) * random.uniform(0.5, 1.0)
