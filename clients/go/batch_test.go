// The conformance suite has the rules for batches. These tests cover what is particular to Go.

package keylane_test

import (
	"context"
	"slices"
	"testing"

	"keylane.invalid/keylane"
	pb "keylane.invalid/keylane/keylanepb"
)

func TestBatchSizeMustFitTheInbox(t *testing.T) {
	f := newFixture(t)
	worker := must(f.connect(keylane.Config{Addresses: reserveAddress(t)}).NewWorker("q", keylane.WorkerConfig{MaxInbox: 10}))
	handler := func(context.Context, []*keylane.Delivery) error { return nil }
	f.fails(worker.RunBatches(f.ctx, 11, handler), keylane.ErrConfig)
	f.fails(worker.RunPerKey(f.ctx, 0, handler), keylane.ErrConfig)
	f.fails(worker.RunPerKey(f.ctx, 1, nil), keylane.ErrConfig)
}

func TestTooLargeAStateFailsOnlyItsEventOfAReorderedBatch(t *testing.T) {
	f := setUp(t, settings{"retry_min": "1h", "retry_max": "1h"})
	f.push("k", "fits", "too large", "behind")
	f.push("other", "fits")
	f.workBatches(f.client, 10, func(_ context.Context, events []*keylane.Delivery) error {
		slices.Reverse(events)
		for _, event := range events {
			if event.SetState(event.Payload); string(event.Payload) == "too large" {
				event.SetState(make([]byte, 16<<10+1))
			}
		}
		return nil
	})
	f.eventually("the results", func() bool { return f.key("k").Failures == 1 && f.queue().Pending == 2 })
	f.equal([]any{f.stored("k"), string(f.key("k").State)}, "[[too large behind] fits]")
}

func TestBatchThatLosesOneKeyAcksNothingAndUsesNoAttempt(t *testing.T) {
	f := setUp(t, nil)
	f.push("kept", 0, 1)
	f.push("purged", 0)
	batches := make(chan []*keylane.Delivery, 10)
	f.workBatches(f.client, 10, func(ctx context.Context, events []*keylane.Delivery) error {
		if batches <- events; len(events) == 3 {
			<-ctx.Done()
		}
		return nil
	})
	f.equal(len(receive(f, batches)), 3)
	must(f.admin.PurgeKey(f.ctx, &pb.PurgeKeyRequest{Queue: "q", Key: "purged"}))
	again := receive(f, batches)[0]
	f.equal([]any{again.Key, string(again.Payload), again.Attempt, again.Redelivered}, "[kept 0 1 true]")
	f.waitUntilEmpty()
}

func TestDeliveryThatATestMadeKeepsItsState(t *testing.T) {
	event := &keylane.Delivery{Key: "k"}
	event.SetState([]byte("set"))
	newFixture(t).equal(string(event.State()), "set")
}
