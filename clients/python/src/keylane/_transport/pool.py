"""The connections of one producer or worker, and the choice of node for each of its streams.

Any node forwards a stream to the shard's leader, but connecting to the leader saves that hop.
"""

import random
import threading
from collections import Counter

import grpc

from .._proto import cluster_pb2 as pb
from .servers import Connection, Servers

_LOCATE = "/keylane.v1.ClusterService/LocateQueue"
_LOCATE_TIMEOUT = 1.0
# The server gives a connection the flow-control window of four streams. With more streams on it,
# those that the server has stopped reading could use up the window and block the others.
_STREAMS_PER_CONNECTION = 4


class ConnectionPool:
    """Shares connections among the streams to one queue. Release each one that you acquire."""

    def __init__(self, servers: Servers, queue: str) -> None:
        self.servers, self._queue = servers, queue
        self._lock = threading.Lock()
        self._streams: Counter[Connection] = Counter()
        # Connections that still have streams, but must get no new ones.
        self._broken: set[Connection] = set()

    def acquire(self, index: int) -> Connection:
        """Returns a connection to the server with this index. Does not block."""
        with self._lock:
            usable = (
                it
                for it, count in self._streams.items()
                if it.index == index and count < _STREAMS_PER_CONNECTION and it not in self._broken
            )
            connection = next(usable, None) or self.servers.connect(index)
            self._streams[connection] += 1
            return connection

    def acquire_leader(self, shard: int | None) -> tuple[Connection, int | None]:
        """Returns a connection to the leader of `shard`, and the queue's number of shards if known.

        With `None`, any shard's leader will do. If no suitable leader is among the client's
        addresses, the connection goes to the preferred server. Blocks while it asks that server.
        """
        connection = self.acquire(self.servers.preferred)
        if shard is None and len(self.servers) == 1:
            return connection, None
        request = pb.LocateQueueRequest(queue=self._queue).SerializeToString()
        try:
            decode = pb.LocateQueueResponse.FromString
            leaders = connection.channel.call(_LOCATE, request, decode, _LOCATE_TIMEOUT).leaders
        except grpc.RpcError:
            # If the cause persists, the stream fails too and reports it.
            return connection, None
        wanted = leaders if shard is None else leaders[shard : shard + 1]
        index = random.choice(self.servers.reachable(wanted) or [connection.index])
        if index != connection.index:
            self.release(connection)
            connection = self.acquire(index)
            self.servers.preferred = index
        return connection, len(leaders) or None

    def release(self, connection: Connection, *, is_broken: bool = False) -> None:
        """Gives a connection back. It closes when its last stream has released it."""
        with self._lock:
            self._streams[connection] -= 1
            if self._streams[connection]:
                if is_broken:
                    self._broken.add(connection)
                return
            del self._streams[connection]
            self._broken.discard(connection)
        connection.channel.close()
