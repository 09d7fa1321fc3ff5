"""The events that a producer has accepted, and their outcomes.

Work that is done for each event limits the producer's rate. So consecutive events share a `Block`,
and move through a send queue as one `Entry`. An entry is split only when its events part ways.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from .._errors import Error
from .event import Event, Receipt

# About the memory that an event's Python objects take, beyond its encoding.
EVENT_OVERHEAD = 400

# An event's key, dedup id and encoding, and the `Event` if the producer has interceptors. The
# garbage collector soon stops tracking a plain tuple, unlike an instance of a class.
Prepared = tuple[str, str, bytes, Event | None]


@dataclass(slots=True, eq=False)
class Block:
    """Events that were accepted for one shard at almost the same time."""

    accepted_at: float
    # Emptied once all have an outcome, since a confirmation may keep the block for long.
    events: list[Prepared] = field(default_factory=list)
    # By index, or empty until the first is known. Each is set after the interceptors have seen it.
    # A bare number is a stored event's id.
    outcomes: Sequence[int | Receipt | Error | None] = ()
    outcome_count: int = 0
    # By index: what to call when the event gets its outcome.
    callbacks: dict[int, list[Callable[[], None]]] = field(default_factory=dict)
    # The indexes of the failures that have been raised to the code that sent the event.
    reported: set[int] = field(default_factory=set)

    def outcome(self, index: int) -> int | Receipt | Error | None:
        return self.outcomes[index] if self.outcomes else None

    def set_outcomes(self, start: int, outcomes: Sequence[int | Receipt | Error]) -> None:
        """Records the outcomes of the events from index `start` on."""
        self.outcome_count += len(outcomes)
        if len(outcomes) == len(self.events):
            self.outcomes = outcomes
            return
        merged = list(self.outcomes or [None] * len(self.events))
        merged[start : start + len(outcomes)] = outcomes
        self.outcomes = merged


# One event: its block, and its index there.
EventRef = tuple[Block, int]
# What became of an entry: the ids of its events, or else what holds for each of them.
Outcome = range | Receipt | Error


@dataclass(slots=True, eq=False)
class Entry:
    """Consecutive events of a block, from index `start` on, that have no outcome yet."""

    block: Block
    start: int
    events: list[Prepared]
    # What they count for in the buffer and in a batch.
    size: int = 0
    # Set if an earlier event of its key failed while this one was in a batch. If the server does
    # not store this one, it fails with this error instead of being retried.
    earlier_failure: Error | None = None

    @property
    def key(self) -> str:
        """The key of an entry that `split` has returned."""
        [(key, _, _, _)] = self.events
        return key


def split(entries: Iterable[Entry]) -> list[Entry]:
    """Returns an entry for each event, in order."""
    singles = []
    for entry in entries:
        if len(entry.events) == 1:
            singles.append(entry)
            continue
        for index, event in enumerate(entry.events, entry.start):
            _, _, encoded, _ = event
            singles.append(Entry(entry.block, index, [event], len(encoded) + EVENT_OVERHEAD))
    return singles


def for_each_event(entry: Entry, outcome: Outcome) -> Sequence[int | Receipt | Error]:
    return outcome if isinstance(outcome, range) else [outcome] * len(entry.events)


def public_outcome(outcome: int | Receipt | Error) -> Receipt | Error:
    return Receipt(outcome) if isinstance(outcome, int) else outcome
