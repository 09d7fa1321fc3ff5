"""The inbox and the send queue, fed messages in orders that a real server gives only by chance."""

import threading

import pytest
from support import TIMEOUT, prepared

from keylane import Error, ErrorKind, Failure
from keylane._clock import monotonic
from keylane._producer.block import EVENT_OVERHEAD, for_each_event
from keylane._producer.send_queue import ProducerOptions, SendQueue
from keylane._proto import error_pb2, producer_pb2
from keylane._proto import worker_pb2 as pb
from keylane._transport.stream import Action, StreamDriver
from keylane._worker.inbox import Inbox

OUTAGE = Error(ErrorKind.UNAVAILABLE, "gone")


class InboxHarness:
    """An inbox, for which the test plays the server, the clock and one handler."""

    def __init__(self, grace=0):
        self.now, self.inbox = 0.0, Inbox(pb.Hello(queue="q"), set())
        self.connect(grace)

    def connect(self, grace):
        self.inbox.on_connect()
        requests = self.requests()
        self.receive(grace=None if grace is None else {"seconds": grace})
        return requests

    def wait_until(self, time):
        """Runs the timers on time, and returns what they sent."""
        requests = self.requests()
        while self.now < time:
            self.now = min(self.now + 0.125, time)
            requests += self.requests()
        return requests

    def receive(self, **response):
        self.inbox.on_response(pb.WorkResponse(**response), self.now)

    def lease(self, key, token, ids, **more):
        events = [pb.LeasedEvent(id=id) for id in ids]
        self.receive(
            leases=[pb.Lease(key=key, token=token, ttl={"seconds": 30}, events=events, **more)]
        )

    def take(self):
        return self.inbox.take(self.now, 1, False)

    def run(self, failure=None):
        ids = []
        while events := self.take():
            ids.append(events[0].id)
            self.inbox.finish(events, failure)
        return ids

    def requests(self):
        return [pb.WorkRequest.FromString(each) for each in self.inbox.poll(self.now)]


def test_an_extension_that_crosses_the_last_ack_goes_on_with_the_new_state():
    worker = InboxHarness()
    worker.lease("k", 7, [1], state=b"old")
    events = worker.take()
    events[0].set_state(b"new")
    worker.inbox.finish(events, None)
    [request] = worker.requests()
    worker.lease("k", 7, [2], follows_id=1)
    worker.receive(confirmed=request.sequence)
    assert [(event.id, event.state) for event in worker.take()] == [(2, b"new")]


def test_an_extension_that_crosses_a_nack_or_a_release_is_void():
    for failure in (Failure("no"), Failure.postpone(0)):
        worker = InboxHarness()
        worker.lease("k", 7, [1])
        worker.run(failure)
        assert len(worker.requests()) == 1
        worker.lease("k", 7, [2], follows_id=1)
        assert (worker.run(), worker.requests()) == ([], [])


def test_an_extension_with_a_gap_is_handed_back():
    worker = InboxHarness()
    worker.lease("k", 7, [3], follows_id=2)
    assert worker.run() == []
    assert [release.token for release in worker.requests()[0].releases] == [7]


def test_leases_take_turns_but_for_the_one_that_keeps_running():
    worker = InboxHarness()
    worker.lease("a", 1, [10, 11])
    worker.lease("b", 2, [20, 21])
    worker.lease("deep", 3, [30, 31], keep_running=True)
    assert worker.run() == [30, 31, 10, 20, 11, 21]
    [request] = worker.requests()
    assert sorted(ack.through_id for ack in request.acks) == [11, 21, 31]
    worker.receive(confirmed=request.sequence)
    assert not worker.inbox._leases


def cancel_in_next_event(worker, *names):
    [event] = worker.take()
    for name in names:
        event.cancel_timer(name)
    return worker.inbox.finish([event], None)


def sent_cancels(requests):
    return [list(ack.cancel_timers) for request in requests for ack in request.acks]


def test_a_key_waits_for_its_cancellation_and_later_acks_do_not_repeat_it():
    worker = InboxHarness()
    worker.lease("k", 7, [1, 2, 3])
    cancel_in_next_event(worker)
    [earlier] = worker.wait_until(0.125)
    cancel_in_next_event(worker, "a", "b", "a")
    [cancelling] = worker.requests()
    assert sent_cancels([earlier, cancelling]) == [[], ["a", "b"]]
    worker.receive(confirmed=earlier.sequence)
    worker.lease("other", 8, [10])
    assert worker.run() == [10]
    worker.receive(confirmed=cancelling.sequence)
    assert worker.run() == [3]
    assert sent_cancels(worker.requests()) == [[], []]


def test_a_new_stream_repeats_only_the_unconfirmed_cancellations():
    worker = InboxHarness(grace=10)
    worker.lease("k", 7, [1, 2, 3])
    cancel_in_next_event(worker, "confirmed")
    worker.receive(confirmed=worker.requests()[-1].sequence)
    cancel_in_next_event(worker, "sent")
    assert sent_cancels(worker.requests()) == [["sent"]]
    worker.inbox.on_disconnect(OUTAGE)
    worker.now += 0.125
    requests = worker.connect(10)
    assert sent_cancels(requests) == [["sent"]]
    worker.lease("k", 7, [3], follows_id=2)
    assert worker.run() == []
    worker.receive(confirmed=requests[-1].sequence)
    assert worker.run() == [3]


def test_an_ack_that_cancels_a_timer_ends_its_turn_and_is_not_collected():
    worker, events = in_a_turn()
    worker.requests()
    worker.inbox.finish(events, None)
    events = worker.take()
    assert worker.requests() == []
    events[0].cancel_timer("a")
    assert worker.inbox.continue_turn(events, 0) is None
    assert worker.inbox.finish(events, None)
    assert sent_cancels(worker.requests()) == [["a"]]


def test_a_handler_cannot_cancel_bad_names_or_more_than_an_ack_holds():
    worker = InboxHarness()
    worker.lease("k", 7, [1])
    [event] = worker.take()
    for number in [*range(32768), 0]:
        event.cancel_timer(str(number))
    for name, message in [("", "empty"), ("a" * 257, "257 bytes"), ("more", "at most 32768")]:
        with pytest.raises(Error, match=message):
            event.cancel_timer(name)


def in_a_turn():
    """Returns a worker, and the running call of a key that has events left and an unsent ack."""
    worker = InboxHarness()
    worker.lease("k", 7, [1, 2, 3, 4])
    worker.inbox.finish(worker.take(), None)
    return worker, worker.take()


def test_a_fast_handler_keeps_its_key_for_a_turn_and_each_ack_can_go_at_once():
    worker, events = in_a_turn()
    events = worker.inbox.continue_turn(events, 0.00005)
    assert [event.id for event in events] == [3]
    assert worker.inbox.continue_turn(events, 0.0002) is None
    assert [ack.through_id for ack in worker.requests()[0].acks] == [2]
    # With nothing left to report, only `finish` would get the next ack sent.
    assert worker.inbox.continue_turn(events, 0.00005) is None


@pytest.mark.parametrize("cause", ["recall", "loss", "drain", "fail"])
def test_a_turn_starts_no_event_once_its_key_must_stop(cause):
    worker, events = in_a_turn()
    worker.lease("other", 8, [9])
    worker.inbox.finish(worker.take(), None)
    {
        "recall": lambda: worker.receive(recalled=[7]),
        "loss": lambda: worker.receive(lost=[7]),
        "drain": worker.inbox.drain,
        "fail": lambda: events[0].fail("no"),
    }[cause]()
    assert worker.inbox.continue_turn(events, 0) is None


@pytest.mark.parametrize(("leases", "interval"), [(3, 0.002), (20, 0.01)])
def test_acks_are_collected_for_longer_while_many_leases_wait(leases, interval):
    worker = InboxHarness()
    for token in range(1, leases + 1):
        worker.lease(f"k{token}", token, [token])
    worker.inbox.finish(worker.take(), None)
    assert len(worker.requests()) == 1
    worker.inbox.finish(worker.take(), None)
    assert (worker.requests(), worker.inbox.poll_at()) == ([], interval)
    # Once the handlers have nothing left to do, the acks go at once.
    worker.run()
    assert len(worker.requests()[0].acks) == leases - 1


def test_a_recall_takes_a_running_lease_when_its_handler_returns():
    worker = InboxHarness()
    worker.lease("a", 1, [10, 11])
    worker.lease("b", 2, [20])
    events = worker.take()
    worker.receive(recalled=[1, 2, 99])
    assert [release.token for release in worker.requests()[0].releases] == [2]
    worker.inbox.finish(events, None)
    assert worker.run() == []
    [request] = worker.requests()
    assert [ack.through_id for ack in request.acks] == [10]
    assert [(it.token, it.unstarted) for it in request.releases] == [(1, True)]


def test_only_a_confirmed_renewal_keeps_a_lease():
    for confirmed in (True, False):
        worker = InboxHarness()
        worker.lease("a", 1, [10])
        worker.lease("waiting", 2, [20])
        [event] = worker.take()
        worker.now = 10
        [request] = worker.requests()
        assert {renewal.token for renewal in request.renewals} == {1, 2}
        worker.receive(confirmed=request.sequence if confirmed else 0)
        worker.now = 31
        assert bool(worker.take()) == confirmed
        worker.requests()
        assert event.is_lost != confirmed


def test_a_lost_lease_is_answered_and_its_handler_acks_nothing():
    worker = InboxHarness()
    worker.lease("k", 7, [1, 2])
    events = worker.take()
    worker.receive(lost=[7])
    worker.inbox.finish(events, None)
    [request] = worker.requests()
    assert not request.acks
    assert [(it.token, it.unstarted) for it in request.releases] == [(7, False)]
    assert worker.run() == []
    worker.receive(lost=[7])
    assert not any(request.releases for request in worker.requests())


def test_a_drain_waits_for_leases_that_were_in_flight():
    worker = InboxHarness()
    worker.inbox.drain()
    [drain] = worker.requests()
    worker.lease("k", 7, [1])
    worker.receive(confirmed=drain.sequence)
    [release] = worker.requests()
    assert (drain.drain, len(release.releases), worker.inbox.action()) == (True, 1, Action.IDLE)
    worker.receive(confirmed=release.sequence)
    assert worker.inbox.action() is Action.HALF_CLOSE


def test_last_acks_that_are_not_confirmed_are_an_error():
    worker = InboxHarness()
    worker.lease("k", 7, [1])
    worker.run()
    worker.inbox.drain()
    worker.requests()
    worker.inbox.on_disconnect(OUTAGE)
    assert "not confirmed" in str(worker.inbox.error)


def test_a_last_ack_that_was_stale_is_an_error():
    worker = InboxHarness(grace=5)
    worker.lease("k", 7, [1])
    worker.run()
    worker.inbox.drain()
    [request] = worker.requests()
    worker.receive(lost=[7], confirmed=request.sequence)
    assert "not confirmed" in str(worker.inbox.error)


def test_a_new_stream_names_what_has_started_and_repeats_what_is_unconfirmed():
    worker = InboxHarness(grace=5)
    worker.lease("a", 1, [10, 11, 12])
    events = worker.take()
    events[0].set_state(b"new")
    worker.inbox.finish(events, None)
    [running] = worker.take()
    worker.lease("failed", 2, [20, 21])
    worker.run(Failure("no"))
    worker.lease("unstarted", 3, [30])
    [before] = worker.requests()
    worker.inbox.on_disconnect(OUTAGE)
    worker.now = 0.1
    hello, again = worker.connect(5)
    resume = hello.hello.resume
    assert (hello.sequence, resume.stream, len(resume.worker_id)) == (1, 2, 16)
    assert {held.token: held.ids for held in resume.leases} == {1: [10, 11], 2: [20]}
    assert (again.acks, again.nacks) == (before.acks, before.nacks)
    assert again.acks[0].state == b"new"
    worker.inbox.finish([running], None)
    assert worker.run() == []
    worker.lease("a", 1, [12], follows_id=11)
    assert worker.run() == [12]


def test_a_new_stream_gives_the_attempt_of_the_first_event_that_it_names():
    for is_confirmed, expected in ((False, ([1, 2], 3)), (True, ([2], 1))):
        worker = InboxHarness(grace=5)
        events = [pb.LeasedEvent(id=id, attempt=3 if id == 1 else 1) for id in range(1, 100)]
        worker.receive(leases=[pb.Lease(key="k", token=7, ttl={"seconds": 30}, events=events)])
        worker.inbox.finish(worker.take(), None)
        running = worker.take()
        [request] = worker.requests()
        worker.receive(confirmed=request.sequence if is_confirmed else 0)
        worker.inbox.on_disconnect(OUTAGE)
        [held] = worker.connect(5)[0].hello.resume.leases
        assert (held.ids, held.attempt) == expected
        worker.inbox.finish(running, None)
        assert worker.run() == []


def test_leases_are_lost_when_the_next_server_cannot_resume_them():
    worker = InboxHarness(grace=5)
    worker.lease("k", 7, [1])
    [event] = worker.take()
    worker.inbox.on_disconnect(OUTAGE)
    assert not event.is_lost
    worker.connect(None)
    assert event.is_lost


def test_a_lease_from_a_quiet_shard_starts_when_that_shard_confirms_it():
    worker = InboxHarness(grace=5)
    worker.receive(confirmed_by_shard=[1, 1], confirmed=1)
    worker.now = 60
    worker.lease("even", 2, [20])
    worker.lease("odd", 3, [30])
    assert worker.run() == []
    [renewal] = worker.requests()
    worker.receive(confirmed_by_shard=[1, renewal.sequence])
    assert worker.run() == [30]


def test_silence_moves_the_stream_and_then_stops_the_handler_within_the_grace():
    worker = InboxHarness(grace=5)
    worker.lease("k", 7, [1])
    [event] = worker.take()
    assert len(worker.wait_until(2.875)) == 2
    assert worker.inbox.action() is Action.CONNECT
    worker.wait_until(3)
    assert worker.inbox.action() is Action.SWITCH_SERVER
    worker.inbox.on_disconnect(OUTAGE)
    worker.wait_until(4.375)
    assert (event.is_lost, worker.inbox.has_valid_leases()) == (False, True)
    worker.wait_until(4.5)
    assert (event.is_lost, worker.inbox.has_valid_leases()) == (True, False)
    [held] = worker.connect(5)[0].hello.resume.leases
    assert (held.token, held.ids) == (7, [])


def test_a_handler_that_never_heard_of_a_possible_loss_has_its_ack_judged_by_the_server():
    for has_seen in (False, True):
        worker = InboxHarness(grace=5)
        worker.lease("k", 7, [1])
        events = worker.take()
        worker.wait_until(4.5)
        assert not has_seen or events[0].is_lost
        worker.inbox.finish(events, None)
        [request] = worker.requests()
        assert (len(request.acks), len(request.releases)) == (not has_seen, has_seen)


def test_a_process_that_was_paused_asks_before_it_stops_a_handler():
    for confirmed in (True, False):
        worker = InboxHarness(grace=5)
        worker.lease("k", 7, [1])
        [event] = worker.take()
        worker.now = 8
        [renewal] = worker.requests()
        worker.receive(confirmed=renewal.sequence if confirmed else 0)
        worker.wait_until(9)
        assert event.is_lost != confirmed
        assert ["GIL" in cause for cause in worker.inbox.losses] == ([] if confirmed else [True])


class SendQueueHarness:
    """A send queue that by default sends each event in a batch of its own."""

    def __init__(self, batch_events=1):
        options = ProducerOptions("q", producer_pb2.ACKS_QUORUM, 0, batch_events, 1 << 20, 100)
        self.now, self.send_queue = 0.0, SendQueue(options)
        self.connect()

    def connect(self):
        self.send_queue.on_connect()
        self.send_queue.on_response(producer_pb2.PushStreamResponse(credit=16), self.now)

    def send(self, *names):
        for name in names:
            event = prepared(name[0], name)
            self.send_queue.add(event, len(event[2]) + EVENT_OVERHEAD, self.now)
        return [
            producer_pb2.PushStreamRequest.FromString(r) for r in self.send_queue.poll(self.now)
        ]

    def answer(self, sequence, code=None):
        response = producer_pb2.PushStreamResponse(sequence=sequence, first_id=sequence)
        if code:
            response.exceptions.add().result.error.code = code
        self.send_queue.on_response(response, self.now)

    def outcomes(self):
        return {
            event.value: (it.kind.name, it.fate_unknown) if isinstance(it, Error) else "ok"
            for entry, outcome in self.send_queue.outcomes
            for (*_, event), it in zip(entry.events, for_each_event(entry, outcome), strict=True)
        }


def payloads(requests):
    return [event.payload.decode() for request in requests for event in request.events]


def test_a_resend_is_the_same_request():
    producer = SendQueueHarness()
    first = producer.send("a1", "a2")
    producer.answer(1)
    producer.send_queue.on_disconnect(OUTAGE)
    producer.connect()
    assert producer.send() == first[1:]


def test_a_batch_is_not_resent_after_a_long_suspension():
    producer = SendQueueHarness()
    producer.send("a1")
    producer.now += 2 * 3600
    producer.send_queue.on_disconnect(OUTAGE)
    producer.connect()
    assert payloads(producer.send()) == []
    assert producer.outcomes() == {"a1": ("TIMED_OUT", True)}


def test_a_refused_key_waits_for_its_events_in_flight_and_no_other_key_does():
    producer = SendQueueHarness()
    producer.send("a1", "a2")
    producer.answer(1, error_pb2.ERROR_CODE_KEY_FULL)
    assert payloads(producer.send("a3", "b1")) == ["b1"]
    producer.answer(2, error_pb2.ERROR_CODE_BEHIND_REFUSED)
    [again] = producer.send()
    assert (payloads([again]), again.batch.seen) == (["a1"], 2)


def test_events_that_were_accepted_together_still_fail_alone():
    producer = SendQueueHarness(batch_events=3)
    sent = producer.send("a1", "b1", "c1", "a2", "b2")
    assert [payloads([request]) for request in sent] == [["a1", "b1", "c1"], ["a2", "b2"]]
    assert payloads(producer.send("c2", "a3")) == ["c2", "a3"]
    producer.answer(1, error_pb2.ERROR_CODE_KEY_BANNED)
    producer.answer(2, error_pb2.ERROR_CODE_BEHIND_REFUSED)
    behind = ("BEHIND_REFUSED", False)
    stored = dict.fromkeys(["b1", "c1", "b2"], "ok")
    assert producer.outcomes() == {"a1": ("KEY_BANNED", False), "a2": behind, **stored}


def test_an_event_does_not_time_out_with_an_older_one_that_waits_beside_it():
    producer = SendQueueHarness(batch_events=100)
    producer.send_queue.on_disconnect(OUTAGE)
    producer.send("a1")
    producer.now = 90
    producer.send("b1")
    producer.now = 101
    producer.send()
    assert producer.outcomes() == {"a1": ("TIMED_OUT", False)}


def test_a_later_refusal_does_not_clear_up_an_unanswered_batch():
    producer = SendQueueHarness()
    producer.send("a1")
    producer.send_queue.on_disconnect(OUTAGE)
    producer.connect()
    producer.send("b1")
    producer.send_queue.on_disconnect(Error(ErrorKind.FORBIDDEN, "no"))
    assert producer.outcomes() == {"a1": ("FORBIDDEN", True), "b1": ("FORBIDDEN", False)}


def test_one_batch_timing_out_does_not_cut_a_younger_one_short():
    producer = SendQueueHarness()
    producer.send("a1")
    producer.now = 90
    producer.send("b1")
    producer.now = 101
    producer.send()
    producer.answer(1)
    producer.answer(2)
    assert producer.outcomes() == {"a1": ("TIMED_OUT", True), "b1": "ok"}


def test_after_a_timeout_the_unstored_go_on_under_a_new_id():
    producer = SendQueueHarness()
    [old] = producer.send("a1")
    producer.now = 90
    producer.send("a2", "b1")
    producer.send_queue.on_disconnect(Error(ErrorKind.SERVER_FULL, "full"))
    producer.now = 101
    producer.send()
    assert producer.outcomes() == {"a1": ("SERVER_FULL", False), "a2": ("BEHIND_REFUSED", False)}
    producer.connect()
    [new] = producer.send()
    assert (payloads([new]), new.batch.sequence) == (["b1"], 1)
    assert new.batch.producer_id != old.batch.producer_id


def test_nothing_new_is_sent_until_the_batches_that_timed_out_are_fenced():
    producer = SendQueueHarness()
    old = producer.send("a1", "a2")
    producer.now = 101
    producer.send()
    for _ in range(2):
        producer.send_queue.on_disconnect(OUTAGE)
        producer.connect()
        fences = producer.send("a3")
        assert ([it.batch for it in fences], payloads(fences)) == ([it.batch for it in old], [])
    producer.answer(1)
    assert producer.send() == []
    producer.answer(2)
    assert payloads(producer.send()) == ["a3", "a3"]


def test_a_timer_that_is_almost_due_still_wakes_the_driver():
    class BusyMachine:
        polls = 0

        def poll(self, now):
            self.polls += 1
            if self.polls % 2:
                driver.wake()
            return []

        def action(self):
            return Action.IDLE if self.polls < 5000 else Action.STOP

        def poll_at(self):
            return monotonic() + self.polls % 100 / 1e7

    driver = StreamDriver(None, "a test", BusyMachine(), threading.Lock())
    driver.thread.start()
    driver.thread.join(TIMEOUT)
    assert not driver.thread.is_alive()
