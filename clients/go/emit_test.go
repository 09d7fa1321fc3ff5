// What is particular to this SDK. The conformance suite takes emit through faults.

package keylane_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"keylane.invalid/keylane"
	pb "keylane.invalid/keylane/keylanepb"
)

// target waits until all that "q" emits has arrived, and returns the queue "out".
func (f *fixture) target() *pb.Queue {
	f.eventually("an empty queue and outbox", func() bool { q := f.queue(); return q.Pending+q.Outbox == 0 })
	return must(f.admin.GetQueue(f.ctx, &pb.GetQueueRequest{Queue: "out"})).Queue
}

func TestEmitCopiesTheEventAtTheCall(t *testing.T) {
	f := setUp(t, nil)
	f.push("k", 0)
	f.work(f.client, keylane.WorkerConfig{}, func(ctx context.Context, event *keylane.Delivery) error {
		emitted := keylane.Event{Key: "k", Payload: []byte("before"), Headers: settings{"h": "before"}}
		err := event.Emit(ctx, "out", emitted)
		copy(emitted.Payload, "after!")
		emitted.Headers["h"] = "after"
		return err
	})
	f.equal(f.target().Pending, 1)
	stored := must(f.admin.Peek(f.ctx, &pb.PeekRequest{Queue: "out"})).Events[0]
	f.equal([]string{string(stored.Payload), stored.Headers["h"]}, "[before before]")
}

func TestEmitThatRacesWithTheHandlersEndEitherCountsOrFails(t *testing.T) {
	f := setUp(t, nil)
	f.push("k", 0)
	_, calls := f.hold(f.client, keylane.WorkerConfig{})
	call := receive(f, calls)
	f.ok(call.Emit(call.ctx, "out", keylane.Event{}))
	var emitters sync.WaitGroup
	accepted := make(chan bool, 400)
	for range cap(accepted) {
		emitters.Go(func() {
			if call.Emit(call.ctx, "out", keylane.Event{}) == nil {
				accepted <- true
			}
		})
	}
	call.finish <- nil
	emitters.Wait()
	f.equal(f.target().Pending, 1+len(accepted))
	f.fails(call.Emit(call.ctx, "out", keylane.Event{}), keylane.ErrClosed)
	f.fails(call.CancelTimer("remind"), keylane.ErrClosed)
}

func TestEmitAndCancelTimerTakeEffectInTheOrderOfTheCalls(t *testing.T) {
	f := setUp(t, nil)
	keys := []string{"set cancel", "cancel set", "cancel set cancel"}
	_, calls := f.hold(f.client, keylane.WorkerConfig{})
	for _, key := range keys {
		f.push(key, 0)
		call := receive(f, calls)
		f.ok(call.Emit(call.ctx, "out", reminder(key)))
		f.ok(call.Emit(call.ctx, "q", reminder("beside")))
		for step := range strings.FieldsSeq(key) {
			if step == "set" {
				f.ok(call.Emit(call.ctx, "q", reminder(key)))
			} else {
				f.ok(call.CancelTimer("remind"))
			}
		}
		call.finish <- nil
	}
	f.equal(f.target().Timers, len(keys))
	var kept []string
	for _, timer := range must(f.admin.ListTimers(f.ctx, &pb.ListTimersRequest{Queue: "q"})).Timers {
		kept = append(kept, timer.Key)
	}
	slices.Sort(kept)
	f.equal(kept, []string{"beside", "cancel set"})
}

func TestNoHandlerStartsWhile32MiBOfEmitsAreUnconfirmed(t *testing.T) {
	f := setUp(t, nil)
	relay, client := f.relay()
	calls, large := f.holdRun(client, 33), keylane.Event{Key: "k", Payload: make([]byte, 1<<20)}
	for range 32 {
		call := receive(f, calls)
		relay.silence()
		f.ok(call.Emit(call.ctx, "out", large))
		call.finish <- nil
	}
	// A handler that could start would do so during these calls.
	for range 20 {
		f.equal(f.queue().Pending, 33)
	}
	f.equal(len(calls), 0)
	relay.cut()
	receive(f, calls).finish <- nil
	f.equal(f.target().Pending, 32)
}

func TestRunEmitsMoreEventsThanFitInOneRequest(t *testing.T) {
	const events = 102
	f := setUp(t, nil)
	relay, client := f.relay()
	calls := f.holdRun(client, events+1)
	for range events {
		call := receive(f, calls)
		relay.silence()
		for range 1000 {
			f.ok(call.Emit(call.ctx, "out", keylane.Event{}))
		}
		call.finish <- nil
	}
	last := receive(f, calls)
	relay.cut()
	last.finish <- nil
	f.equal(f.target().Pending, events*1000)
}

func TestEmitsGetThroughAProxyThatCutsStreamsAtOneMiB(t *testing.T) {
	f := setUp(t, nil)
	for key := range 4 {
		f.push(fmt.Sprint(key), make([]any, 100)...)
	}
	relay, client := f.relay()
	relay.limit.Store(1 << 20)
	f.work(client, keylane.WorkerConfig{}, func(ctx context.Context, event *keylane.Delivery) error {
		return event.Emit(ctx, "out", keylane.Event{Key: event.Key, Payload: make([]byte, 10_000)})
	})
	f.equal(f.target().Pending, 400)
	f.equal(relay.accepted.Load() > 3, true)
}
