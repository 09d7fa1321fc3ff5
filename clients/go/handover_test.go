package keylane_test

import (
	"context"
	"testing"
	"time"

	"keylane.invalid/keylane"
	pb "keylane.invalid/keylane/keylanepb"
)

func TestHandlerKeepsItsKeyThroughACutAndARestart(t *testing.T) {
	f := setUp(t, nil)
	f.push("k", 0, 1)
	relay, client := f.relay()
	_, calls := f.hold(client, keylane.WorkerConfig{})
	call := receive(f, calls)
	relay.cut()
	f.eventually("a new stream", func() bool { return relay.accepted.Load() > 1 })
	f.server.Restart()
	f.eventually("the resumed lease", func() bool { return f.key("k").GetLease().GetToken() == call.Token })
	f.ok(call.ctx.Err())
	f.server.Kill()
	call.SetState([]byte("kept"))
	call.finish <- nil
	f.server.Restart()
	next := receive(f, calls)
	f.equal([]any{string(next.Payload), next.Attempt, string(next.State())}, "[1 1 kept]")
	f.eventually("the ack", func() bool { return f.queue().Pending == 1 })
}

func TestLeaseIsRenewedAndASilentStreamIsReplaced(t *testing.T) {
	f := setUp(t, settings{"handover_grace": "10s", "lease_timeout": "10s"})
	f.push("k", 0)
	relay, client := f.relay()
	_, calls := f.hold(client, keylane.WorkerConfig{})
	call := receive(f, calls)
	relay.silenceOpen()
	f.eventually("an old lease", func() bool {
		return call.ctx.Err() != nil || f.key("k").GetLease().GetAge().AsDuration() > 11*time.Second
	})
	f.ok(context.Cause(call.ctx))
	call.finish <- nil
	f.waitUntilEmpty()
	f.equal(len(calls), 0)
}

func TestHandlerIsCancelledBeforeAnotherWorkerGetsItsKey(t *testing.T) {
	for _, fault := range []string{"silence", "silence and cut"} {
		t.Run(fault, func(t *testing.T) {
			f := setUp(t, settings{"handover_grace": "3s", "lease_timeout": "3s"})
			f.push("k", 0)
			relay, client := f.relay()
			_, calls := f.hold(client, keylane.WorkerConfig{})
			first := receive(f, calls)
			if relay.silence(); fault == "silence and cut" {
				relay.closeOpen()
			}
			seen := make(chan error, 10)
			f.work(f.client, keylane.WorkerConfig{}, func(context.Context, *keylane.Delivery) error {
				seen <- context.Cause(first.ctx)
				return nil
			})
			f.fails(receive(f, seen), keylane.ErrLeaseLost)
		})
	}
}

func TestKeyWaitsForTheHandlerOfItsLostLease(t *testing.T) {
	f := setUp(t, settings{"handover": "on-disconnect"})
	f.push("k", 0)
	relay, client := f.relay()
	_, calls := f.hold(client, keylane.WorkerConfig{})
	first := receive(f, calls)
	relay.cut()
	receive(f, first.ctx.Done())
	f.eventually("a new lease", func() bool { return f.key("k").GetLease().GetToken() > first.Token })
	// This event follows the new lease on the stream, so the worker has had its chance to start that.
	f.push("other", 0)
	f.equal(receive(f, calls).Key, "other")
	f.equal(len(calls), 0)
	first.finish <- nil
	f.equal(receive(f, calls).Key, "k")
}

func TestOperatorTakesAKeyFromItsHandler(t *testing.T) {
	f := setUp(t, nil)
	f.push("k", 0, 1)
	_, calls := f.hold(f.client, keylane.WorkerConfig{})
	call := receive(f, calls)
	must(f.admin.SkipKey(f.ctx, &pb.SkipKeyRequest{Queue: "q", Key: "k"}))
	receive(f, call.ctx.Done())
	f.fails(context.Cause(call.ctx), keylane.ErrLeaseLost)
	call.SetState([]byte("dropped"))
	call.finish <- nil
	next := receive(f, calls)
	f.equal([]string{string(next.Payload), string(next.State())}, "[1 ]")
}

func TestDrainFailsIfItsAcksAreNotConfirmed(t *testing.T) {
	f := setUp(t, settings{"handover_grace": "5s"})
	f.push("k", 0)
	worker, calls := f.hold(f.client, keylane.WorkerConfig{})
	call := receive(f, calls)
	worker.drain()
	f.server.Kill()
	call.finish <- nil
	f.fails(receive(f, worker.result), keylane.ErrUnavailable)
}
