"""A worker's options, and the `Hello` that tells them to the server."""

import os
import socket
from dataclasses import dataclass

from .. import _limits
from .._log import log
from .._proto import worker_pb2 as pb
from .._transport.servers import Servers
from .stop import Stop


@dataclass(frozen=True)
class WorkerOptions:
    """The options of `Client.worker` and of its `run` methods. docs/python.md describes them."""

    servers: Servers
    queue: str
    name: str | None
    concurrency: int | None
    max_inbox: int
    min_priority: int
    stop: Stop | None
    # The most events in one call of the handler, and whether they may have different keys.
    max_events: int = 1
    across_keys: bool = False

    def __post_init__(self) -> None:
        _limits.check_queue(self.queue)
        _limits.check_range("max_inbox", self.max_inbox, 1, _limits.INBOX_EVENTS)
        if self.concurrency is not None:
            _limits.check_range("concurrency", self.concurrency, 1, self.max_inbox)
        _limits.check_range("min_priority", self.min_priority, 0, _limits.TOP_PRIORITY)
        _limits.check_text("the worker's name", self.name or "", _limits.NAME_BYTES)
        _limits.check_range("the size of a batch", self.max_events, 1, self.max_inbox)

    @property
    def max_calls(self) -> int:
        """How many calls of the handler may run at once."""
        return self.concurrency or (1 if self.across_keys else 16)

    def explain_drain(self) -> None:
        """Tells whoever has pressed Ctrl-C why the worker does not stop at once."""
        if self.stop is None:
            message = "the worker of %r waits for its handlers: signal again to cancel them"
            log.warning(message, self.queue)

    def hello(self) -> pb.Hello:
        keys = self.max_events if self.across_keys else 1
        return pb.Hello(
            queue=self.queue,
            worker=self.name or f"{socket.gethostname()}-{os.getpid()}",
            concurrency=min(self.max_calls * keys, self.max_inbox),
            batch=pb.BatchSize(events=self.max_events, keys=keys) if self.max_events > 1 else None,
            max_inbox=self.max_inbox,
            min_priority=self.min_priority,
        )
