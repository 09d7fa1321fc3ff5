// One call of a handler: its events, its context, and what it has sent.

package keylane

import (
	"context"
	"slices"
	"sync"
)

// call is one call of a handler, and also its context. That is cancelled if any of its leases is lost.
type call struct {
	context.Context
	cancel context.CancelCauseFunc
	runs   []*run
	size   int // the number of events in all runs
	// Room for the first run and its event, so that a call with one event is one allocation.
	first struct {
		run      run
		event    [1]Delivery
		runs     [1]*run
		pointers [1]*Delivery
	}

	mu    sync.Mutex
	sends []*Confirmation // what the handler has sent with this context
}

// run is the consecutive events of one lease in a call.
type run struct {
	lease      *lease
	events     []Delivery
	state      []byte // the key's state before the first event
	changesEnd int    // no event from this index on has set the state
}

// add starts the lease's next `count` events in this call. The caller holds the worker's mutex.
func (c *call) add(l *lease, queue string, count int) {
	r, events := &c.first.run, c.first.event[:]
	if c.size == 0 && count == 1 {
		c.runs = c.first.runs[:0]
	} else {
		r, events = new(run), make([]Delivery, count)
	}
	*r = run{lease: l, events: events, state: l.state}
	for index, event := range l.unstarted()[:count] {
		r.events[index] = Delivery{Key: l.key, ID: event.Id, Payload: event.Payload, Type: event.Type, Headers: event.Headers,
			DedupID: event.DedupId, PushTime: event.PushTime.AsTime(), Attempt: int(event.Attempt), Token: l.token,
			Redelivered: event.Redelivered, queue: queue, run: r, index: index}
	}
	c.runs, c.size = append(c.runs, r), c.size+count
	l.started, l.cancel = l.started+count, c.cancel
}

// events returns a slice that the handler may reorder.
func (c *call) events() []*Delivery {
	events := slices.Grow(c.first.pointers[:0], c.size)
	for _, r := range c.runs {
		for index := range r.events {
			events = append(events, &r.events[index])
		}
	}
	return events
}

// end records that the handler has returned, so that nothing more can join its acks.
func (c *call) end() {
	for _, r := range c.runs {
		for index := range r.events {
			r.events[index].end()
		}
	}
}

type callKey struct{}

func (c *call) Value(key any) any {
	if key == (callKey{}) {
		return c
	}
	return c.Context.Value(key)
}

// trackSend makes a handler's ack wait for an event that it has sent.
func trackSend(ctx context.Context, sent *Confirmation) {
	if c, ok := ctx.Value(callKey{}).(*call); ok && c.Err() == nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		// A handler can keep sending for hours, so forget the events that no longer matter.
		for len(c.sends) > 0 && c.sends[0].isSettled() {
			c.sends = c.sends[1:]
		}
		c.sends = append(c.sends, sent)
	}
}

// takeSends returns the handler's sends that are unconfirmed, or failed without the handler's knowledge.
func (c *call) takeSends() []*Confirmation {
	c.mu.Lock()
	defer c.mu.Unlock()
	sends := slices.DeleteFunc(c.sends, (*Confirmation).isSettled)
	c.sends = nil
	return sends
}
