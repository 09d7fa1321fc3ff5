// Acks that cancel timers. The worker's mutex guards them.
//
// The server ignores an ack that finishes no new event. So an ack that cancels timers is resent
// unchanged, and never as part of a later ack, which could cancel a timer that has been set since.

package keylane

import (
	"context"
	"maps"
	"slices"
)

// cancellingAck is an unconfirmed ack that cancels timers.
type cancellingAck struct {
	acked     int // how many of the lease's events it finishes, counted from the lease's start
	names     map[string]bool
	state     []byte // nil to keep the key's state
	isSent    bool
	confirmed chan struct{} // closed when it is durable
}

// cancelTimers adds the names to the ack of the event that has just succeeded.
func (l *lease) cancelTimers(names map[string]bool) {
	var ack *cancellingAck
	if count := len(l.cancellingAcks); count > 0 {
		ack = l.cancellingAcks[count-1]
	}
	if ack == nil || ack.isSent || len(ack.names)+len(names) > maxCancelsPerAck {
		ack = &cancellingAck{names: map[string]bool{}, confirmed: make(chan struct{})}
		l.cancellingAcks = append(l.cancellingAcks, ack)
	}
	maps.Copy(ack.names, names)
	if ack.acked = l.acked; l.hasNewState {
		ack.state = l.state
	}
}

// nextCancellingAck returns the first that the current stream has not carried, or nil.
func (l *lease) nextCancellingAck() *cancellingAck {
	for _, ack := range l.cancellingAcks {
		if ack.acked > l.reported {
			return ack
		}
	}
	return nil
}

// confirmCancellingAcks forgets those that are now durable.
func (l *lease) confirmCancellingAcks() {
	for len(l.cancellingAcks) > 0 && l.cancellingAcks[0].acked <= l.confirmed {
		close(l.cancellingAcks[0].confirmed)
		l.cancellingAcks[0], l.cancellingAcks = nil, l.cancellingAcks[1:]
	}
}

// awaitEarlierCancel keeps a timer that a handler sends from overtaking the ack of an earlier event which
// cancels that name. The ack travels on another stream, and would cancel the new timer.
func awaitEarlierCancel(ctx context.Context, key, name string) error {
	c, ok := ctx.Value(callKey{}).(*call)
	if !ok || c.lease.key != key {
		return nil
	}
	var confirmed chan struct{}
	c.worker.mu.Lock()
	for _, ack := range slices.Backward(c.lease.cancellingAcks) {
		if ack.names[name] {
			confirmed = ack.confirmed
			break
		}
	}
	c.worker.mu.Unlock()
	if confirmed == nil {
		return nil
	}
	select {
	case <-confirmed:
	case <-c.Done(): // After a lost lease, no confirmation may ever come.
	case <-ctx.Done():
	}
	return ctx.Err()
}
