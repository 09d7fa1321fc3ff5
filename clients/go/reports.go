// Builds a worker's requests, and tracks their confirmation. A request is built from the leases' state
// when it is sent, so a lease's acks are merged, and a new stream resends whatever is unconfirmed.

package keylane

import (
	"maps"
	"slices"
	"time"

	pb "keylane.invalid/keylane/keylanepb"
)

const (
	requestBytes = 256 * kib // a request is filled to about this size
	entryBytes   = 32        // the most that an entry needs beside its key, state and reason
	nameBytes    = 3         // the most that a timer's name needs beside its text
)

// reports is the state of one stream.
type reports struct {
	queued      []*lease // those with something to report
	mustSend    bool
	hasDrained  bool
	sequence    uint64 // of the last request
	confirmed   uint64 // by all shards
	unconfirmed []report
	helloAt     time.Time
	confirmedAt []time.Time // for each shard, when the last report that it has confirmed was sent

	emitBytesInFlight, emitBytesConfirmed int
	deferred                              []*lease // those whose next ack waits until there is room for emits
}

// report is what one request said about one lease.
type report struct {
	lease     *lease
	sequence  uint64
	sentAt    time.Time
	acked     int
	emitBytes int
	renews    bool
}

func (w *Worker) requestReport() {
	if !w.mustSend {
		w.mustSend = true
		notify(w.report)
	}
}

func (w *Worker) queueReport(l *lease) {
	if !l.isQueued {
		l.isQueued, w.queued = true, append(w.queued, l)
		w.requestReport()
	}
}

func (w *Worker) renew(l *lease, now time.Time) {
	l.wantsRenewal, l.renewedAt = true, now
	w.queueReport(l)
}

// hasRoomForEmits limits the emits in flight. Some proxies reset a stream at 1 MiB. If every stream began
// by sending more than that, nothing would ever be confirmed.
func (w *Worker) hasRoomForEmits() bool {
	return w.emitBytesInFlight < max(requestBytes, w.emitBytesConfirmed/2)
}

// nextRequest returns nil if there is nothing to send.
func (w *Worker) nextRequest(now time.Time) *pb.WorkRequest {
	if !w.mustSend {
		return nil
	}
	w.sequence++
	request := &pb.WorkRequest{Sequence: w.sequence, Drain: w.isDraining && !w.hasDrained}
	taken := 0
	for bytes := 0; taken < len(w.queued) && bytes < requestBytes; taken++ {
		l := w.queued[taken]
		// After a lease's last ack, the server would report a renewal as stale.
		renews := l.wantsRenewal && l.isOpen()
		l.isQueued, l.wantsRenewal = false, false
		inFlight := w.emitBytesInFlight
		if added := w.addEntries(request, l, renews); added > 0 {
			w.unconfirmed = append(w.unconfirmed, report{l, w.sequence, now, l.reported, w.emitBytesInFlight - inFlight, renews})
			bytes += added
		}
		if l.reported < l.acked && !w.hasRoomForEmits() {
			w.deferred = append(w.deferred, l)
		} else if l.reported < l.acked { // The request is full, and the next one continues with this lease.
			l.isQueued = true
			break
		}
	}
	w.queued = slices.Delete(w.queued, 0, taken)
	w.mustSend, w.hasDrained = len(w.queued) > 0, w.isDraining
	return request
}

// addEntries adds what is new about a lease to the request, and returns an upper bound on its size.
func (w *Worker) addEntries(request *pb.WorkRequest, l *lease, renews bool) (bytes int) {
	for l.reported < l.acked && bytes < requestBytes {
		effects := l.nextEffectAck()
		if effects != nil && effects.emitCount > 0 {
			if !w.hasRoomForEmits() {
				break
			}
			w.emitBytesInFlight += len(effects.emits)
			bytes += len(effects.emits)
		}
		ack := nextAck(l, effects)
		request.Acks, bytes = append(request.Acks, ack), bytes+entryBytes+len(l.key)+len(ack.State)
		for _, name := range ack.CancelTimers {
			bytes += nameBytes + len(name)
		}
	}
	// A nack finishes the events before it, so it must follow all of their acks.
	if l.reported == l.acked && l.hasEnded() && l.endSequence == 0 {
		if l.endSequence = request.Sequence; l.nack != nil {
			request.Nacks = append(request.Nacks, l.nack)
		} else {
			request.Releases = append(request.Releases, l.release)
		}
		bytes += entryBytes + len(l.key) + len(l.nack.GetReason())
	}
	if renews {
		request.Renewals = append(request.Renewals, &pb.Renewal{Key: l.key, Token: l.token})
		bytes += entryBytes + len(l.key)
	}
	return bytes
}

// nextAck reports the lease's events through `effects`, or all that are left if that is nil.
func nextAck(l *lease, effects *effectAck) *pb.Ack {
	ack := &pb.Ack{Key: l.key, Token: l.token}
	if effects != nil {
		l.reported, effects.isSent = effects.acked, true
		ack.State, ack.CancelTimers = effects.state, slices.Sorted(maps.Keys(effects.names))
		// Unknown fields are written as they are, which saves encoding the events again.
		ack.ProtoReflect().SetUnknown(effects.emits)
	} else if l.reported = l.acked; l.hasNewState {
		ack.State = l.state
	}
	ack.ThroughId = l.events[l.reported-l.confirmed-1].Id
	return ack
}

func (w *Worker) confirm(byAll uint64, byShard []uint64) {
	if byAll == 0 && len(byShard) == 0 {
		return
	}
	w.confirmed = max(w.confirmed, byAll)
	w.unconfirmed = slices.DeleteFunc(w.unconfirmed, func(r report) bool {
		l, shard := r.lease, r.lease.token%uint64(len(w.confirmedAt))
		if r.sequence > byAll && (len(byShard) == 0 || r.sequence > byShard[shard]) {
			return false
		}
		w.confirmedAt[shard] = r.sentAt
		w.emitBytesInFlight -= r.emitBytes
		w.emitBytesConfirmed += r.emitBytes
		if durable := r.acked - l.confirmed; durable > 0 {
			clear(l.events[:durable])
			l.events, l.confirmed = l.events[durable:], r.acked
			l.hasNewState = l.hasNewState && l.confirmed < l.acked
			w.confirmEffectAcks(l)
		}
		if l.endSequence == r.sequence || (!l.hasEnded() && len(l.events) == 0 && !l.isRunning()) {
			if w.leases[l.token] == l {
				delete(w.leases, l.token)
			}
		} else if r.renews && !l.isRevoked {
			if l.since, l.validity = r.sentAt, w.validityOf(l.ttl); l.awaitsRenewal {
				l.awaitsRenewal = false
				w.enqueue(l)
			}
		}
		return true
	})
	if w.hasRoomForEmits() {
		for _, l := range w.deferred {
			w.queueReport(l)
		}
		w.deferred = nil
	}
}

// disconnect keeps only the leases with a running handler or an unconfirmed report, and without a grace none.
func (w *Worker) disconnect(cause *Error) {
	if w.grace == 0 {
		w.dropLeases(cause.Message)
	}
	maps.DeleteFunc(w.leases, func(_ uint64, l *lease) bool {
		l.dropUnstarted()
		if l.isRecalled, l.awaitsRenewal = false, false; len(l.events) > 0 {
			l.lastID = l.events[len(l.events)-1].Id
		}
		return !l.isRunning() && len(l.events) == 0 && !l.isRevoked
	})
	w.abort, w.isConnected, w.unconfirmed = nil, false, nil
}

// resume prepares for a stream whose hello, with the sequence 1, is sent now. It returns the leases to list.
func (w *Worker) resume(now time.Time) (held []*pb.HeldLease) {
	w.reports = reports{sequence: 1, mustSend: w.isDraining, helloAt: now, confirmedAt: []time.Time{now}}
	for _, l := range w.leases {
		l.reported, l.endSequence, l.isQueued = l.confirmed, 0, false
		w.renew(l, now)
		entry := &pb.HeldLease{Key: l.key, Token: l.token}
		for _, event := range l.events {
			entry.Ids, entry.Attempt = append(entry.Ids, event.Id), l.events[0].Attempt
		}
		held = append(held, entry)
	}
	return held
}
