// Timers as users see them: events that wait outside their lanes, and the two ways to cancel one.

package keylane

import (
	"cmp"
	"context"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "keylane.invalid/keylane/keylanepb"
)

// Timer makes an [Event] wait outside its lane, where it blocks nothing. When the timer is due, the
// event joins the tail of the lane with a new id.
//
//	keylane.Event{Key: "cart-7", Timer: &keylane.Timer{Name: "remind", After: time.Hour}}
//
// Set After or At, at most 10 years ahead. With neither, the timer is due now.
type Timer struct {
	// Name is optional, and needs an event with a key. A named timer replaces the key's timer of the
	// same name, and can be cancelled until its event is sent to a worker.
	Name string
	// After counts from when the server stores the timer.
	After time.Duration
	// At is a time on the server's clock. A time in the past means now.
	At time.Time
}

// encode checks the timer of the event, and returns it as a protobuf message.
func (t *Timer) encode(event *Event) (*pb.Timer, error) {
	if t.Name != "" {
		if err := checkTimerName(event.Key, t.Name); err != nil {
			return nil, err
		}
	}
	switch {
	case event.Delay > 0:
		return nil, newError(ErrInvalid, "the event has both a delay and a timer: set only one")
	case t.After != 0 && !t.At.IsZero():
		return nil, newError(ErrInvalid, "the timer has both After and At: set only one")
	case t.After < 0 || t.After > maxDuration:
		return nil, newError(ErrInvalid, "the timer is due after %v, which must be from 0 to 10 years", t.After)
	case t.At.IsZero():
		return &pb.Timer{Name: t.Name, When: &pb.Timer_After{After: durationpb.New(t.After)}}, nil
	case time.Until(t.At) > maxDuration-24*time.Hour: // The server's clock may be behind this one.
		return nil, newError(ErrInvalid, "the timer is due at %v, and may be at most 10 years ahead", t.At)
	}
	at := timestamppb.New(t.At)
	at.Seconds = max(at.Seconds, 0) // Go's times reach further back than protobuf's.
	return &pb.Timer{Name: t.Name, When: &pb.Timer_At{At: at}}, nil
}

func checkTimerName(key, name string) error {
	if name == "" || len(name) > maxNameBytes || !utf8.ValidString(name) {
		return newError(ErrInvalid, "%.300q is not a timer's name: use 1 to %d bytes of UTF-8", name, maxNameBytes)
	}
	if key == "" {
		return newError(ErrInvalid, "the timer %q has no key, and a named timer needs one", name)
	}
	return nil
}

// CancelTimer cancels the key's timer of that name. It returns false if there is no such timer, or if
// its event has been sent to a worker.
//
// It first waits for the results of the events sent so far, so that it cannot overtake the timer. Their
// failures are left for [Producer.Flush] and [Confirmation.Wait]. The request is never sent twice,
// because a repeat would return false. If it gets no answer, the error has FateUnknown set.
func (p *Producer) CancelTimer(ctx context.Context, key, name string) (bool, error) {
	if err := cmp.Or(checkSize("the key's size in bytes", len(key), maxKeyBytes), checkTimerName(key, name)); err != nil {
		return false, err
	}
	p.mu.Lock()
	isClosed := p.isClosed
	p.mu.Unlock()
	if isClosed {
		return false, newError(ErrClosed, "the producer is closed")
	}
	if err := cmp.Or(p.awaitResults(ctx), ctx.Err()); err != nil {
		return false, err
	}
	request := &pb.CancelTimerRequest{Queue: p.queue, Key: key, Name: name}
	response, err := pb.NewProducerServiceClient(invoker{client: p.client}).CancelTimer(ctx, request)
	return response.GetCancelled(), err
}

// CancelTimer cancels the timer of that name of the event's key, atomically with the event's ack. If the
// handler fails, nothing is cancelled. It is harmless if there is no such timer. It also cancels such a
// timer that the handler has emitted so far, but not one that it emits afterwards. The key's next event
// starts once the ack is confirmed.
//
// It returns an [ErrInvalid] for an event without a key, for a name that is not 1 to 256 bytes of UTF-8,
// and for more than 1,000 names. Once the handler has returned, it returns an [ErrClosed].
func (d *Delivery) CancelTimer(name string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.hasEnded {
		return newError(ErrClosed, "the handler has returned, so its event can no longer cancel a timer: call CancelTimer earlier")
	}
	if err := checkTimerName(d.Key, name); err != nil {
		return err
	}
	if !d.cancelledTimers[name] {
		if err := checkSize("the number of timers to cancel", len(d.cancelledTimers)+1, maxCancelsPerAck); err != nil {
			return err
		}
	}
	d.dropEmittedTimer(name)
	if d.cancelledTimers == nil {
		d.cancelledTimers = map[string]bool{}
	}
	d.cancelledTimers[name] = true
	return nil
}
