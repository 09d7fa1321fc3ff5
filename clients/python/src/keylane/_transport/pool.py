"""Finding out how many shards a queue has, and connecting to the node that leads one of them.

Any node would pass a stream on, but that costs a hop.
"""

import random
import threading
from collections import Counter

import grpc

from .._proto import cluster_pb2 as pb
from .servers import Connection, Servers

_LOCATE_TIMEOUT = 1.0
# A connection's window at the server is that of four streams. With no more on it, those that the
# server has stopped reading cannot hold back the others.
_STREAMS_PER_CONNECTION = 4


class Locator:
    """The connections of one producer or worker. Each that is dialled must be released."""

    def __init__(self, servers: Servers, queue: str) -> None:
        self.servers, self._queue = servers, queue
        self._lock = threading.Lock()
        self._users: Counter[Connection] = Counter()
        self._broken: set[Connection] = set()

    def dial(self, shard: int | None) -> tuple[Connection, int | None]:
        """A connection, and the count of shards if a server said it. Blocks while it asks.

        It leads to this shard's leader or, with `None`, to that of any shard. If no such leader is
        among the client's addresses, it leads to some other node.
        """
        connection = self.dial_any()
        if shard is None and len(self.servers) == 1:
            return connection, None
        ask: grpc.UnaryUnaryMultiCallable[bytes, pb.LocateQueueResponse]
        ask = connection.channel.unary_unary(
            "/keylane.v1.ClusterService/LocateQueue", None, pb.LocateQueueResponse.FromString
        )
        request = pb.LocateQueueRequest(queue=self._queue).SerializeToString()
        try:
            leaders = list(ask(request, _LOCATE_TIMEOUT, self.servers.metadata).leaders)
        except grpc.RpcError:
            # The stream will tell why.
            return connection, None
        wanted = leaders if shard is None else leaders[shard : shard + 1]
        index = random.choice(self.servers.reachable(wanted) or [connection.index])
        if index != connection.index:
            self.release(connection)
            connection = self._take(index)
            self.servers.preferred = index
        return connection, len(leaders) or None

    def dial_any(self) -> Connection:
        """A connection to the preferred node, whatever it leads. Does not block."""
        return self._take(self.servers.preferred)

    def release(self, connection: Connection, *, is_broken: bool = False) -> None:
        with self._lock:
            self._users[connection] -= 1
            if self._users[connection]:
                if is_broken:
                    self._broken.add(connection)
                return
            del self._users[connection]
            self._broken.discard(connection)
        connection.channel.close()

    def _take(self, index: int) -> Connection:
        with self._lock:
            shared = (
                it
                for it, users in self._users.items()
                if it.index == index and users < _STREAMS_PER_CONNECTION and it not in self._broken
            )
            connection = next(shared, None) or self.servers.dial(index)
            self._users[connection] += 1
            return connection
