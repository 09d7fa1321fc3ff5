"""What the clients of one round did and saw. Both checkers read only this.

Times are seconds on the machine's clock, which no fault changes. An operation took effect, if at
all, after `called`. Unless its outcome is unknown, it did so before `returned`.
"""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

Outcome = Literal["ok", "refused", "unknown"]


@dataclass(slots=True, kw_only=True)
class Push:
    """An event that was sent or emitted. Its name is unique in its queue."""

    queue: str
    key: str
    event: str
    called: float
    returned: float = 0
    # A cancelled timer counts as refused, and an emitted event as unknown.
    outcome: Outcome = "unknown"
    # The events of one sender and key must stay in order.
    sender: str = ""
    is_timer: bool = False


@dataclass(slots=True, kw_only=True)
class Ack:
    """An ack, or an SQS delete. An SDK does not tell the outcome of its acks."""

    event: str
    called: float
    returned: float = 0
    outcome: Outcome = "unknown"
    # If set, the ack makes the event's name the key's state.
    sets_state: bool = False
    emits: list[Push] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Delivery:
    event: str
    # The SDKs' drivers do not report ids.
    id: int | None = None
    # The key's state, if it came with this event.
    state: str | None = None
    seen: float


@dataclass(slots=True, kw_only=True)
class Lease:
    """A lease, or the messages of one group in an SQS receive."""

    queue: str
    key: str
    client: str
    # SQS has no tokens, and gets 0.
    token: int
    # A lease on a stream was not asked for, and gets 0.
    called: float
    deliveries: list[Delivery] = field(default_factory=list)
    acks: list[Ack] = field(default_factory=list)
    # The spans of time in which the client was entitled to believe that it had the key.
    held: list[tuple[float, float]] = field(default_factory=list)


@dataclass
class History:
    """When it is checked, the queues were empty at `ended`."""

    pushes: list[Push] = field(default_factory=list)
    leases: list[Lease] = field(default_factory=list)
    ended: float = 0

    def all_pushes(self) -> list[Push]:
        return self.pushes + [it for lease in self.leases for a in lease.acks for it in a.emits]

    def save(self, path: Path) -> None:
        def members(record: Any) -> dict[str, Any]:
            return {it.name: getattr(record, it.name) for it in fields(record)}

        path.write_text(json.dumps(self, default=members))
