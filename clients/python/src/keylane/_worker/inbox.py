"""The worker's side of `Work`: it holds leases, gives their events to handlers, and reports back.

This is a state machine for `StreamDriver`. It does no I/O and reads no clock. Handlers use `take`,
`continue_turn` and `finish`. docs/protocol.md describes the messages.
"""

import math
import os
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

from .. import _limits
from .._errors import Error, ErrorKind
from .._proto import worker_pb2 as pb
from .._transport.stream import Action
from .delivery import Delivery
from .effects import EffectBuffer
from .failure import Failure
from .lease import Lease
from .lease_timing import LeaseTiming, deadlines
from .unconfirmed import Unconfirmed, Update

# Keys take turns after each event, or this often if handlers are faster. A key whose events run in
# a row needs one ack and one extension for all of them.
_TURN = 0.0001
# While handlers have more to do, acks are collected for this long and sent together.
_ACK_INTERVAL = 0.002
# With this many leases waiting for a handler, acks are not urgent and are collected for longer.
# Each request wakes several threads, which compete with the handlers for the GIL.
_BACKLOG_LEASES = 8
_BACKLOG_ACK_INTERVAL = 0.01
# How long a drained worker waits for the server to confirm its last acks.
_SHUTDOWN_TIMEOUT = 10.0
# The estimated size at which a request is full. It is well below what a server or proxy allows.
# The last ack may go beyond it, by what one event has emitted and one call has cancelled.
_REQUEST_BYTES = 256 * _limits.KIB
# A stream counts as stuck when an update has been unconfirmed for this fraction of the grace.
_STUCK_AFTER = 0.4
# A key is handed back for this long if one of our handlers still runs it under a lost lease.
_BUSY_KEY_DELAY = 0.25


class Inbox:
    """The leases of one worker, from their arrival until their last report is confirmed.

    `running_keys` holds the keys that handlers have now. After a lease is lost, its key may arrive
    again while the old handler still runs, even at another inbox of the same worker.

    `wake_handler` is called when an idle handler should call `take`. `on_loss` is called when the
    lease of a running handler is lost. `lock` is the one that callers of these methods hold.
    """

    METHOD = "/keylane.v1.WorkerService/Work"
    RESPONSE = pb.WorkResponse

    def __init__(
        self,
        hello: pb.Hello,
        running_keys: set[str],
        wake_handler: Callable[[], None] = lambda: None,
        on_loss: Callable[[], None] = lambda: None,
        lock: AbstractContextManager[Any] | None = None,
    ) -> None:
        self._hello, self._running_keys = hello, running_keys
        self._wake_handler, self._on_loss = wake_handler, on_loss
        self._worker_id, self._stream_number = os.urandom(16), 0
        self._effects = EffectBuffer(hello.queue, lock or nullcontext())

        # By token. A lease stays here until its last report is confirmed, because until then the
        # server may still extend it.
        self._leases: dict[int, Lease] = {}
        self._ready: OrderedDict[Lease, None] = OrderedDict()
        self._running: set[Lease] = set()
        # Leases that are too old to start until a renewal is confirmed.
        self._awaiting_renewal: set[Lease] = set()
        self._unreported: OrderedDict[Lease, None] = OrderedDict()
        # An unreported ack cancels a timer, so acks are not collected any longer.
        self._has_unsent_cancels = False

        self._timing = LeaseTiming()
        self._polled_at = self._reported_at = -math.inf
        # When some lease next needs a renewal or runs out.
        self._check_at = math.inf
        # A poll that comes much later than this shows that the process was paused.
        self._poll_due = math.inf
        self._shutdown_deadline = math.inf

        # The current stream.
        self._unconfirmed = Unconfirmed()
        self._is_connected = self._is_answered = self._is_stuck = False
        self._must_send_hello = self._sent_drain = False

        # A request must go out at once, even if it is empty.
        self.must_send = False
        self.is_draining = False
        # There will be no more streams.
        self._has_given_up = False
        # What `run` must raise.
        self.error: Error | None = None
        # The keys whose leases were lost while a handler ran, by cause. The caller logs them.
        self.losses: dict[str, list[str]] = {}

    # For handlers.

    def take(self, now: float, max_events: int, across_keys: bool) -> list[Delivery]:
        """Returns the events for one call of a handler: at most `max_events`, each key's in order.

        Unless `across_keys` is set, they all have the same key.
        """
        events: list[Delivery] = []
        limit, ready = max_events, self._ready
        if self._effects.is_full and not self.is_draining:
            # The response that makes room wakes a handler.
            return events
        while ready and len(events) < limit:
            lease = next(iter(ready))
            if max_events > 1:
                # Each failed attempt divides the size by four, so a bad event soon fails alone.
                limit = min(limit, max(max_events >> 2 * max(lease.events[0].attempt - 1, 0), 1))
                if len(events) >= limit:
                    break
            del ready[lease]
            start_by = lease.valid_from + deadlines(lease.ttl, self._timing.grace).start
            if now >= start_by:
                self._awaiting_renewal.add(lease)
            elif lease.loss_seen or lease.key in self._running_keys:
                self._release(lease, 0 if lease.loss_seen else _BUSY_KEY_DELAY)
                self.must_send = True
            else:
                if max_events == 1:
                    lease.turn_ends_at = min(now + _TURN, start_by)
                self._start(lease, limit - len(events), events)
                if not across_keys:
                    break
        # The next idle handler takes the rest, or finds out about the drain.
        if ready or self.is_draining:
            self._wake_handler()
        return events

    def _start(self, lease: Lease, limit: int, events: list[Delivery]) -> None:
        """Appends up to `limit` of the lease's events to `events`."""
        position = lease.succeeded
        if lease.unread:
            lease.read_events(limit)
        for event in islice(lease.events, limit):
            events.append(Delivery(lease, event, position))
            position += 1
        lease.running = position - lease.succeeded
        self._running.add(lease)
        # Events without a key may run at the same time.
        if lease.key:
            self._running_keys.add(lease.key)
        if lease.is_lost:
            self._on_loss()

    def continue_turn(self, events: list[Delivery], now: float) -> list[Delivery] | None:
        """Acks a call that has succeeded, and returns the next event of its key.

        If the key's turn is over, this does nothing and returns `None`. Call `finish` then.
        """
        lease = events[0]._lease
        if now >= lease.turn_ends_at or len(lease.events) < 2 or lease.failures:
            return None
        if self.is_draining or lease.is_recalled or lease.is_lost or lease.loss_seen:
            return None
        # Only `finish` asks for a poll. The first report after a poll needs one, and so does an ack
        # that cancels a timer.
        if not self._unreported or lease.running_cancels or self._effects.is_full:
            return None
        lease.ack(1)
        self._unreported[lease] = None
        return [Delivery(lease, lease.events[0], lease.succeeded)]

    def finish(self, events: list[Delivery], failure: Failure | None) -> bool:
        """Records the result of a handler's call. Returns whether the inbox now needs a poll.

        This wakes no handler, so call `take` next.
        """
        needs_poll = not self._unreported
        for delivery in events:
            lease = delivery._lease
            count, lease.running = lease.running, 0
            if count:
                self._running.discard(lease)
                self._running_keys.discard(lease.key)
                self._record_result(lease, count, failure, len(events) > 1)
                if lease.unconfirmed_cancels:
                    needs_poll = self._has_unsent_cancels = True
        return needs_poll or self.is_draining or not (self._ready or self._running)

    def _record_result(
        self, lease: Lease, count: int, failure: Failure | None, shared: bool
    ) -> None:
        if lease.is_ended:
            return
        # A handler that knew of a loss may have returned early. One that did not know has done its
        # work, so its ack is sent, and the server decides whether the lease is still valid.
        if lease.is_revoked or lease.loss_seen:
            lease.hand_back(count)
            self._release(lease)
        elif failure is not None:
            lease.hand_back(count)
            self._end(lease, lease.report_of(failure, shared))
        elif lease.failures:
            first = min(lease.failures)
            succeeded = first - lease.succeeded
            if succeeded:
                lease.ack(succeeded)
            lease.hand_back(count - succeeded)
            self._end(lease, lease.report_of(lease.failures[first], shared=False))
        else:
            lease.ack(count)
            self._unreported[lease] = None
            if lease.events:
                self._schedule(lease)

    def drain(self) -> None:
        """Starts no more events, and releases every lease that no handler has."""
        self.is_draining = True
        for lease in self._leases.values():
            if lease.events and not lease.running:
                self._release(lease)
        self._wake_handler()

    def abandon_running(self) -> None:
        """Stops waiting for the running handlers. As they may go on, their leases stay out."""
        for lease in self._running:
            lease.hand_back(lease.running)
            lease.mark_lost()
            lease.is_ended = True
        self._running.clear()

    # For the stream driver.

    def on_connect(self) -> None:
        self._is_connected = self._must_send_hello = True
        self.must_send = self._sent_drain = self._is_answered = False
        self._unconfirmed = Unconfirmed()

    def on_response(self, response: pb.WorkResponse, now: float) -> None:
        self._detect_pause(now)
        if response.HasField("grace") or not self._is_answered:
            self._set_grace(response, now)
        for sent in response.leases:
            self._accept(sent, now)
        for token in response.lost:
            # After an expiry, the server sends no more leases until it hears from the worker.
            self.must_send = True
            if lease := self._leases.get(token):
                cause = "the server ended it: a handler_timeout, an expiry, or an operator"
                self._revoke(lease, self._timing.cause_of_loss(lease, cause))
        for token in response.recalled:
            if lease := self._leases.get(token):
                self._recall(lease)
        for update in self._unconfirmed.confirm(response):
            self._confirm(update)
        if response.drain:
            self.drain()
        self._poll_due = now
        if self._ready:
            self._wake_handler()

    def on_disconnect(self, error: Error) -> None:
        self._is_connected = self._is_stuck = False
        leases_are_gone = error.kind in (ErrorKind.EVICTED, ErrorKind.QUEUE_NOT_FOUND)
        is_fatal = not (error.is_retryable or leases_are_gone)
        if is_fatal or leases_are_gone or not self._timing.grace:
            self._revoke_all(str(error))
        for lease in self._leases.values():
            lease.acks_predate_drain |= not (self.is_draining or lease.must_send_ack)
        self._ready.clear()
        self._awaiting_renewal.clear()
        self._leases = {it.token: it for it in self._leases.values() if it.reset_for_new_stream()}
        self._unreported = OrderedDict((it, None) for it in self._leases.values() if it.has_report)
        if is_fatal:
            self.error, self._has_given_up = error, True
            self.drain()

    def shut_down(self, error: Error) -> None:
        self.on_disconnect(error)

    def poll(self, now: float) -> list[bytes]:
        self._detect_pause(now)
        self._polled_at = now
        if self.is_draining and not self._running and not self._has_given_up:
            self._shutdown_deadline = min(self._shutdown_deadline, now + _SHUTDOWN_TIMEOUT)
            if now >= self._shutdown_deadline:
                self._revoke_all(f"no answer in {_SHUTDOWN_TIMEOUT} s")
                self._is_connected, self._has_given_up = False, True
        renewals = self._check_leases(now) if now >= self._check_at else []
        requests = []
        if self._may_send():
            if self._must_send_hello:
                requests.append(self._hello_request(now))
                # The hello renews every lease that it names.
                renewals = []
            is_urgent = renewals or self.must_send or self.is_draining != self._sent_drain
            if is_urgent or now >= self._report_at():
                requests += self._report_requests(renewals, now)
            self._is_stuck = now >= self._stuck_at()
        self.must_send = False
        self._poll_due = max(self._check_at, now)
        return [request.SerializeToString() for request in requests]

    def action(self) -> Action:
        if self._is_stuck:
            return Action.SWITCH_SERVER
        if not self.is_draining:
            return Action.CONNECT
        if self._is_connected:
            # Leases may arrive until the drain is confirmed, and each must be released.
            is_busy = self._running or self._unreported or not self._unconfirmed.is_empty
            return Action.HALF_CLOSE if self._sent_drain and not is_busy else Action.IDLE
        has_acks = any(lease.unconfirmed_acks for lease in self._leases.values())
        may_resume = self._timing.grace and (self._running or has_acks or self.has_valid_leases())
        if may_resume and not self._has_given_up:
            return Action.CONNECT
        return Action.IDLE if self._running else Action.STOP

    def poll_at(self) -> float:
        poll_at = min(self._shutdown_deadline, self._check_at)
        return min(poll_at, self._report_at(), self._stuck_at()) if self._may_send() else poll_at

    @property
    def is_busy(self) -> bool:
        """Whether a handler has events."""
        return bool(self._running)

    def has_valid_leases(self) -> bool:
        """Whether reconnecting soon would save some lease."""
        return any(
            not lease.is_lost and self._polled_at < self._timing.stop_at(lease)
            for lease in self._leases.values()
        )

    # The life of a lease.

    def _accept(self, sent: pb.Lease, now: float) -> None:
        """Takes in a new lease, or an extension of a known one."""
        lease = self._leases.get(token := sent.token)
        if lease is None:
            ttl = sent.ttl
            seconds = ttl.seconds + ttl.nanos / 1e9
            lease = Lease(sent.key, token, seconds, sent.state, self._effects, sent.returning)
            self._leases[token] = lease
        if lease.is_ended or lease.is_revoked:
            return
        was_idle = not lease.events
        if was_idle:
            grace = self._timing.grace
            valid_from = self._unconfirmed.last_confirmed(lease.token) if grace else now
            if valid_from > lease.valid_from:
                lease.valid_from = valid_from
            renew_at = lease.valid_from + deadlines(lease.ttl, grace).renew
            if renew_at < self._check_at:
                self._check_at = renew_at
        has_gap = sent.follows_id != lease.last_id
        lease.add_events(sent.events)
        lease.keep_running = sent.keep_running
        if not lease.succeeded:
            lease.first_attempt = lease.events[0].attempt
        if has_gap:
            self._recall(lease)
        elif was_idle or (lease.keep_running and lease in self._ready):
            self._schedule(lease)

    def _schedule(self, lease: Lease) -> None:
        """Queues a lease for a handler, or releases it if its events may not start.

        A lease whose ack cancels a timer is queued only when that ack is confirmed.
        """
        if not lease.events:
            return
        if self.is_draining or lease.is_recalled:
            self._release(lease)
        elif not lease.unconfirmed_cancels:
            self._ready[lease] = None
            if lease.keep_running:
                self._ready.move_to_end(lease, last=False)

    def _recall(self, lease: Lease) -> None:
        lease.is_recalled = True
        if lease.events and not lease.running:
            self._release(lease)

    def _release(self, lease: Lease, delay: float = 0) -> None:
        if not lease.is_ended:
            release = pb.Release(key=lease.key, token=lease.token, unstarted=not lease.handed_back)
            if delay:
                release.delay.FromNanoseconds(int(delay * 1e9))
            self._end(lease, release)

    def _end(self, lease: Lease, ending: pb.Nack | pb.Release) -> None:
        lease.is_ended, lease.ending, lease.ending_is_sent = True, ending, False
        lease.drop_events(keep=0)
        self._ready.pop(lease, None)
        self._awaiting_renewal.discard(lease)
        self._unreported[lease] = None

    def _mark_lost(self, lease: Lease, cause: str) -> None:
        """Tells the lease's handler, if it has one, to stop."""
        if lease.running and not lease.is_lost:
            self.losses.setdefault(cause, []).append(lease.key)
        lease.mark_lost()
        if lease.running:
            self._on_loss()

    def _revoke(self, lease: Lease, cause: str) -> None:
        """Handles a lease that is certainly invalid. It is released once no handler has it."""
        if lease.is_revoked:
            return
        loses_last_acks = lease.unconfirmed_acks and not lease.acks_predate_drain
        if self.is_draining and loses_last_acks and self.error is None:
            message = f"the last acks were not confirmed, so their events may come again: {cause}"
            self.error = Error(ErrorKind.UNAVAILABLE, message)
        self._mark_lost(lease, cause)
        lease.revoke()
        if lease.running:
            self._unreported.pop(lease, None)
        elif not isinstance(lease.ending, pb.Release):
            lease.is_ended = False
            self._release(lease)

    def _revoke_all(self, cause: str) -> None:
        for lease in self._leases.values():
            self._revoke(lease, cause)

    def _confirm(self, update: Update) -> None:
        lease = update.lease
        if update.succeeded is not None:
            was_waiting = lease.unconfirmed_cancels
            lease.confirm(update.succeeded)
            if was_waiting:
                self._schedule(lease)
            is_last_report = lease.reported_in == update.sequence and lease not in self._unreported
            if is_last_report and not lease.events:
                self._leases.pop(lease.token, None)
        elif not (lease.is_revoked or lease.is_ended):
            lease.valid_from = max(lease.valid_from, update.sent_at)
            lease.is_lost = lease.loss_seen
            if lease in self._awaiting_renewal:
                self._awaiting_renewal.remove(lease)
                self._schedule(lease)

    # Timers.

    def _detect_pause(self, now: float) -> None:
        self._timing.detect_pause(self._poll_due, now)
        self._poll_due = max(self._poll_due, now)

    def _set_grace(self, response: pb.WorkResponse, now: float) -> None:
        if not response.HasField("grace"):
            self._revoke_all("the stream broke, and this server does not resume leases")
        self._timing.grace = max(response.grace.ToNanoseconds() / 1e9, 0)
        self._is_answered, self._check_at = True, now

    def _check_leases(self, now: float) -> list[Lease]:
        """Stops the handlers whose leases have run out, and returns the leases to renew."""
        check_at, renewals = math.inf, []
        for lease in self._leases.values():
            if not lease.events or lease.is_ended or lease.is_revoked:
                continue
            stop_at = self._timing.stop_at(lease)
            if now < stop_at:
                check_at = min(check_at, stop_at)
            elif lease.running and not lease.is_lost:
                cause = "the server did not confirm its renewal in time"
                self._mark_lost(lease, self._timing.cause_of_loss(lease, cause))
            # Renewing up to half an interval early lets many leases share one request. A lost
            # lease is renewed too, so that its key does not move while the handler still runs.
            interval = deadlines(lease.ttl, self._timing.grace).renew
            if now >= max(lease.valid_from, lease.renewed_at) + interval / 2:
                lease.renewed_at = now
                renewals.append(lease)
            check_at = min(check_at, max(lease.valid_from, lease.renewed_at) + interval)
        self._check_at = check_at
        return renewals

    def _stuck_at(self) -> float:
        if not self._timing.grace:
            return math.inf
        waiting_since = max(self._unconfirmed.oldest_sent_at, self._timing.pause_ended_at)
        return waiting_since + _STUCK_AFTER * self._timing.grace

    def _report_at(self) -> float:
        if not (self._unreported and self._unconfirmed.has_room):
            return math.inf
        if self._has_unsent_cancels:
            return self._polled_at
        if len(self._ready) >= _BACKLOG_LEASES:
            return self._reported_at + _BACKLOG_ACK_INTERVAL
        return self._reported_at + (_ACK_INTERVAL if self._ready or self._running else 0)

    # Requests.

    def _may_send(self) -> bool:
        return self._is_connected and self.action() is not Action.HALF_CLOSE

    def _hello_request(self, now: float) -> pb.WorkRequest:
        """Returns a stream's first request, which names the leases that it takes over."""
        self._stream_number += 1
        self._must_send_hello, self._unconfirmed.hello_sent_at = False, now
        request = self._unconfirmed.new_request(drain=False)
        request.hello.CopyFrom(self._hello)
        resume = request.hello.resume
        resume.worker_id, resume.stream = self._worker_id, self._stream_number
        room = _limits.REQUEST_BYTES // 2
        for lease in sorted(self._leases.values(), key=lambda lease: not lease.running):
            if lease.is_lost and lease.running and not lease.is_ended:
                self._revoke(lease, "its time ran out while the stream was broken")
            held = lease.as_held()
            room -= held.ByteSize() + 8
            # The server takes back a lease that does not fit, and answers its reports with `lost`.
            if room >= 0 and len(resume.leases) < _limits.BATCH_EVENTS:
                resume.leases.append(held)
                self._unconfirmed.add(Update(lease, request.sequence, now))
        return request

    def _report_requests(self, renewals: list[Lease], now: float) -> list[pb.WorkRequest]:
        """Returns at least one request, with all renewals and the reports that fit the window."""
        unreported, unconfirmed, requests = self._unreported, self._unconfirmed, []
        while True:
            request, room = unconfirmed.new_request(self.is_draining), _REQUEST_BYTES
            while unreported and room > 0 and unconfirmed.has_room:
                lease, _ = unreported.popitem(last=False)
                size, reached = lease.report(request, room)
                unconfirmed.add(Update(lease, request.sequence, now, size, reached))
                if reached < lease.succeeded:
                    unreported[lease] = None
                room -= size
            while renewals and room > 0:
                lease = renewals.pop()
                request.renewals.add(key=lease.key, token=lease.token)
                unconfirmed.add(Update(lease, request.sequence, now))
                room -= 32 + 4 * len(lease.key)
            requests.append(request)
            if not (renewals or (unreported and unconfirmed.has_room)):
                self._reported_at, self._sent_drain = now, self.is_draining
                self._has_unsent_cancels &= bool(unreported)
                return requests
