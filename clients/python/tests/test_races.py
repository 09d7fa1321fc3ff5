"""Messages that cross on the wire, in orders that a real server gives only by chance."""

import threading
import time

from support import PATIENCE

from keylane import Error, ErrorKind, Event, Failure, Receipt
from keylane._producer.batch import Entry
from keylane._producer.outbox import Options, Outbox
from keylane._proto import error_pb2, producer_pb2
from keylane._proto import worker_pb2 as pb
from keylane._transport.stream import Link, Wish
from keylane._worker.inbox import Inbox
from keylane._worker.lease import RunningKeys

OUTAGE = Error(ErrorKind.UNAVAILABLE, "gone")


class Desk:
    """An inbox, with a clock and one handler that the test moves."""

    def __init__(self, grace=0):
        self.now, self.inbox = 0.0, Inbox(pb.Hello(queue="q"), RunningKeys(), lambda: None)
        self.connect(grace)

    def connect(self, grace):
        self.inbox.opened()
        requests = self.requests()
        self.hear(grace=None if grace is None else {"seconds": grace})
        return requests

    def wait_until(self, time):
        """Runs the timers on time, and returns what they sent."""
        requests = self.requests()
        while self.now < time:
            self.now = min(self.now + 0.125, time)
            requests += self.requests()
        return requests

    def hear(self, **response):
        self.inbox.received(pb.WorkResponse(**response), self.now)

    def lease(self, key, token, ids, **more):
        events = [pb.LeasedEvent(id=id) for id in ids]
        self.hear(
            leases=[pb.Lease(key=key, token=token, ttl={"seconds": 30}, events=events, **more)]
        )

    def take(self):
        return self.inbox.take(self.now, 1, False)

    def run(self, failure=None):
        ids = []
        while job := self.take():
            ids.append(job[0].id)
            self.inbox.finish(job, failure)
        return ids

    def requests(self):
        return [pb.WorkRequest.FromString(each) for each in self.inbox.poll(self.now)]


def test_an_extension_that_crosses_the_last_ack_goes_on_with_the_new_state():
    desk = Desk()
    desk.lease("k", 7, [1], state=b"old")
    job = desk.take()
    job[0].set_state(b"new")
    desk.inbox.finish(job, None)
    [request] = desk.requests()
    desk.lease("k", 7, [2], follows_id=1)
    desk.hear(confirmed=request.sequence)
    assert [(event.id, event.state) for event in desk.take()] == [(2, b"new")]


def test_an_extension_that_crosses_a_nack_or_a_release_is_void():
    for failure in (Failure("no"), Failure.postpone(0)):
        desk = Desk()
        desk.lease("k", 7, [1])
        desk.run(failure)
        assert len(desk.requests()) == 1
        desk.lease("k", 7, [2], follows_id=1)
        assert (desk.run(), desk.requests()) == ([], [])


def test_an_extension_with_a_gap_is_handed_back():
    desk = Desk()
    desk.lease("k", 7, [3], follows_id=2)
    assert desk.run() == []
    assert [release.token for release in desk.requests()[0].releases] == [7]


def test_leases_take_turns_but_for_the_one_that_keeps_running():
    desk = Desk()
    desk.lease("a", 1, [10, 11])
    desk.lease("b", 2, [20, 21])
    desk.lease("deep", 3, [30, 31], keep_running=True)
    assert desk.run() == [30, 31, 10, 20, 11, 21]
    [request] = desk.requests()
    assert sorted(ack.through_id for ack in request.acks) == [11, 21, 31]
    desk.hear(confirmed=request.sequence)
    assert not desk.inbox._leases


def test_a_recall_takes_a_running_lease_when_its_handler_returns():
    desk = Desk()
    desk.lease("a", 1, [10, 11])
    desk.lease("b", 2, [20])
    job = desk.take()
    desk.hear(recalled=[1, 2, 99])
    assert [release.token for release in desk.requests()[0].releases] == [2]
    desk.inbox.finish(job, None)
    assert desk.run() == []
    [request] = desk.requests()
    assert [ack.through_id for ack in request.acks] == [10]
    assert [(it.token, it.unstarted) for it in request.releases] == [(1, True)]


def test_only_a_confirmed_renewal_keeps_a_lease():
    for confirmed in (True, False):
        desk = Desk()
        desk.lease("a", 1, [10])
        desk.lease("waiting", 2, [20])
        [event] = desk.take()
        desk.now = 10
        [request] = desk.requests()
        assert {renewal.token for renewal in request.renewals} == {1, 2}
        desk.hear(confirmed=request.sequence if confirmed else 0)
        desk.now = 31
        assert bool(desk.take()) == confirmed
        desk.requests()
        assert event.is_lost != confirmed


def test_a_lost_lease_is_answered_and_its_handler_acks_nothing():
    desk = Desk()
    desk.lease("k", 7, [1, 2])
    job = desk.take()
    desk.hear(lost=[7])
    desk.inbox.finish(job, None)
    [request] = desk.requests()
    assert not request.acks
    assert [(it.token, it.unstarted) for it in request.releases] == [(7, False)]
    assert desk.run() == []
    desk.hear(lost=[7])
    assert not any(request.releases for request in desk.requests())


def test_the_goodbye_waits_for_leases_that_were_under_way():
    desk = Desk()
    desk.inbox.drain()
    [drain] = desk.requests()
    desk.lease("k", 7, [1])
    desk.hear(confirmed=drain.sequence)
    [release] = desk.requests()
    assert (drain.drain, len(release.releases), desk.inbox.wish()) == (True, 1, Wish.REST)
    desk.hear(confirmed=release.sequence)
    assert desk.inbox.wish() is Wish.HANG_UP


def test_last_acks_that_are_not_confirmed_are_an_error():
    desk = Desk()
    desk.lease("k", 7, [1])
    desk.run()
    desk.inbox.drain()
    desk.requests()
    desk.inbox.ended(OUTAGE)
    assert "not confirmed" in str(desk.inbox.error)


def test_a_last_ack_that_was_stale_is_an_error():
    desk = Desk(grace=5)
    desk.lease("k", 7, [1])
    desk.run()
    desk.inbox.drain()
    [request] = desk.requests()
    desk.hear(lost=[7], confirmed=request.sequence)
    assert "not confirmed" in str(desk.inbox.error)


def test_a_new_stream_names_what_has_started_and_repeats_what_is_unconfirmed():
    desk = Desk(grace=5)
    desk.lease("a", 1, [10, 11, 12])
    job = desk.take()
    job[0].set_state(b"new")
    desk.inbox.finish(job, None)
    [running] = desk.take()
    desk.lease("failed", 2, [20, 21])
    desk.run(Failure("no"))
    desk.lease("unstarted", 3, [30])
    [before] = desk.requests()
    desk.inbox.ended(OUTAGE)
    desk.now = 0.1
    hello, again = desk.connect(5)
    resume = hello.hello.resume
    assert (hello.sequence, resume.stream, len(resume.worker_id)) == (1, 2, 16)
    assert {held.token: held.ids for held in resume.leases} == {1: [10, 11], 2: [20]}
    assert (again.acks, again.nacks) == (before.acks, before.nacks)
    assert again.acks[0].state == b"new"
    desk.inbox.finish([running], None)
    assert desk.run() == []
    desk.lease("a", 1, [12], follows_id=11)
    assert desk.run() == [12]


def test_leases_are_lost_when_the_next_server_cannot_resume_them():
    desk = Desk(grace=5)
    desk.lease("k", 7, [1])
    [event] = desk.take()
    desk.inbox.ended(OUTAGE)
    assert not event.is_lost
    desk.connect(None)
    assert event.is_lost


def test_a_lease_from_a_quiet_shard_starts_when_that_shard_confirms_it():
    desk = Desk(grace=5)
    desk.hear(confirmed_by_shard=[1, 1], confirmed=1)
    desk.now = 60
    desk.lease("even", 2, [20])
    desk.lease("odd", 3, [30])
    assert desk.run() == []
    [renewal] = desk.requests()
    desk.hear(confirmed_by_shard=[1, renewal.sequence])
    assert desk.run() == [30]


def test_silence_moves_the_stream_and_then_stops_the_handler_within_the_grace():
    desk = Desk(grace=5)
    desk.lease("k", 7, [1])
    [event] = desk.take()
    assert len(desk.wait_until(2.875)) == 2
    assert desk.inbox.wish() is Wish.OPEN
    desk.wait_until(3)
    assert desk.inbox.wish() is Wish.MOVE
    desk.inbox.ended(OUTAGE)
    desk.wait_until(4.375)
    assert (event.is_lost, desk.inbox.holds_leases()) == (False, True)
    desk.wait_until(4.5)
    assert (event.is_lost, desk.inbox.holds_leases()) == (True, False)
    [held] = desk.connect(5)[0].hello.resume.leases
    assert (held.token, held.ids) == (7, [])


def test_a_handler_that_never_heard_of_a_possible_loss_has_its_ack_judged_by_the_server():
    for heard in (False, True):
        desk = Desk(grace=5)
        desk.lease("k", 7, [1])
        job = desk.take()
        desk.wait_until(4.5)
        assert not heard or job[0].is_lost
        desk.inbox.finish(job, None)
        [request] = desk.requests()
        assert (len(request.acks), len(request.releases)) == (not heard, heard)


def test_a_process_that_stood_still_asks_before_it_stops_a_handler():
    for confirmed in (True, False):
        desk = Desk(grace=5)
        desk.lease("k", 7, [1])
        [event] = desk.take()
        desk.now = 8
        [renewal] = desk.requests()
        desk.hear(confirmed=renewal.sequence if confirmed else 0)
        desk.wait_until(9)
        assert event.is_lost != confirmed
        assert ["GIL" in cause for cause in desk.inbox.losses] == ([] if confirmed else [True])


class Line:
    """An outbox that sends each event in a batch of its own."""

    def __init__(self):
        self.now, self.outbox = 0.0, Outbox(Options("q", producer_pb2.ACKS_QUORUM, 0, 1, 1000, 100))
        self.connect()

    def connect(self):
        self.outbox.opened()
        self.outbox.received(producer_pb2.PushStreamResponse(credit=16), self.now)

    def send(self, *names):
        for name in names:
            self.outbox.add(Entry(Event(name[0], name), name.encode(), 1), self.now)
        return [producer_pb2.PushStreamRequest.FromString(r) for r in self.outbox.poll(self.now)]

    def answer(self, sequence, code=None):
        response = producer_pb2.PushStreamResponse(sequence=sequence, first_id=sequence)
        if code:
            response.exceptions.add().result.error.code = code
        self.outbox.received(response, self.now)

    def outcomes(self):
        return {
            entry.event.value: "ok" if isinstance(it, Receipt) else (it.kind.name, it.fate_unknown)
            for entry, it in self.outbox.settled
        }


def payloads(requests):
    return [event.payload.decode() for request in requests for event in request.events]


def test_a_resend_is_the_same_request():
    line = Line()
    first = line.send("a1", "a2")
    line.answer(1)
    line.outbox.ended(OUTAGE)
    line.connect()
    assert line.send() == first[1:]


def test_a_refused_key_waits_for_its_events_in_flight_and_no_other_key_does():
    line = Line()
    line.send("a1", "a2")
    line.answer(1, error_pb2.ERROR_CODE_KEY_FULL)
    assert payloads(line.send("a3", "b1")) == ["b1"]
    line.answer(2, error_pb2.ERROR_CODE_BEHIND_REFUSED)
    [again] = line.send()
    assert (payloads([again]), again.batch.seen) == (["a1"], 2)


def test_a_later_refusal_does_not_clear_up_an_unanswered_batch():
    line = Line()
    line.send("a1")
    line.outbox.ended(OUTAGE)
    line.connect()
    line.send("b1")
    line.outbox.ended(Error(ErrorKind.FORBIDDEN, "no"))
    assert line.outcomes() == {"a1": ("FORBIDDEN", True), "b1": ("FORBIDDEN", False)}


def test_one_batch_timing_out_does_not_cut_a_younger_one_short():
    line = Line()
    line.send("a1")
    line.now = 90
    line.send("b1")
    line.now = 101
    line.send()
    line.answer(1)
    line.answer(2)
    assert line.outcomes() == {"a1": ("TIMED_OUT", True), "b1": "ok"}


def test_after_a_timeout_the_unstored_go_on_under_a_new_id():
    line = Line()
    [old] = line.send("a1")
    line.now = 90
    line.send("a2", "b1")
    line.outbox.ended(Error(ErrorKind.SERVER_FULL, "full"))
    line.now = 101
    line.send()
    assert line.outcomes() == {"a1": ("SERVER_FULL", False), "a2": ("BEHIND_REFUSED", False)}
    line.connect()
    [new] = line.send()
    assert (payloads([new]), new.batch.sequence) == (["b1"], 1)
    assert new.batch.producer_id != old.batch.producer_id


def test_nothing_new_is_sent_until_the_batches_that_timed_out_are_fenced():
    line = Line()
    old = line.send("a1", "a2")
    line.now = 101
    line.send()
    for _ in range(2):
        line.outbox.ended(OUTAGE)
        line.connect()
        fences = line.send("a3")
        assert ([it.batch for it in fences], payloads(fences)) == ([it.batch for it in old], [])
    line.answer(1)
    assert line.send() == []
    line.answer(2)
    assert payloads(line.send()) == ["a3", "a3"]


def test_a_timer_that_is_almost_due_still_wakes_the_link():
    class Impatient:
        polls = 0

        def poll(self, now):
            self.polls += 1
            if self.polls % 2:
                link.wake()
            return []

        def wish(self):
            return Wish.REST if self.polls < 5000 else Wish.QUIT

        def wake_at(self):
            return time.monotonic() + self.polls % 100 / 1e7

    link = Link(None, "a test", "", pb.WorkResponse, Impatient(), threading.Lock())
    link.thread.start()
    link.thread.join(PATIENCE)
    assert not link.thread.is_alive()
