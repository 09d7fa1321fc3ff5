// Renews a worker's leases, and gives them up in time. This runs whether or not a server can be reached.

package keylane

import (
	"context"
	"slices"
	"time"
)

// Percentages of a lease's validity.
const (
	tickEvery  = 4  // the timers run at least this often
	renewEvery = 20 // between renewals
	stallAfter = 30 // another stream is tried if a report is unconfirmed for this long
	startBy    = 50 // no event starts later, because a renewal might not be confirmed in time
	loseAt     = 80 // the handler's context is cancelled
)

const (
	maxTick = 200 * time.Millisecond
	// How long a stopping worker waits for the server after its last handler has returned.
	drainTimeout  = 30 * time.Second
	cancelTimeout = 2 * time.Second
)

// validityOf returns how long a confirmed renewal protects a lease, and speeds up the timers to match.
func (w *Worker) validityOf(ttl time.Duration) time.Duration {
	if w.grace > 0 {
		ttl = min(ttl, w.grace)
	}
	if tick := max(ttl/100*tickEvery, time.Millisecond); tick < w.tick {
		w.tick = tick
		notify(w.check)
	}
	return ttl
}

// keepTime runs the timers until ctx ends. It calls giveUp when a stopping worker has waited long enough.
func (w *Worker) keepTime(ctx context.Context, giveUp func()) {
	var idleSince time.Time
	for ctx.Err() == nil {
		w.mu.Lock()
		now, tick := time.Now(), w.tick
		w.runTimers(now)
		if !w.isDraining || w.unfinished > 0 || idleSince.IsZero() {
			idleSince = now
		}
		if w.isDraining && w.unfinished == 0 && now.Sub(idleSince) >= w.stopTimeout() {
			giveUp()
		}
		w.mu.Unlock()
		select {
		case <-time.After(tick):
		case <-w.check:
		case <-ctx.Done():
		}
	}
}

func (w *Worker) stopTimeout() time.Duration {
	switch {
	case w.abort == nil && len(w.leases) == 0:
		return 0
	case w.isCancelled:
		return cancelTimeout
	case w.isConnected:
		return drainTimeout
	}
	return min(max(w.grace, cancelTimeout), drainTimeout)
}

func (w *Worker) runTimers(now time.Time) {
	for _, l := range w.leases {
		if l.isRunning() && !l.isLost && l.isPast(loseAt, l.since, now) {
			w.lose(l, "no renewal was confirmed in time")
		}
		// A lost lease is renewed too, to keep the key until its handler has returned.
		if l.isOpen() && l.isPast(renewEvery, l.renewedAt, now) {
			w.renew(l, now)
		}
	}
	isStalled := func(r report) bool {
		l := r.lease
		return l.started > l.confirmed && l.isPast(stallAfter, r.sentAt, now) && !l.isPast(100, l.since, now)
	}
	if w.grace > 0 && slices.ContainsFunc(w.unconfirmed, isStalled) {
		w.abort(newError(ErrTimedOut, "the server confirms nothing"))
	}
	// While all handlers are stuck, nothing else removes ended leases from these lists.
	isSpent := func(l *lease) bool { return !l.hasUnstarted() }
	w.urgent, w.ready = slices.DeleteFunc(w.urgent, isSpent), slices.DeleteFunc(w.ready, isSpent)
}

// reconnectLimit returns how long one try to connect may take, and whether it could still save a lease.
func (w *Worker) reconnectLimit(now time.Time) (time.Duration, bool) {
	for _, l := range w.leases {
		if !l.isRevoked && !l.isPast(100, l.since, now) {
			return max(l.validity/100*renewEvery, time.Second), true
		}
	}
	return w.client.timeout, false
}
