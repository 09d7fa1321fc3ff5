package keylane

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "keylane.invalid/keylane/keylanepb"
)

// Handler handles one event. Returning nil acks it. An error or a panic uses an attempt, and the event
// is retried after the queue's backoff. [RetryIn], [GiveUp] and [Postpone] choose other outcomes.
//
// If the worker loses the key, it cancels ctx before another worker can get the key. The handler must
// then return promptly, and its result does not count.
type Handler func(ctx context.Context, event *Delivery) error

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

	queue       string
	state       []byte
	hasNewState bool

	mu              sync.Mutex // guards the rest, which no longer changes once hasEnded is set
	cancelledTimers map[string]bool
	emits           []emit
	emitBytes       int
	hasEnded        bool
}

// end records that the handler has returned, so that nothing more can join the ack.
func (d *Delivery) end() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.hasEnded = true
}

// State returns a copy of the key's state. It is empty if the key has none.
func (d *Delivery) State() []byte { return bytes.Clone(d.state) }

// SetState replaces the key's state, atomically with the event's ack. An empty state clears it. With
// more than 16 KiB, the event fails.
func (d *Delivery) SetState(state []byte) { d.state, d.hasNewState = append([]byte{}, state...), true }

// failure is a handler's error, and what should happen to its event.
type failure struct {
	err                  error
	reason               string
	delay                *durationpb.Duration
	scope                pb.DelayScope
	givesUp, isPostponed bool
}

func (f *failure) Error() string { return fmt.Sprint(f.err) }
func (f *failure) Unwrap() error { return f.err }

// RetryIn fails the event, which is retried after the delay instead of the queue's backoff.
func RetryIn(delay time.Duration, err error) error {
	return &failure{err: err, delay: durationpb.New(min(max(delay, 0), maxDuration))}
}

// GiveUp fails the event without a retry, so that the queue's on_exhausted applies at once.
func GiveUp(err error) error { return &failure{err: err, givesUp: true} }

// Postpone has the event delivered again after the delay, without using an attempt.
// Only its key waits.
func Postpone(delay time.Duration) error {
	return postpone(delay, pb.DelayScope_DELAY_SCOPE_UNSPECIFIED)
}

// PostponeTenant is like [Postpone], and also throttles the event's tenant: the server sends none of its
// keys until the delay has passed. Use it when a service tells one customer to slow down.
func PostponeTenant(delay time.Duration) error {
	return postpone(delay, pb.DelayScope_DELAY_SCOPE_TENANT)
}

// PostponeQueue is like [PostponeTenant], but throttles the whole queue.
func PostponeQueue(delay time.Duration) error {
	return postpone(delay, pb.DelayScope_DELAY_SCOPE_QUEUE)
}

func postpone(delay time.Duration, scope pb.DelayScope) error {
	delay = min(max(delay, 0), maxDuration)
	return &failure{err: errors.New("postponed"), delay: durationpb.New(delay), scope: scope, isPostponed: true}
}

// toFailure returns nil for nil. It runs the user's code, so the worker's mutex must not be held.
func toFailure(err error) *failure {
	if err == nil {
		return nil
	}
	var outcome failure
	if chosen, ok := errors.AsType[*failure](err); ok {
		outcome = *chosen
	}
	reason := strings.ToValidUTF8(fmt.Sprint(err), "\uFFFD")
	outcome.reason = strings.ToValidUTF8(reason[:min(len(reason), maxReasonBytes)], "")
	return &outcome
}

// call is one call of a handler, and also its context.
type call struct {
	context.Context
	event  Delivery
	lease  *lease
	worker *Worker

	mu    sync.Mutex
	sends []*Confirmation // what the handler has sent with this context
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
