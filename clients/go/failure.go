// The errors with which a handler chooses what happens to its event.

package keylane

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "keylane.invalid/keylane/keylanepb"
)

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
