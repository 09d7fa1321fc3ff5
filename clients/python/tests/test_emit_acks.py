"""How the inbox puts emitted events in acks, with the test as the server."""

import pytest
from test_state_machines import OUTAGE, InboxHarness

from keylane import Error, ErrorKind, Failure, Timer


def emit_in_next_event(worker, *payloads, state=None, failure=None):
    [event] = worker.take()
    for payload in payloads:
        event.emit("out", "k", payload)
    if state is not None:
        event.set_state(state)
    worker.inbox.finish([event], failure)


def sent(worker):
    return worker.wait_until(worker.now + 0.125)


def acks(requests):
    return [ack for request in requests for ack in request.acks]


def emits(requests):
    return [(ack.through_id, [it.event.payload for it in ack.emit]) for ack in acks(requests)]


def reconnect(worker):
    worker.inbox.on_disconnect(OUTAGE)
    worker.now += 0.125
    return worker.connect(10)


def test_acks_are_merged_until_they_are_sent_and_then_repeated_as_they_were():
    worker = InboxHarness(grace=10)
    worker.lease("k", 7, [1, 2, 3, 4, 5, 6])
    emit_in_next_event(worker, "a", state=b"one")
    emit_in_next_event(worker, "b", "c")
    first = sent(worker)
    assert emits(first) == [(2, [b"a", b"b", b"c"])]
    emit_in_next_event(worker, "d")
    second = sent(worker)
    assert emits(second) == [(3, [b"d"])]
    emit_in_next_event(worker, "e", state=b"two")
    emit_in_next_event(worker, state=b"three")

    again = reconnect(worker)
    assert acks(again)[:2] == acks(first + second)
    assert emits(again)[2:] == [(4, [b"e"]), (5, [])]
    assert [ack.state for ack in acks(again)] == [b"one", b"one", b"two", b"three"]
    assert acks(reconnect(worker)) == acks(again)


def test_a_confirmed_ack_is_not_repeated():
    worker = InboxHarness(grace=10)
    worker.lease("k", 7, [1, 2, 3])
    emit_in_next_event(worker, "a")
    [first] = sent(worker)
    emit_in_next_event(worker, "b")
    sent(worker)
    worker.receive(confirmed=first.sequence)
    emit_in_next_event(worker, "c")
    assert emits(sent(worker)) == [(3, [b"c"])]
    assert emits(reconnect(worker)) == [(2, [b"b"]), (3, [b"c"])]


@pytest.mark.parametrize("failure", [Failure("no"), Failure.postpone(0)])
def test_a_failure_follows_the_emits_of_the_events_before_it(failure):
    worker = InboxHarness(grace=10)
    worker.lease("k", 7, [1, 2])
    emit_in_next_event(worker, "kept")
    emit_in_next_event(worker, "undone", failure=failure)
    for requests in (sent(worker), reconnect(worker)):
        assert emits(requests) == [(1, [b"kept"])]
        assert len(requests[-1].nacks) + len(requests[-1].releases) == 1


def test_a_list_emits_in_the_order_of_its_events_and_each_ack_has_its_own_state():
    worker = InboxHarness()
    worker.lease("k", 7, [1, 2, 3])
    first, second, third = events = worker.inbox.take(0, 10, False)
    second.emit("out", "k", "b")
    first.emit("out", "k", "a")
    first.set_state(b"new")
    third.set_state(b"")
    worker.inbox.finish(events, None)
    requests = sent(worker)
    assert emits(requests) == [(2, [b"a", b"b"]), (3, [])]
    assert [(it.HasField("state"), it.state) for it in acks(requests)] == [
        (True, b"new"),
        (True, b""),
    ]


@pytest.mark.parametrize(("count", "size"), [(1000, 0), (3, 2**20)])
def test_requests_stay_within_the_limits_and_the_nack_comes_last(count, size):
    worker, last = InboxHarness(), 8 if size else 110
    worker.lease("k", 7, range(1, last + 1))
    events = worker.inbox.take(0, last, False)
    for event in events:
        for _ in range(count):
            event.emit("o", "", bytes(size))
    events[-1].fail("planned")
    worker.inbox.finish(events, None)
    requests = []
    while more := sent(worker):
        requests += more
        worker.receive(confirmed=more[-1].sequence)
    assert [(it.through_id, len(it.emit)) for it in acks(requests)] == [
        (id, count) for id in range(1, last)
    ]
    assert max(it.ByteSize() for it in requests) < 16 << 20
    assert max(sum(len(ack.emit) for ack in it.acks) for it in requests) <= 100_000
    assert [len(it.nacks) for it in requests] == [0] * (len(requests) - 1) + [1]
    assert not worker.inbox._leases


@pytest.mark.parametrize("relief", ["confirmed", "lost"])
def test_no_event_starts_while_too_many_emits_are_unconfirmed(relief):
    worker = InboxHarness()
    worker.lease("k", 7, range(1, 33))
    for _ in range(32):
        emit_in_next_event(worker, bytes(2**20))
    worker.lease("other", 8, [40])
    [request] = sent(worker)
    assert worker.run() == []
    worker.receive(**{relief: request.sequence if relief == "confirmed" else [7]})
    assert worker.run() == [40]


def test_a_lost_lease_sends_none_of_its_emits():
    worker = InboxHarness(grace=10)
    worker.lease("k", 7, [1, 2])
    emit_in_next_event(worker, "a")
    worker.receive(lost=[7])
    assert emits(sent(worker) + reconnect(worker)) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"queue": ""}, "not a queue name"),
        ({"queue": "a b"}, "not a queue name"),
        ({"queue": "q" * 129}, "129 bytes"),
        ({"key": "k" * 1025}, "1025 bytes"),
        ({"payload": bytes(2**20 + 1)}, "the payload"),
        ({"headers": {str(n): "" for n in range(65)}}, "number of headers"),
        ({"delay": -1}, "the delay"),
        ({"delay": 1, "timer": Timer(after=1)}, "both"),
        ({"key": "", "timer": Timer(name="t", after=1)}, "needs a key"),
    ],
)
def test_a_bad_emit_is_refused_at_the_call_and_spoils_no_other(arguments, message):
    worker = InboxHarness()
    worker.lease("k", 7, [1])
    [event] = worker.take()
    event.emit("out", "k", "good")
    with pytest.raises(Error, match=message) as raised:
        event.emit(**{"queue": "out", "key": "k", "payload": b"", **arguments})
    assert raised.value.kind is ErrorKind.INVALID
    worker.inbox.finish([event], None)
    assert emits(sent(worker)) == [(1, [b"good"])]


@pytest.mark.parametrize(
    ("count", "size", "message"), [(1000, 0, "1000 events"), (3, 2**20, "4194304 bytes")]
)
def test_one_event_emits_only_up_to_the_limits(count, size, message):
    worker = InboxHarness()
    worker.lease("k", 7, [1])
    [event] = worker.take()
    for _ in range(count):
        event.emit("out", "k", bytes(size))
    with pytest.raises(Error, match=message):
        event.emit("out", "k", bytes(size))


@pytest.mark.parametrize("kind", [ErrorKind.FORBIDDEN, ErrorKind.INVALID])
def test_a_refused_ack_stops_the_worker(kind):
    worker = InboxHarness(grace=10)
    worker.lease("k", 7, [1])
    emit_in_next_event(worker, "a")
    sent(worker)
    worker.inbox.on_disconnect(Error(kind, "refused"))
    assert (worker.inbox.error.kind, worker.inbox.action().name) == (kind, "STOP")
