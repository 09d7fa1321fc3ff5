package keylane

import (
	"bytes"
	"context"
	"sync"
	"time"
)

// Handler handles one event. Returning nil acks it. An error or a panic uses an attempt, and the event
// is retried after the queue's backoff. [RetryIn], [GiveUp] and [Postpone] choose other outcomes.
//
// If the worker loses the key, it cancels ctx before another worker can get the key. The handler must
// then return promptly, and its result does not count.
type Handler func(ctx context.Context, event *Delivery) error

// BatchHandler handles several events, each key's in order. Returning nil acks them all, except those
// that [Delivery.Fail] has failed.
//
// After an error or a panic none is acked, and the batches get a quarter as large with each attempt,
// until the bad event is alone. Only an event that fails alone can run out of attempts.
//
// If the worker loses any of the keys, it cancels ctx. All of the events are then delivered again.
type BatchHandler func(ctx context.Context, events []*Delivery) error

// Delivery is an event in a handler.
type Delivery struct {
	Key      string
	ID       uint64
	Payload  []byte
	Type     string
	Headers  map[string]string
	DedupID  string
	PushTime time.Time
	// Attempt starts at 1.
	Attempt int
	// Token is the lease's fencing token, which is higher than that of the key's earlier leases.
	Token uint64
	// Redelivered means that a handler may have seen the event before.
	Redelivered bool

	queue    string
	run      *run
	index    int    // in the run
	newState []byte // nil to keep the key's state

	mu              sync.Mutex // guards the rest, which no longer changes once hasEnded is set
	cancelledTimers map[string]bool
	emits           []emit
	emitBytes       int
	failure         *failure
	hasEnded        bool
}

// end refuses further changes to the event's ack.
func (d *Delivery) end() {
	if err := checkSize("the state's size in bytes", len(d.newState), maxStateBytes); err != nil {
		d.Fail(err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.hasEnded = true
}

// Fail fails only this event of a batch, as a [Handler] would by returning err. The key's earlier events
// are acked if the handler then returns nil. Its later events are delivered again, so skip them.
//
// Fail does nothing if err is nil, or once the handler has returned.
func (d *Delivery) Fail(err error) {
	failed := toFailure(err)
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.failure == nil && !d.hasEnded {
		d.failure = failed
	}
}

// State returns a copy of the key's state. It is empty if the key has none. In a batch, it includes what
// the key's earlier events have set.
func (d *Delivery) State() []byte {
	if d.run == nil { // The program made this Delivery, as in a test of its handler.
		return bytes.Clone(d.newState)
	}
	for index := min(d.index, d.run.changesEnd-1); index >= 0; index-- {
		if state := d.run.events[index].newState; state != nil {
			return bytes.Clone(state)
		}
	}
	return bytes.Clone(d.run.state)
}

// SetState replaces the key's state, atomically with the event's ack. An empty state clears it. With
// more than 16 KiB, the event fails.
func (d *Delivery) SetState(state []byte) {
	if d.newState = append([]byte{}, state...); d.run != nil {
		d.run.changesEnd = max(d.run.changesEnd, d.index+1)
	}
}
