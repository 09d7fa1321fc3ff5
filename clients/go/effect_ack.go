// Acks that cancel timers or emit events. The worker's mutex guards them.
//
// The server ignores an ack that finishes no new event. So such an ack is resent unchanged, and never as
// part of a later ack, which could emit its events again or cancel a timer that has been set since.

package keylane

import (
	"maps"
	"slices"
)

// effectAck is an unconfirmed ack that cancels timers or emits events.
type effectAck struct {
	acked     int // how many of the lease's events it finishes, counted from the lease's start
	names     map[string]bool
	emits     []byte // encoded as fields of the ack
	emitCount int
	state     []byte // nil to keep the key's state
	isSent    bool
}

// canTake reports whether the effects of a later event may be merged into the ack.
func (ack *effectAck) canTake(event *Delivery) bool {
	names, emitted := len(ack.names)+len(event.cancelledTimers), ack.emitCount+len(event.emits)
	// An ack cancels before it emits, so a merged one would miss a timer that an earlier event has emitted.
	isMixed := names > 0 && emitted > 0
	return !ack.isSent && !isMixed && names <= maxCancelsPerAck && emitted <= maxEmits &&
		len(ack.emits)+event.emitBytes <= requestBytes
}

// addEffects records the cancels and emits of the lease's event that has just succeeded.
func (w *Worker) addEffects(l *lease, event *Delivery) {
	if len(event.cancelledTimers) == 0 && len(event.emits) == 0 {
		return
	}
	var ack *effectAck
	if count := len(l.effectAcks); count > 0 && l.effectAcks[count-1].canTake(event) {
		ack = l.effectAcks[count-1]
		maps.Copy(ack.names, event.cancelledTimers)
	} else {
		ack = &effectAck{names: event.cancelledTimers}
		l.effectAcks = append(l.effectAcks, ack)
	}
	if ack.acked = l.acked; l.hasNewState {
		ack.state = l.state
	}
	ack.emits = slices.Grow(ack.emits, event.emitBytes)
	for _, emitted := range event.emits {
		ack.emits = append(ack.emits, emitted.field...)
	}
	ack.emitCount += len(event.emits)
	w.emitBytes += event.emitBytes
}

// nextEffectAck returns the first that the current stream has not carried, or nil.
func (l *lease) nextEffectAck() *effectAck {
	for _, ack := range l.effectAcks {
		if ack.acked > l.reported {
			return ack
		}
	}
	return nil
}

// hasUnconfirmedCancel reports whether the lease's next event must wait. A timer that its handler sent
// would travel on another stream, so it could overtake an ack that then cancels it.
func (l *lease) hasUnconfirmedCancel() bool {
	return slices.ContainsFunc(l.effectAcks, func(ack *effectAck) bool { return len(ack.names) > 0 })
}

// confirmEffectAcks forgets those of the lease that are now durable.
func (w *Worker) confirmEffectAcks(l *lease) {
	wasWaiting := l.hasUnconfirmedCancel()
	for len(l.effectAcks) > 0 && l.effectAcks[0].acked <= l.confirmed {
		w.emitBytes -= len(l.effectAcks[0].emits)
		l.effectAcks[0], l.effectAcks = nil, l.effectAcks[1:]
	}
	if wasWaiting && l.hasUnstarted() {
		w.enqueue(l)
	}
}

// dropEffectAcks forgets all of the lease's.
func (w *Worker) dropEffectAcks(l *lease) {
	for _, ack := range l.effectAcks {
		w.emitBytes -= len(ack.emits)
	}
	l.effectAcks = nil
}
