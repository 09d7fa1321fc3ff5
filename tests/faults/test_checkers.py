"""The checkers accept what the promises allow, and fail on planted faults."""

from collections.abc import Callable
from pathlib import Path

import pytest

import checker
import porcupine
import soak
from history import Ack, Delivery, History, Lease, Outcome, Push


class Story:
    """Writes the history of one key. Each step takes a second, and ends before the next begins."""

    def __init__(self) -> None:
        self.history = History()
        self.now = 0.0

    def push(
        self, event: str, outcome: Outcome = "ok", sender: str = "p", is_timer: bool = False
    ) -> Push:
        push = Push(queue="q", key="k", event=event, called=self.tick(), returned=self.tick())
        push.outcome, push.sender, push.is_timer = outcome, sender, is_timer
        self.history.pushes.append(push)
        return push

    def lease(self, token: int, *events: str, queue: str = "q", state: str | None = None) -> Lease:
        lease = Lease(queue=queue, key="k", client="w", token=token, called=self.tick())
        seen = self.tick()
        lease.deliveries = [Delivery(event=event, seen=seen) for event in events]
        lease.deliveries[0].state = state
        self.history.leases.append(lease)
        return lease

    def ack(self, lease: Lease, event: str, outcome: Outcome = "ok", emit: str = "") -> None:
        ack = Ack(event=event, called=self.tick(), returned=self.tick(), sets_state=True)
        ack.outcome = outcome
        for target in ("left", "right") if emit else ():
            ack.emits.append(Push(queue=target, key="k", event=emit, called=ack.called))
        lease.acks.append(ack)

    def handle(self, token: int, *events: str, queue: str = "q", state: str | None = None) -> Lease:
        lease = self.lease(token, *events, queue=queue, state=state)
        for event in events:
            self.ack(lease, event)
        return lease

    def handle_copies(self, *events: str) -> None:
        self.handle(1, *events, queue="left")
        self.handle(0, *events, queue="right")

    def tick(self) -> float:
        self.now += 0.5
        return self.now


Plot = Callable[[Story], None]
# Each has the checker's complaint, and whether it shows in pushes, leases and acks alone.
FAULTS: list[tuple[Plot, str, bool]] = []
ALLOWED: list[Plot] = []


def fault(complaint: str, porcupine_sees_it: bool = True) -> Callable[[Plot], None]:
    return lambda plot: FAULTS.append((plot, complaint, porcupine_sees_it))


@ALLOWED.append
def pushes_without_an_answer_are_stored_late_or_never(story: Story) -> None:
    story.push("never", "unknown")
    story.push("late", "unknown")
    story.push("a", sender="another")
    story.handle(1, "a", state="")
    story.handle(2, "late", state="a")


@ALLOWED.append
def some_acks_without_an_answer_count(story: Story) -> None:
    for event in "abc":
        story.push(event)
    first = story.lease(1, "a", "b", "c")
    story.ack(first, "a", "unknown", emit="a1")
    story.ack(first, "b", "unknown", emit="b1")
    second = story.lease(2, "b", "c", state="a")
    story.ack(second, "b", emit="b2")
    story.ack(second, "c", "unknown")
    story.handle_copies("a1", "b2")


@ALLOWED.append
def a_frozen_worker_sees_its_lease_late(story: Story) -> None:
    story.push("a")
    holder = story.handle(2, "a")
    holder.held = [(holder.called, story.now + 10)]
    late = story.lease(1, "a")
    late.called, late.held = 0, [(story.now, story.now)]
    story.ack(late, "a", "unknown", emit="a1")


@ALLOWED.append
def a_timer_joins_the_lane_after_a_later_push(story: Story) -> None:
    story.push("timer", is_timer=True)
    story.push("a")
    story.handle(1, "a", "timer")


@fault("b was confirmed, and is lost")
def lost_push(story: Story) -> None:
    for event in "abc":
        story.push(event)
    story.handle(1, "a", "c")


@fault("timer was confirmed, and is lost")
def lost_timer(story: Story) -> None:
    story.push("timer", is_timer=True)


@fault("a came back after its ack was confirmed")
def lost_ack(story: Story) -> None:
    story.push("a")
    story.handle(1, "a")
    story.handle(2, "a")


@fault("a is gone without an ack")
def stale_ack_counts(story: Story) -> None:
    story.push("a")
    story.ack(story.lease(1, "a"), "a", "refused")


@fault("a came back after its ack was confirmed")
def ack_of_an_old_lease_is_confirmed(story: Story) -> None:
    story.push("a")
    old = story.lease(1, "a")
    story.lease(2, "a")
    story.ack(old, "a")
    story.handle(3, "a")


@fault("timer was delivered, but was refused, cancelled or never sent")
def cancelled_timer_fires(story: Story) -> None:
    story.push("timer", "refused", is_timer=True)
    story.handle(1, "timer")


@fault("b overtook a")
def swapped_events(story: Story) -> None:
    story.push("a")
    story.push("b")
    story.handle(1, "b", "a")


@fault("has a gap or a repeat")
def gap_in_a_redelivery(story: Story) -> None:
    for event in "abc":
        story.push(event)
    story.lease(1, "a", "b", "c")
    story.handle(2, "a", "c")
    story.handle(3, "b")


@fault("began before a was acked")
def lease_starts_behind_the_front(story: Story) -> None:
    story.push("a")
    story.push("b")
    first = story.lease(1, "a")
    story.handle(2, "b")
    story.ack(first, "a", "unknown")


@fault("the token does not rise")
def falling_token(story: Story) -> None:
    story.push("a")
    story.lease(2, "a")
    story.handle(1, "a")


@fault("the token does not rise")
def repeated_token(story: Story) -> None:
    story.push("a")
    story.push("b")
    story.handle(1, "a")
    story.handle(1, "b")


@fault("overlaps", porcupine_sees_it=False)
def two_holders(story: Story) -> None:
    story.push("a")
    story.lease(1, "a").held = [(story.now, story.now + 10)]
    story.handle(2, "a").held = [(story.now, story.now)]


@fault("timer was stored twice", porcupine_sees_it=False)
def timer_fires_twice(story: Story) -> None:
    story.push("timer", is_timer=True)
    for id in (1, 2):
        lease = story.lease(id, "timer")
        lease.deliveries[0].id = id
        story.ack(lease, "timer", "unknown")


@fault("its id is not higher", porcupine_sees_it=False)
def falling_id(story: Story) -> None:
    story.push("a")
    story.push("b")
    first, second = story.handle(1, "a", "b").deliveries
    first.id, second.id = 2, 1


@fault("a came with the state 'a'", porcupine_sees_it=False)
def duplicate_reaches_an_sdk(story: Story) -> None:
    story.push("a")
    story.ack(story.lease(1, "a", state=""), "a", "unknown")
    story.ack(story.lease(2, "a", state="a"), "a", "unknown")


@fault("2 acks of a have emitted", porcupine_sees_it=False)
def emitted_twice(story: Story) -> None:
    story.push("a")
    story.ack(story.lease(1, "a"), "a", "unknown", emit="a1")
    story.ack(story.lease(2, "a"), "a", "unknown", emit="a2")
    story.handle_copies("a1", "a2")


@fault("what a emitted is lost", porcupine_sees_it=False)
def lost_emit(story: Story) -> None:
    story.push("a")
    story.ack(story.lease(1, "a"), "a", "unknown", emit="a1")


@fault("an event that the ack of a emitted is lost", porcupine_sees_it=False)
def fan_out_misses_a_target(story: Story) -> None:
    story.push("a")
    story.ack(story.lease(1, "a"), "a", "unknown", emit="a1")
    story.handle(1, "a1", queue="left")


@fault("a stale ack of a has emitted", porcupine_sees_it=False)
def stale_ack_emits(story: Story) -> None:
    story.push("a")
    story.ack(story.lease(1, "a"), "a", "refused", emit="a1")
    story.handle(2, "a")
    story.handle_copies("a1")


@fault("b1 overtook an earlier emitted event", porcupine_sees_it=False)
def swapped_emits(story: Story) -> None:
    story.push("a")
    story.push("b")
    lease = story.lease(1, "a", "b")
    story.ack(lease, "a", emit="a1")
    story.ack(lease, "b", emit="b1")
    story.handle_copies("b1", "a1")


def tell(plot: Plot, folder: Path) -> tuple[History, Path]:
    story, path = Story(), folder / "history.json"
    plot(story)
    story.history.ended = story.tick()
    story.history.save(path)
    return story.history, path


@pytest.mark.parametrize("plot", ALLOWED)
def test_both_checkers_accept_what_is_allowed(plot: Plot, tmp_path: Path) -> None:
    history, path = tell(plot, tmp_path)
    assert checker.check(history) == []
    assert porcupine.check(path) == []


@pytest.mark.parametrize(("plot", "complaint"), [it[:2] for it in FAULTS])
def test_the_checker_names_a_planted_fault(plot: Plot, complaint: str, tmp_path: Path) -> None:
    history, _ = tell(plot, tmp_path)
    assert complaint in "\n".join(checker.check(history))


@pytest.mark.parametrize("plot", [plot for plot, _, is_seen in FAULTS if is_seen])
def test_porcupine_rejects_a_planted_fault(plot: Plot, tmp_path: Path) -> None:
    [verdict] = porcupine.check(tell(plot, tmp_path)[1])
    assert verdict.startswith("q k: the history is not linearizable")


def test_a_timeout_of_porcupine_is_a_failure(tmp_path: Path) -> None:
    def plot(story: Story) -> None:
        """Each of the 2^40 sets of acks must be tried before the lost push is certain."""
        story.push("a")
        story.push("lost")
        leases = [story.lease(0, "a") for _ in range(40)]
        for lease in leases:
            lease.called = leases[0].called
            story.ack(lease, "a", "unknown")

    [verdict] = porcupine.check(tell(plot, tmp_path)[1], timeout="100ms")
    assert verdict.startswith("q k: Porcupine has timed out")


def test_a_soak_allows_a_warm_up_and_a_sawtooth_but_no_leak() -> None:
    samples: soak.Samples = {
        ("node1", "warm-up"): [min(n, 200) for n in range(600)],
        ("node1", "sawtooth"): [100 + n % 50 for n in range(600)],
        ("node1", "leak"): [100 + n / 10 for n in range(600)],
    }
    [growth] = soak.growths(samples)
    assert growth.startswith("node1: leak grew")
