// The leases that a worker holds. The worker's mutex guards them. No key runs twice at once, even after
// its lease is lost, and no event starts under a lease that is about to expire.

package keylane

import (
	"context"
	"slices"
	"time"

	pb "keylane.invalid/keylane/keylanepb"
)

// No handler starts while the unconfirmed emits are this large.
const emitBufferBytes = 32 * mib

type inbox struct {
	leases  map[uint64]*lease // by token
	running map[string]*lease // by key
	// The leases that wait for a handler, `urgent` first. Some may have ended since.
	urgent, ready []*lease
	unfinished    int           // calls
	emitBytes     int           // of all unconfirmed acks
	grace         time.Duration // how long leases outlast a broken stream
	tick          time.Duration // how often the timers run
	inDoubt       int           // events that were handled during the drain, and may be delivered again
}

// receive applies a response, in the order that the protocol requires.
func (w *Worker) receive(response *pb.WorkResponse, now time.Time) {
	if response.Grace != nil {
		// A shorter grace applies at once, and a longer one from each lease's next renewal.
		w.grace = response.Grace.AsDuration()
		for _, l := range w.leases {
			l.validity = w.validityOf(l.validity)
		}
	}
	if response.Drain {
		w.drain()
	}
	if count := len(response.ConfirmedByShard); count > 0 && count != len(w.confirmedAt) {
		w.confirmedAt = slices.Repeat([]time.Time{w.helloAt}, count)
	}
	for _, received := range response.Leases {
		if len(received.Events) > 0 && received.FollowsId == 0 {
			w.admit(received, now)
		} else if len(received.Events) > 0 {
			w.extend(received)
		}
	}
	for _, token := range response.Lost {
		w.requestReport() // After an expiry, the server sends no work until it hears from the worker.
		if l := w.leases[token]; l != nil && !l.isRevoked {
			w.revoke(l, "the server took the key away, for handler_timeout, lease_timeout or an operator")
			if !l.isRunning() && l.release == nil {
				w.giveBack(l)
			}
		}
	}
	for _, token := range response.Recalled {
		if l := w.leases[token]; l != nil {
			w.recall(l)
		}
	}
	w.confirm(response.Confirmed, response.ConfirmedByShard)
	w.dispatch()
}

func (w *Worker) admit(received *pb.Lease, now time.Time) {
	since, ttl := now, received.Ttl.AsDuration()
	if w.grace > 0 {
		since = w.confirmedAt[received.Token%uint64(len(w.confirmedAt))]
	}
	l := &lease{key: received.Key, token: received.Token, events: received.Events, state: received.State,
		lastID: received.Events[len(received.Events)-1].Id, keepRunning: received.KeepRunning,
		since: since, renewedAt: since, ttl: ttl, validity: w.validityOf(ttl)}
	if old := w.leases[l.token]; old != nil {
		w.revoke(old, "the server has lost its data, and issued the token again")
	}
	w.leases[l.token] = l
	w.enqueue(l)
}

func (w *Worker) extend(extension *pb.Lease) {
	l := w.leases[extension.Token]
	if l == nil || l.hasEnded() || l.isLost {
		return
	}
	if l.lastID != extension.FollowsId {
		if w.lose(l, "some of its events did not arrive"); !l.isRunning() {
			w.giveBack(l)
		}
		return
	}
	wasOpen := l.isOpen()
	l.events = append(l.events, extension.Events...)
	l.lastID, l.keepRunning = l.events[len(l.events)-1].Id, extension.KeepRunning
	if !wasOpen {
		w.enqueue(l)
	}
}

// enqueue lets a lease with unstarted events and no handler wait for its turn.
func (w *Worker) enqueue(l *lease) {
	switch {
	case w.isDraining || l.isRecalled:
		w.recall(l)
	case l.keepRunning:
		w.urgent = append(w.urgent, l)
	default:
		w.ready = append(w.ready, l)
	}
}

// recall starts no more of a lease's events, and releases them as soon as no handler runs on it.
func (w *Worker) recall(l *lease) {
	if l.isRecalled = true; !l.isRunning() && l.hasUnstarted() {
		w.giveBack(l)
	}
}

func (w *Worker) giveBack(l *lease) {
	l.giveBack(nil)
	w.queueReport(l)
}

func (w *Worker) lose(l *lease, why string) {
	if l.isRunning() && !l.isLost {
		if w.isDraining {
			w.inDoubt++
		}
		// On its own goroutine, so that a blocked log cannot delay the other handlers' cancellation.
		go w.log.Warn("keylane: lost the lease of a running handler", "key", l.key, "cause", why)
	}
	l.lose(&Error{Kind: ErrLeaseLost, Message: "lost the lease: " + why})
}

// revoke forgets the events of a lease that is no longer valid. Its unconfirmed acks may not have counted.
func (w *Worker) revoke(l *lease, why string) {
	if w.isDraining {
		w.inDoubt += l.acked - l.confirmed
	}
	w.lose(l, why)
	w.dropEffectAcks(l)
	l.events, l.nack, l.isRevoked = nil, nil, true // A nack would finish the events before it, without their emits.
	l.acked, l.reported, l.confirmed = l.started, l.started, l.started
}

func (w *Worker) dropLeases(why string) {
	for _, l := range w.leases {
		w.revoke(l, why)
	}
	clear(w.leases)
}

func (w *Worker) drain() {
	if !w.isDraining {
		w.isDraining = true
		for _, l := range w.leases {
			w.recall(l)
		}
		w.requestReport()
		notify(w.check)
	}
}

// startCall takes the events for one call of the handler, or returns nil if none may start.
func (w *Worker) startCall() (c *call) {
	taken, limit := 0, w.batch.events
	for len(w.urgent)+len(w.ready) > 0 && w.emitBytes < emitBufferBytes {
		queue := &w.ready
		if len(w.urgent) > 0 {
			queue = &w.urgent
		}
		l := (*queue)[0]
		isReady := l.hasUnstarted() && !l.isRunning() && !l.hasUnconfirmedCancel()
		// Each failed attempt divides the size by four, so that a bad event soon fails alone.
		size := limit
		if isReady {
			size = min(limit, max(w.batch.events>>(2*(max(l.unstarted()[0].Attempt, 1)-1)), 1))
		}
		if taken >= size {
			break
		}
		if (*queue)[0], *queue = nil, (*queue)[1:]; !isReady || !w.claimKey(l) {
			continue
		}
		if c == nil {
			c = &call{}
			c.Context, c.cancel = context.WithCancelCause(w.base)
			w.unfinished++
			w.calls.Add(1)
		}
		c.add(l, w.queue, min(len(l.unstarted()), size-taken))
		if taken, limit = c.size, size; w.batch.keys == 1 {
			break
		}
	}
	return c
}

// claimKey marks the lease's key as running. If it may not start yet, the lease is queued again when it may.
func (w *Worker) claimKey(l *lease) bool {
	if now := time.Now(); l.isPast(startBy, l.since, now) {
		l.awaitsRenewal = true
		w.renew(l, now)
		return false
	}
	if earlier := w.running[l.key]; earlier != nil {
		earlier.successors = append(earlier.successors, l)
		return false
	}
	if l.key != "" {
		w.running[l.key] = l
	}
	return true
}

// finish turns the result of a call into acks, nacks and releases.
func (w *Worker) finish(c *call, failed *failure) {
	// A handler that was told to stop may have skipped any of its events.
	wasInterrupted := c.Err() != nil
	c.cancel(nil)
	w.unfinished--
	w.calls.Done()
	w.requestReport() // A draining worker may now be done.
	for _, r := range c.runs {
		l := r.lease
		delete(w.running, l.key)
		w.urgent = append(w.urgent, l.successors...)
		l.cancel, l.successors = nil, nil
		if w.leases[l.token] != l {
			continue
		}
		w.queueReport(l)
		switch {
		case wasInterrupted:
			l.giveBack(nil)
		case failed != nil:
			l.fail(failed, c.size > 1)
		default:
			w.ack(r)
		}
	}
}

// ack records that the run's events have succeeded, up to the first that the handler has failed.
func (w *Worker) ack(r *run) {
	l := r.lease
	for index := range r.events {
		event := &r.events[index]
		if event.failure != nil {
			l.fail(event.failure, false)
			return
		}
		if l.acked++; event.newState != nil {
			l.state, l.hasNewState = event.newState, true
		}
		w.addEffects(l, event)
	}
	if l.hasUnstarted() {
		w.enqueue(l)
	}
}
