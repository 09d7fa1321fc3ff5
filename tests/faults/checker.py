"""Checks a history against the promises in docs/delivery.md, pipelines.md and timers.md."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from history import Ack, History, Lease, Push


@dataclass
class Lane:
    """One key's part of a history."""

    pushes: list[Push] = field(default_factory=list)
    leases: list[Lease] = field(default_factory=list)

    @cached_property
    def order(self) -> list[str]:
        """The events as they were first seen. That must be the order in which they were stored."""
        deliveries = [it for lease in self.leases for it in lease.deliveries]
        return list(dict.fromkeys(it.event for it in sorted(deliveries, key=lambda it: it.seen)))

    @cached_property
    def position(self) -> dict[str, int]:
        return {event: position for position, event in enumerate(self.order)}

    @cached_property
    def acks(self) -> dict[str, list[Ack]]:
        """For each event, the acks that may have finished it."""
        acks: dict[str, list[Ack]] = {event: [] for event in self.order}
        for lease in self.leases:
            for ack in lease.acks:
                if ack.outcome != "refused":
                    acks[ack.event].append(ack)
        return acks


Lanes = dict[tuple[str, str], Lane]


def check(history: History) -> list[str]:
    """Returns the broken promises."""
    lanes: Lanes = defaultdict(Lane)
    for push in history.all_pushes():
        lanes[push.queue, push.key].pushes.append(push)
    for lease in history.leases:
        lanes[lease.queue, lease.key].leases.append(lease)
    rules = (nothing_lost, stored_once, in_order, exact_state, one_holder, rising_tokens)
    return [
        f"{queue} {key}: {problem}"
        for (queue, key), lane in lanes.items()
        for problem in itertools.chain(*(rule(lane) for rule in rules), emitted_once(lane, lanes))
    ]


def describe(lease: Lease) -> str:
    first = lease.deliveries[0]
    return f"the lease {lease.token} of {lease.client} on {first.event} at {first.seen:.3f}"


def nothing_lost(lane: Lane) -> Iterator[str]:
    for push in lane.pushes:
        if push.outcome == "ok" and push.event not in lane.position:
            yield f"{push.event} was confirmed, and is lost"
    for event, acks in lane.acks.items():
        if not acks:
            yield f"{event} is gone without an ack"
    for lease in lane.leases:
        for delivery in lease.deliveries:
            acks = lane.acks[delivery.event]
            if any(ack.outcome == "ok" and ack.returned < lease.called for ack in acks):
                yield f"{delivery.event} came back after its ack was confirmed"


def stored_once(lane: Lane) -> Iterator[str]:
    sent = {push.event for push in lane.pushes if push.outcome != "refused"}
    ids: dict[str, set[int]] = defaultdict(set)
    for lease in lane.leases:
        for delivery in lease.deliveries:
            if delivery.id is not None:
                ids[delivery.event].add(delivery.id)
    for event in lane.order:
        if event not in sent:
            yield f"{event} was delivered, but was refused, cancelled or never sent"
        if len(ids[event]) > 1:
            yield f"{event} was stored twice, with the ids {sorted(ids[event])}"
    numbered = [(min(ids[event]), event) for event in lane.order if ids[event]]
    for (earlier_id, earlier), (later_id, later) in itertools.pairwise(numbered):
        if later_id <= earlier_id:
            yield f"{later} follows {earlier}, but its id is not higher"


def in_order(lane: Lane) -> Iterator[str]:
    latest: dict[str, str] = {}
    for push in lane.pushes:
        if push.sender and not push.is_timer and push.event in lane.position:
            earlier = latest.get(push.sender, push.event)
            if lane.position[push.event] < lane.position[earlier]:
                yield f"{push.event} overtook {earlier}"
            latest[push.sender] = push.event
    for lease in lane.leases:
        first = lease.deliveries[0]
        start, events = lane.position[first.event], [it.event for it in lease.deliveries]
        if events != lane.order[start : start + len(events)]:
            yield f"{describe(lease)} has a gap or a repeat: {events}"
        if start and not any(ack.called <= first.seen for ack in lane.acks[lane.order[start - 1]]):
            yield f"{describe(lease)} began before {lane.order[start - 1]} was acked"


def exact_state(lane: Lane) -> Iterator[str]:
    """The state names the previous event. This also finds an event that an SDK got twice."""
    allowed: dict[str, set[str]] = {}
    states = {""}
    for event, acks in lane.acks.items():
        allowed[event] = states
        kept = set() if acks and all(ack.sets_state for ack in acks) else states
        states = kept | {event for ack in acks if ack.sets_state}
    for lease in lane.leases:
        for it in lease.deliveries:
            if it.state is not None and it.state not in allowed[it.event]:
                yield f"{it.event} came with the state {it.state!r}, not {allowed[it.event]}"


def one_holder(lane: Lane) -> Iterator[str]:
    spans = [(start, end, lease) for lease in lane.leases for start, end in lease.held]
    holder, until = None, 0.0
    for start, end, lease in sorted(spans, key=lambda span: span[0]):
        # A client that was slow to wake may glance at a lease that it has already lost.
        is_glance = end <= start and not (holder and 0 < holder.token < lease.token)
        if holder and holder is not lease and start < until and not is_glance:
            yield f"{describe(lease)} overlaps {describe(holder)}, held until {until:.3f}"
        if end > until:
            holder, until = lease, end


def rising_tokens(lane: Lane) -> Iterator[str]:
    leases = sorted((lease for lease in lane.leases if lease.token), key=lambda it: it.token)
    for lower, higher in itertools.pairwise(leases):
        low, high = lower.deliveries[0], higher.deliveries[0]
        is_later = lane.position[low.event] > lane.position[high.event] or lower.called > high.seen
        if is_later or lower.token == higher.token:
            yield f"the token does not rise from {describe(higher)} to {describe(lower)}"


def emitted_once(lane: Lane, lanes: Lanes) -> Iterator[str]:
    """All that one ack of each event emitted has arrived, in order, and nothing of its others."""

    def position(push: Push) -> int | None:
        return lanes[push.queue, push.key].position.get(push.event)

    for lease in lane.leases:
        for ack in lease.acks:
            arrived = [position(push) is not None for push in ack.emits]
            if ack.outcome == "refused" and any(arrived):
                yield f"a stale ack of {ack.event} has emitted"
            if not all(arrived) and (ack.outcome == "ok" or any(arrived)):
                yield f"an event that the ack of {ack.event} emitted is lost"
    latest: dict[tuple[str, str], int] = {}
    for event, acks in lane.acks.items():
        emitted = [ack for ack in acks if any(position(push) is not None for push in ack.emits)]
        if len(emitted) > 1:
            yield f"{len(emitted)} acks of {event} have emitted"
        if acks and not emitted and all(ack.emits for ack in acks):
            yield f"what {event} emitted is lost"
        for push in emitted[0].emits if emitted else []:
            if not push.is_timer and (at := position(push)) is not None:
                if at < latest.get((push.queue, push.key), 0):
                    yield f"{push.event} overtook an earlier emitted event in {push.queue}"
                latest[push.queue, push.key] = at
