"""The worker's side of `Work`: leases, turns, acks, renewals and the goodbye. No I/O, no clock.

Handlers come with `take` and `finish`; the stream comes through the methods of `Machine`.
"""

import math
import os
from collections import OrderedDict
from collections.abc import Callable
from itertools import islice

from .. import _limits
from .._errors import Error, ErrorKind
from .._proto import worker_pb2 as pb
from .._transport.stream import Wish
from .delivery import Delivery, Failure
from .lease import Lease, RunningKeys
from .lease_timing import LeaseTiming
from .unconfirmed import Mention, Unconfirmed

# While there is more to do, acks gather for this long.
_ACK_INTERVAL = 0.002
# How long a worker that has stopped waits for the server to confirm its last acks.
_GOODBYE_TIMEOUT = 10.0
# A request is closed at this estimate, well below what the server or a proxy allows.
_REQUEST_BYTES = 256 * _limits.KIB
# A stream counts as broken when it has confirmed nothing of a request for this share of the grace.
_STUCK_AFTER = 0.4
# A key goes back for this long if a handler of this process still runs it under a lost lease.
_BUSY_KEY_DELAY = 0.25


class Inbox:
    """What one worker has been sent and has not finished. `ring` calls for an idle handler."""

    def __init__(self, hello: pb.Hello, keys: RunningKeys, ring: Callable[[], None]) -> None:
        self._hello, self._keys, self._ring = hello, keys, ring
        self._worker_id, self._streams = os.urandom(16), 0
        # By token. A lease stays until its last request is confirmed, since until then an
        # extension may still be on its way.
        self._leases: dict[int, Lease] = {}
        self._ready: OrderedDict[Lease, None] = OrderedDict()
        self._running: set[Lease] = set()
        # Too old to start: they wait for a renewal to be confirmed.
        self._doubted: set[Lease] = set()
        self._unreported: OrderedDict[Lease, None] = OrderedDict()
        self._unconfirmed = Unconfirmed()
        self._timing = LeaseTiming()
        self._polled_at = self._reported_at = -math.inf
        self._check_at = self._poll_due = math.inf
        self._open = self._owes_hello = self._owes_word = self._said_drain = False
        self._is_answered = self._is_stuck = self._draining = self._is_over = False
        self._leave_by = math.inf
        # Why `run` must raise.
        self.error: Error | None = None
        # The keys whose leases were lost under a handler, by cause. The caller takes and logs them.
        self.losses: dict[str, list[str]] = {}

    # For handlers.

    @property
    def is_draining(self) -> bool:
        return self._draining

    @property
    def wants_poll(self) -> bool:
        """Whether `take` has left something to send at once."""
        return self._owes_word

    def take(self, now: float, max_events: int, across_keys: bool) -> list[Delivery]:
        """What a free handler should run: up to `max_events` events, each key's in order."""
        job: list[Delivery] = []
        room = max_events
        while self._ready and len(job) < room:
            lease = next(iter(self._ready))
            if max_events > 1:
                # A quarter as many for each failed attempt, so that a bad event soon fails alone.
                room = min(room, max(max_events >> 2 * max(lease.events[0].attempt - 1, 0), 1))
                if len(job) >= room:
                    break
            del self._ready[lease]
            if now >= lease.since + self._timing.of(lease).start:
                self._doubted.add(lease)
            elif lease.loss_seen or not self._keys.claim(lease.key):
                self._release(lease, 0 if lease.loss_seen else _BUSY_KEY_DELAY)
                self._owes_word = True
            else:
                lease.running = min(room - len(job), len(lease.events))
                self._running.add(lease)
                events = enumerate(islice(lease.events, lease.running), lease.done)
                job += [Delivery(lease, event, position) for position, event in events]
                if not across_keys:
                    break
        if self._ready or self._draining:
            self._ring()
        return job

    def finish(self, job: list[Delivery], failure: Failure | None) -> bool:
        """Takes a handler's result, and says whether that calls for a poll. Call `take` next."""
        was_quiet = not self._unreported
        for delivery in job:
            lease = delivery._lease
            count, lease.running = lease.running, 0
            if count:
                self._running.discard(lease)
                self._keys.free(lease.key)
                self._conclude(lease, count, failure, shared=len(job) > 1)
        return was_quiet or self._draining or not (self._ready or self._running)

    def _conclude(self, lease: Lease, count: int, failure: Failure | None, shared: bool) -> None:
        if lease.over:
            return
        # A handler that knew of a loss may have returned early. One that did not has done its
        # work, and the server judges whether the lease still holds.
        if lease.revoked or lease.loss_seen:
            lease.note_started(count)
            self._release(lease)
        elif failure is not None:
            lease.note_started(count)
            self._end(lease, failure._ending(lease, shared))
        elif lease.failures:
            first = min(lease.failures)
            succeeded = first - lease.done
            if succeeded:
                lease.succeed(succeeded)
            lease.note_started(count - succeeded)
            self._end(lease, lease.failures[first]._ending(lease, shared=False))
        else:
            lease.succeed(count)
            self._unreported[lease] = None
            self._line_up(lease)

    def drain(self) -> None:
        """Starts nothing more, and hands back all that no handler has."""
        self._draining = True
        for lease in self._leases.values():
            if lease.events and not lease.running:
                self._release(lease)
        self._ring()

    def abandon(self) -> None:
        """Waits no longer for the handlers that run. Their leases are not handed back."""
        for lease in self._running:
            lease.note_started(lease.running)
            lease.mark_lost()
            lease.over = True
        self._running.clear()
        self.drain()

    # For the stream.

    def opened(self) -> None:
        self._open = self._owes_hello = True
        self._owes_word = self._said_drain = self._is_answered = False
        self._unconfirmed = Unconfirmed()

    def received(self, response: pb.WorkResponse, now: float) -> None:
        self._notice_pause(now)
        if response.HasField("grace") or not self._is_answered:
            self._set_grace(response, now)
        for sent in response.leases:
            self._accept(sent, now)
        for token in response.lost:
            self._owes_word = True
            if lease := self._leases.get(token):
                cause = "the server ended it: a handler_timeout, an expiry, or an operator"
                self._revoke(lease, self._timing.explain(lease, cause))
        for token in response.recalled:
            if lease := self._leases.get(token):
                self._recall(lease)
        for mention in self._unconfirmed.confirm(response):
            self._confirm(mention)
        if response.drain:
            self.drain()
        self._poll_due = now
        if self._ready:
            self._ring()

    def ended(self, error: Error) -> None:
        self._open = self._is_stuck = False
        leases_are_gone = error.kind in (ErrorKind.EVICTED, ErrorKind.QUEUE_NOT_FOUND)
        is_fatal = not (error.is_retryable or leases_are_gone)
        if is_fatal or leases_are_gone or not self._timing.grace:
            self._revoke_all(error)
        for lease in self._leases.values():
            lease.has_old_acks |= not (self._draining or lease.acked_through)
        self._ready.clear()
        self._doubted.clear()
        self._leases = {token: it for token, it in self._leases.items() if it.rewind()}
        self._unreported = OrderedDict((it, None) for it in self._leases.values() if it.has_news)
        if is_fatal:
            self.error, self._is_over = error, True
            self.drain()

    def crashed(self, error: Error) -> None:
        self.ended(error)

    def poll(self, now: float) -> list[bytes]:
        self._notice_pause(now)
        self._polled_at = now
        if self._draining and not self._running and not self._is_over:
            self._leave_by = min(self._leave_by, now + _GOODBYE_TIMEOUT)
            if now >= self._leave_by:
                self._revoke_all(Error(ErrorKind.TIMED_OUT, f"no answer in {_GOODBYE_TIMEOUT} s"))
                self._open, self._is_over = False, True
        renewals = self._check_leases(now) if now >= self._check_at else []
        requests = []
        if self._open and self.wish() is not Wish.HANG_UP:
            if self._owes_hello:
                requests.append(self._greet(now))
                renewals = []
            urgent = renewals or self._owes_word or self._draining != self._said_drain
            if urgent or now >= self._report_at():
                requests += self._report(renewals, now)
            self._is_stuck = now >= self._stuck_at()
        self._owes_word = False
        self._poll_due = max(self._check_at, now)
        return [request.SerializeToString() for request in requests]

    def wish(self) -> Wish:
        if self._is_stuck:
            return Wish.MOVE
        if not self._draining:
            return Wish.OPEN
        if self._open:
            # Leases that were under way arrive before the drain is confirmed, and must go back.
            busy = self._running or self._unreported or not self._unconfirmed.is_empty
            return Wish.HANG_UP if self._said_drain and not busy else Wish.REST
        has_acks = any(lease.finished for lease in self._leases.values())
        may_resume = self._timing.grace and (self._running or has_acks or self.holds_leases())
        if may_resume and not self._is_over:
            return Wish.OPEN
        return Wish.REST if self._running else Wish.QUIT

    def wake_at(self) -> float:
        wake_at = min(self._leave_by, self._check_at)
        if self._open and self.wish() is not Wish.HANG_UP:
            return min(wake_at, self._report_at(), self._stuck_at())
        return wake_at

    def holds_leases(self) -> bool:
        """Whether some lease would be saved by reconnecting soon."""
        return any(
            not lease.lost and self._polled_at < self._timing.stop_at(lease)
            for lease in self._leases.values()
        )

    # Leases.

    def _accept(self, sent: pb.Lease, now: float) -> None:
        lease = self._leases.get(sent.token)
        if lease is None:
            ttl = sent.ttl.ToNanoseconds() / 1e9
            lease = self._leases[sent.token] = Lease(sent.key, sent.token, ttl, sent.state)
            lease.returning = sent.returning
        if lease.over or lease.revoked:
            return
        idle = not lease.events
        if idle:
            since = self._unconfirmed.confirmed_at(lease.token) if self._timing.grace else now
            lease.since = max(lease.since, since)
            self._check_at = min(self._check_at, lease.since + self._timing.of(lease).renew)
        follows = sent.follows_id == lease.last_id
        lease.events.extend(sent.events)
        lease.last_id, lease.keep_running = lease.events[-1].id, sent.keep_running
        if not follows:
            self._recall(lease)
        elif idle or (lease.keep_running and lease in self._ready):
            self._line_up(lease)

    def _line_up(self, lease: Lease) -> None:
        if not lease.events:
            return
        if self._draining or lease.recalled:
            self._release(lease)
        else:
            self._ready[lease] = None
            if lease.keep_running:
                self._ready.move_to_end(lease, last=False)

    def _recall(self, lease: Lease) -> None:
        lease.recalled = True
        if lease.events and not lease.running:
            self._release(lease)

    def _release(self, lease: Lease, delay: float = 0) -> None:
        if not lease.over:
            release = pb.Release(key=lease.key, token=lease.token, unstarted=not lease.started)
            if delay:
                release.delay.FromNanoseconds(int(delay * 1e9))
            self._end(lease, release)

    def _end(self, lease: Lease, ending: pb.Nack | pb.Release) -> None:
        lease.over, lease.ending, lease.ending_is_sent = True, ending, False
        lease.events.clear()
        self._ready.pop(lease, None)
        self._doubted.discard(lease)
        self._unreported[lease] = None

    def _lose(self, lease: Lease, cause: str) -> None:
        """Tells the lease's handler to stop."""
        if lease.running and not lease.lost:
            self.losses.setdefault(cause, []).append(lease.key)
        lease.mark_lost()

    def _revoke(self, lease: Lease, cause: str) -> None:
        """The lease is surely gone. It is released once, as soon as no handler runs on it."""
        if lease.revoked:
            return
        if self._draining and lease.finished and not lease.has_old_acks and self.error is None:
            message = f"the last acks were not confirmed, so their events may come again: {cause}"
            self.error = Error(ErrorKind.UNAVAILABLE, message)
        self._lose(lease, cause)
        lease.revoke()
        if lease.running:
            self._unreported.pop(lease, None)
        elif not isinstance(lease.ending, pb.Release):
            lease.over = False
            self._release(lease)

    def _revoke_all(self, error: Error) -> None:
        for lease in self._leases.values():
            self._revoke(lease, str(error))

    # Time.

    def _notice_pause(self, now: float) -> None:
        self._timing.woke(self._poll_due, now)
        self._poll_due = max(self._poll_due, now)

    def _set_grace(self, response: pb.WorkResponse, now: float) -> None:
        if not response.HasField("grace"):
            for lease in self._leases.values():
                self._revoke(lease, "the stream broke, and this server does not resume leases")
        self._timing.grace = max(response.grace.ToNanoseconds() / 1e9, 0)
        self._is_answered, self._check_at = True, now

    def _check_leases(self, now: float) -> list[Lease]:
        """Stops the handlers whose time is up, and returns the leases to renew."""
        check_at, renewals = math.inf, []
        for lease in self._leases.values():
            if not lease.events or lease.over or lease.revoked:
                continue
            stop_at, interval = self._timing.stop_at(lease), self._timing.of(lease).renew
            if now < stop_at:
                check_at = min(check_at, stop_at)
            elif lease.running and not lease.lost:
                cause = "the server did not confirm its renewal in time"
                self._lose(lease, self._timing.explain(lease, cause))
            # Early, so that leases come to share their renewals. One whose handler has been told
            # to stop is renewed too: the key should not move while that handler runs.
            if now >= max(lease.since, lease.renewed_at) + interval / 2:
                lease.renewed_at = now
                renewals.append(lease)
            check_at = min(check_at, max(lease.since, lease.renewed_at) + interval)
        self._check_at = check_at
        return renewals

    def _stuck_at(self) -> float:
        if not self._timing.grace:
            return math.inf
        waiting_since = max(self._unconfirmed.oldest, self._timing.resumed_at)
        return waiting_since + _STUCK_AFTER * self._timing.grace

    # Requests.

    def _greet(self, now: float) -> pb.WorkRequest:
        self._streams += 1
        self._owes_hello, self._unconfirmed.hello_at = False, now
        request = self._unconfirmed.new_request(drain=False)
        request.hello.CopyFrom(self._hello)
        resume = request.hello.resume
        resume.worker_id, resume.stream = self._worker_id, self._streams
        room = _limits.REQUEST_BYTES // 2
        for lease in sorted(self._leases.values(), key=lambda lease: not lease.running):
            if lease.lost and lease.running and not lease.over:
                self._revoke(lease, "its time ran out while the stream was broken")
            held = lease.as_held()
            room -= held.ByteSize() + 8
            # One that does not fit is handed over, and its reports are then answered with `lost`.
            if room >= 0 and len(resume.leases) < _limits.BATCH_EVENTS:
                resume.leases.append(held)
                self._unconfirmed.add(Mention(lease, request.sequence, now, 0))
        return request

    def _report_at(self) -> float:
        if not (self._unreported and self._unconfirmed.has_room):
            return math.inf
        return self._reported_at + (_ACK_INTERVAL if self._ready or self._running else 0)

    def _report(self, renewals: list[Lease], now: float) -> list[pb.WorkRequest]:
        unreported, unconfirmed, requests = self._unreported, self._unconfirmed, []
        while True:
            request, room = unconfirmed.new_request(self._draining), _REQUEST_BYTES
            while unreported and room > 0 and unconfirmed.has_room:
                lease, _ = unreported.popitem(last=False)
                size = lease.report(request)
                unconfirmed.add(Mention(lease, request.sequence, now, size, lease.done))
                room -= size
            while renewals and room > 0:
                lease = renewals.pop()
                request.renewals.add(key=lease.key, token=lease.token)
                unconfirmed.add(Mention(lease, request.sequence, now, 0))
                room -= 32 + 4 * len(lease.key)
            requests.append(request)
            if not (renewals or (unreported and unconfirmed.has_room)):
                self._reported_at, self._said_drain = now, self._draining
                return requests

    def _confirm(self, mention: Mention) -> None:
        lease = mention.lease
        if mention.done is not None:
            lease.confirm(mention.done)
            is_last_word = lease.sequence == mention.sequence and lease not in self._unreported
            if is_last_word and not lease.events:
                self._leases.pop(lease.token, None)
        elif not (lease.revoked or lease.over):
            lease.since = max(lease.since, mention.sent_at)
            lease.lost = lease.loss_seen
            if lease in self._doubted:
                self._doubted.remove(lease)
                self._line_up(lease)
