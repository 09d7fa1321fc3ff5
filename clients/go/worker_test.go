package keylane_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.opentelemetry.io/otel/trace"

	"keylane.invalid/keylane"
	pb "keylane.invalid/keylane/keylanepb"
)

// countInOrder keeps each key's number of events in its state, and reports an event that is out of order.
func (f *fixture) countInOrder(_ context.Context, event *keylane.Delivery) error {
	count, _ := strconv.Atoi(string(event.State()))
	if strconv.Itoa(count) != string(event.Payload) {
		f.Errorf("key %s got event %s after %d others", event.Key, event.Payload, count)
	}
	event.SetState(fmt.Append(nil, count+1))
	return nil
}

func TestKeysStayInOrderThroughFailuresAndCuts(t *testing.T) {
	f := setUp(t, settings{"shards": "3", "max_attempts": "100"})
	relay, client := f.relay()
	var calls atomic.Int64
	var busy [100]atomic.Bool
	handler := func(ctx context.Context, event *keylane.Delivery) error {
		key := must(strconv.Atoi(event.Key))
		if busy[key].Swap(true) {
			t.Errorf("key %d has two handlers", key)
		}
		defer busy[key].Store(false)
		runtime.Gosched()
		f.countInOrder(ctx, event)
		if call := calls.Add(1); call%450 == 0 {
			relay.cut()
		} else if call%97 == 0 {
			return keylane.RetryIn(0, errors.New("planned"))
		}
		return nil
	}
	f.work(client, keylane.WorkerConfig{Concurrency: 4}, handler)
	f.work(client, keylane.WorkerConfig{MaxInbox: 50}, handler)
	producer := f.producer(client, keylane.ProducerConfig{BufferBytes: 100_000})
	for n := range 2000 {
		f.send(producer, fmt.Sprint(n%100), n/100)
	}
	f.ok(producer.Close(f.ctx))
	f.waitUntilEmpty()
	for key := range 100 {
		f.equal(string(f.key(fmt.Sprint(key)).State), 20)
	}
}

func TestHandlerGetsTheEventAndItsTrace(t *testing.T) {
	f := setUp(t, nil)
	span := trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{7}, SpanID: trace.SpanID{8}})
	headers := settings{"h": "v"}
	event := keylane.Event{Key: "k", Payload: []byte("p"), Type: "t", Headers: headers, DedupID: "d"}
	sent := must(f.producer(f.client, keylane.ProducerConfig{}).Send(trace.ContextWithSpanContext(f.ctx, span), event))
	event.Payload[0] = 'x'
	_, calls := f.hold(f.client, keylane.WorkerConfig{})
	call := receive(f, calls)
	f.equal([]any{call.Key, string(call.Payload), call.Type, call.Headers["h"], call.DedupID, call.Attempt, call.Redelivered}, "[k p t v d 1 false]")
	f.equal([]any{call.ID, call.Token}, []any{must(sent.Wait(f.ctx)).ID, f.key("k").Lease.Token})
	f.equal(time.Since(call.PushTime).Abs() < timeout, true)
	f.equal(trace.SpanContextFromContext(call.ctx).TraceID(), span.TraceID())
	f.equal(headers, "map[h:v]")
}

func TestOutcomesChooseWhatHappensToAnEvent(t *testing.T) {
	f := setUp(t, settings{"retry_min": "1h", "retry_max": "1h"})
	f.push("k", "first", "second")
	_, calls := f.hold(f.client, keylane.WorkerConfig{})
	for _, step := range []struct {
		want    string
		state   string
		outcome error
	}{
		{"first 1 ", "dropped", keylane.Postpone(time.Millisecond)},
		{"first 1 ", "dropped", fmt.Errorf("wrapped: %w", keylane.RetryIn(-time.Second, nil))},
		{"first 2 ", "kept", nil},
		{"second 1 kept", "dropped", keylane.GiveUp(errors.New("hopeless"))},
	} {
		call := receive(f, calls)
		f.equal(fmt.Sprintf("%s %d %s", call.Payload, call.Attempt, call.State()), step.want)
		call.SetState([]byte(step.state))
		call.finish <- step.outcome
	}
	f.eventually("a held key", func() bool { return f.key("k").Status == pb.KeyStatus_KEY_STATUS_HELD })
	f.equal([]string{f.key("k").LastFailure, string(f.key("k").State)}, "[hopeless kept]")
	must(f.admin.ResumeKey(f.ctx, &pb.ResumeKeyRequest{Queue: "q", Key: "k"}))
	call := receive(f, calls)
	call.SetState(nil)
	call.finish <- nil
	f.waitUntilEmpty()
	f.equal(len(f.key("k").State), 0)
}

func TestEveryKindOfFailureIsANack(t *testing.T) {
	f := setUp(t, settings{"max_attempts": "1"})
	reasons := settings{"panic": "panicked: boom", "exit": "panicked", "state": "may be at most 16384", "text": "\uFFFDéé"}
	for key := range reasons {
		f.push(key, 0)
	}
	f.work(f.client, keylane.WorkerConfig{Concurrency: 1}, func(_ context.Context, event *keylane.Delivery) error {
		switch event.Key {
		case "panic":
			panic("boom")
		case "exit":
			runtime.Goexit()
		case "state":
			event.SetState(make([]byte, 16<<10+1))
			return nil
		}
		return errors.New("\xff" + strings.Repeat("é", 9<<20))
	})
	f.eventually("held keys", func() bool { return f.queue().HeldKeys == 4 })
	for key, reason := range reasons {
		if got := f.key(key).LastFailure; !strings.Contains(got, reason) {
			t.Errorf("the reason for %s is %q", key, got)
		}
	}
}

func TestAckWaitsForWhatTheHandlerSent(t *testing.T) {
	f := setUp(t, settings{"max_attempts": "1"})
	must(f.admin.CreateQueue(f.ctx, &pb.CreateQueueRequest{Queue: "next"}))
	must(f.admin.BanKey(f.ctx, &pb.BanKeyRequest{Queue: "next", Key: "unread"}))
	must(f.admin.BanKey(f.ctx, &pb.BanKeyRequest{Queue: "next", Key: "read"}))
	next := must(f.client.NewProducer("next", keylane.ProducerConfig{}))
	defer next.Close(f.ctx)
	for _, key := range []string{"stored", "unread", "read"} {
		f.push(key, 0)
	}
	f.work(f.client, keylane.WorkerConfig{}, func(ctx context.Context, event *keylane.Delivery) error {
		sent, err := next.Send(ctx, keylane.Event{Key: event.Key})
		if event.Key == "read" {
			sent.Wait(ctx)
		}
		return err
	})
	f.eventually("one held event", func() bool { queue := f.queue(); return queue.HeldKeys == 1 && queue.Pending == 1 })
	f.equal(strings.Contains(f.key("unread").LastFailure, "the handler sent"), true)
	f.equal(must(f.admin.GetQueue(f.ctx, &pb.GetQueueRequest{Queue: "next"})).Queue.Pending, 1)
}

func TestDrainFinishesRunningEventsAndReturnsTheRest(t *testing.T) {
	f := setUp(t, nil)
	f.push("a", 0, 1)
	f.push("b", 0, 1)
	worker, calls := f.hold(f.client, keylane.WorkerConfig{Concurrency: 1})
	first := receive(f, calls)
	worker.drain()
	_, others := f.hold(f.client, keylane.WorkerConfig{})
	for n := range 3 {
		if n == 2 {
			f.ok(first.ctx.Err())
			first.finish <- nil
			f.ok(receive(f, worker.result))
		}
		call := receive(f, others)
		f.equal([]any{call.Key == first.Key, call.Attempt, call.Redelivered}, []any{n == 2, 1, false})
		call.finish <- nil
	}
	f.waitUntilEmpty()
	f.equal(len(calls), 0)
	f.fails(worker.Run(f.ctx, f.countInOrder), keylane.ErrConfig)
}

func TestCancelStopsHandlersAndUsesNoAttempt(t *testing.T) {
	f := setUp(t, nil)
	f.push("k", 0)
	worker, calls := f.hold(f.client, keylane.WorkerConfig{})
	call := receive(f, calls)
	worker.Cancel()
	f.fails(context.Cause(call.ctx), keylane.ErrClosed)
	call.finish <- nil
	f.ok(receive(f, worker.result))
	_, calls = f.hold(f.client, keylane.WorkerConfig{})
	again := receive(f, calls)
	f.equal([]any{again.Attempt, again.Redelivered}, "[1 true]")
}

func TestWorkerWaitsForItsQueueAndObeysAnOperatorsDrain(t *testing.T) {
	f := setUp(t, nil)
	must(f.admin.DeleteQueue(f.ctx, &pb.DeleteQueueRequest{Queue: "q"}))
	relay, client := f.relay()
	worker := f.work(client, keylane.WorkerConfig{Name: "w"}, f.countInOrder)
	f.eventually("a second try", func() bool { return relay.accepted.Load() > 1 })
	f.push("k", 0)
	f.waitUntilEmpty()
	must(f.admin.DrainWorker(f.ctx, &pb.DrainWorkerRequest{Queue: "q", Worker: "w"}))
	f.ok(receive(f, worker.result))
}

func TestIdleWorkerStopsWithoutAServer(t *testing.T) {
	f := newFixture(t)
	worker := f.work(f.connect(keylane.Config{Addresses: reserveAddress(t)}), keylane.WorkerConfig{}, f.countInOrder)
	worker.drain()
	f.ok(receive(f, worker.result))
}

type lines chan string

func (l lines) Write(line []byte) (int, error) {
	l <- string(line)
	return len(line), nil
}

func TestHandlersErrorIsLoggedUnlessItChoseTheOutcome(t *testing.T) {
	f := setUp(t, nil)
	f.push("k", 0)
	logged := make(lines, 100)
	client := f.connect(keylane.Config{Addresses: f.server.Address, Logger: slog.New(slog.NewTextHandler(logged, nil))})
	_, calls := f.hold(client, keylane.WorkerConfig{})
	receive(f, calls).finish <- keylane.RetryIn(0, errors.New("expected"))
	receive(f, calls).finish <- errors.New("surprise")
	f.equal(strings.HasSuffix(receive(f, logged), "attempt=2 events=1 error=surprise\n"), true)
}
