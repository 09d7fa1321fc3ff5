package keylane_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"keylane.invalid/keylane"
	pb "keylane.invalid/keylane/keylanepb"
)

func TestReceiptsNameTheStoredEvents(t *testing.T) {
	f := setUp(t, settings{"shards": "3"})
	producer := f.producer(f.client, keylane.ProducerConfig{})
	var sent []*keylane.Confirmation
	for _, id := range []string{"a", "b", "a", "c"} {
		sent = append(sent, must(producer.Send(f.ctx, keylane.Event{Key: "k", DedupID: id})))
	}
	f.ok(producer.Flush(f.ctx))
	events := must(f.admin.Peek(f.ctx, &pb.PeekRequest{Queue: "q", Key: new("k")})).Events
	f.equal(len(events), 3)
	for n, want := range []keylane.Receipt{{ID: events[0].Id}, {ID: events[1].Id}, {ID: events[0].Id, Duplicate: true}, {ID: events[2].Id}} {
		f.equal(must(sent[n].Wait(f.ctx)), want)
	}
}

func TestBadEventsFailAtOnceAndAlone(t *testing.T) {
	f := setUp(t, nil)
	producer, long, many := f.producer(f.client, keylane.ProducerConfig{}), strings.Repeat, settings{}
	for n := range 65 {
		many[fmt.Sprint(n)] = ""
	}
	for _, event := range []keylane.Event{
		{Key: long("k", 1025)}, {Payload: make([]byte, 1<<20+1)}, {Type: long("t", 257)}, {DedupID: long("d", 257)},
		{Headers: many}, {Headers: settings{"h": long("v", 16<<10)}}, {Delay: 11 * 366 * 24 * time.Hour},
		{Key: "\xff"}, {Headers: settings{"h": "\xff"}},
	} {
		f.fails(errorOf(producer.Send(f.ctx, event)), keylane.ErrInvalid)
	}
	must(producer.Send(f.ctx, keylane.Event{Key: long("k", 1024), Payload: make([]byte, 1<<20), Type: long("t", 256),
		DedupID: long("d", 256), Headers: settings{"h": long("v", 16<<10-1)}, Delay: 10 * 366 * 24 * time.Hour}))
	f.ok(producer.Close(f.ctx))
	f.equal(f.key(long("k", 1024)).Status, pb.KeyStatus_KEY_STATUS_DELAYED)
	f.fails(errorOf(producer.Send(f.ctx, keylane.Event{})), keylane.ErrClosed)
}

func TestEventsAreStoredOnceAndInOrderThroughRestarts(t *testing.T) {
	f := setUp(t, settings{"shards": "2"})
	producer := f.producer(f.client, keylane.ProducerConfig{BufferBytes: 100_000})
	var senders sync.WaitGroup
	for key := range 4 {
		senders.Go(func() {
			for n := range 1000 {
				f.send(producer, fmt.Sprint(key), n)
			}
		})
	}
	for _, count := range []uint64{500, 2000} {
		f.eventually("progress", func() bool { return f.queue().Pending >= count })
		f.server.Restart()
	}
	senders.Wait()
	f.ok(producer.Close(f.ctx))
	for key := range 4 {
		f.equal(f.stored(fmt.Sprint(key)), upTo(1000))
	}
}

func TestBatchWhoseAnswerIsLostIsStoredOnce(t *testing.T) {
	f := setUp(t, nil)
	relay, client := f.relay()
	producer := f.producer(client, keylane.ProducerConfig{})
	must(f.send(producer, "k", 0).Wait(f.ctx))
	relay.dropsResponses.Store(true)
	f.send(producer, "k", 1)
	f.eventually("the second event", func() bool { return f.queue().Pending == 2 })
	relay.cut()
	f.send(producer, "k", 2)
	f.ok(producer.Close(f.ctx))
	f.equal(f.stored("k"), upTo(3))
}

func TestUnansweredBatchHasAnUnknownFate(t *testing.T) {
	f := setUp(t, nil)
	relay, client := f.relay()
	producer := f.producer(client, keylane.ProducerConfig{DeliveryTimeout: 10 * time.Second})
	must(f.send(producer, "k", "first").Wait(f.ctx))
	relay.silence()
	f.equal(f.fails(errorOf(f.send(producer, "k", "lost").Wait(f.ctx)), keylane.ErrTimedOut).FateUnknown, true)
	f.fails(producer.Flush(f.ctx), keylane.ErrTimedOut)
	relay.cut()
	f.send(producer, "k", "last")
	f.ok(producer.Close(f.ctx))
	f.equal(f.stored("k"), "[first last]")
}

func TestExpiredEventDoesNotFailLaterUnansweredBatches(t *testing.T) {
	const deliveryTimeout = 10 * time.Second
	f := setUp(t, nil)
	relay, client := f.relay()
	producer := f.producer(client, keylane.ProducerConfig{DeliveryTimeout: deliveryTimeout})
	must(f.send(producer, "k", "first").Wait(f.ctx))
	relay.dropsResponses.Store(true)
	expires := f.send(producer, "k", "expires")
	// The next event's deadline must be well after this one's.
	halfway, cancel := context.WithTimeout(f.ctx, deliveryTimeout/2)
	defer cancel()
	f.equal(errorOf(expires.Wait(halfway)), context.DeadlineExceeded)
	later := f.send(producer, "other", "later")
	f.equal(f.fails(errorOf(expires.Wait(f.ctx)), keylane.ErrTimedOut).FateUnknown, true)
	relay.cut()
	f.ok(errorOf(later.Wait(f.ctx)))
	f.send(producer, "k", "last")
	f.fails(producer.Close(f.ctx), keylane.ErrTimedOut)
	f.equal([]any{f.stored("k"), f.stored("other")}, "[[first expires last] [later]]")
}

func TestRefusedEventsAreRetriedInOrder(t *testing.T) {
	for _, limit := range []string{"max_pending_per_key", "max_pending"} {
		t.Run(limit, func(t *testing.T) {
			f := setUp(t, settings{limit: "1500"})
			producer := f.producer(f.client, keylane.ProducerConfig{})
			for n := range 5000 {
				f.send(producer, "full", n)
			}
			f.eventually("a refusal", func() bool { return f.queue().Counters.Refused > 0 })
			if limit == "max_pending_per_key" {
				must(f.send(producer, "other", 0).Wait(f.ctx))
			}
			var handled []string
			worker := f.work(f.client, keylane.WorkerConfig{}, func(_ context.Context, event *keylane.Delivery) error {
				if event.Key == "full" {
					handled = append(handled, string(event.Payload))
				}
				return nil
			})
			f.ok(producer.Close(f.ctx))
			f.waitUntilEmpty()
			worker.drain()
			f.ok(receive(f, worker.result))
			f.equal(handled, upTo(5000))
		})
	}
}

func TestProducerTriesAFullQueueAgainAfterItsRefusedEventsHaveFailed(t *testing.T) {
	f := setUp(t, settings{"max_pending": "1"})
	// The server asks for a delay of 100 ms, so a refused event fails at once.
	producer := f.producer(f.client, keylane.ProducerConfig{DeliveryTimeout: 100 * time.Millisecond})
	f.eventually("a batch that fits only in part", func() bool {
		f.send(producer, "fits", 0)
		return errors.Is(errorOf(f.send(producer, "refused", 0).Wait(f.ctx)), keylane.ErrQueueFull)
	})
	f.send(producer, "", 0)
	must(f.admin.UpdateQueue(f.ctx, &pb.UpdateQueueRequest{Queue: "q", Settings: settings{"max_pending": "default"}}))
	f.eventually("a stored event", func() bool {
		f.send(producer, "", 0)
		return f.queue().Pending > 1
	})
}

func TestFullKeyFillsOnlyItsHalfOfTheBuffer(t *testing.T) {
	f := setUp(t, settings{"max_pending_per_key": "1"})
	f.push("full", 0)
	producer := f.producer(f.client, keylane.ProducerConfig{BufferBytes: 10_000})
	for buffered := 0; ; buffered++ {
		ctx, cancel := context.WithTimeout(f.ctx, 200*time.Millisecond)
		_, err := producer.Send(ctx, keylane.Event{Key: "full"})
		cancel()
		if errors.Is(err, context.DeadlineExceeded) {
			break
		}
		if f.ok(err); buffered > 50 {
			t.Fatal("the buffer has no limit")
		}
	}
	must(f.send(producer, "other", 0).Wait(f.ctx))
}

func TestEventsBehindAFailedOneFailToo(t *testing.T) {
	f := setUp(t, nil)
	must(f.admin.BanKey(f.ctx, &pb.BanKeyRequest{Queue: "q", Key: "banned"}))
	f.server.Kill()
	producer := f.producer(f.client, keylane.ProducerConfig{})
	first, last := f.send(producer, "banned", 0), (*keylane.Confirmation)(nil)
	for n := range 5000 {
		last = f.send(producer, "banned", n)
	}
	other := f.send(producer, "other", 0)
	f.server.Restart()
	f.equal(f.fails(errorOf(first.Wait(f.ctx)), keylane.ErrKeyBanned).FateUnknown, false)
	f.fails(errorOf(last.Wait(f.ctx)), keylane.ErrBehindRefused)
	must(other.Wait(f.ctx))
	must(f.admin.UnbanKey(f.ctx, &pb.UnbanKeyRequest{Queue: "q", Key: "banned"}))
	must(f.send(producer, "banned", "after").Wait(f.ctx))
	f.fails(producer.Close(f.ctx), keylane.ErrKeyBanned)
	f.equal(f.stored("banned"), "[after]")
}

func TestEventsThatWereNeverSentFailWithAKnownFate(t *testing.T) {
	f := newFixture(t)
	client := f.connect(keylane.Config{Addresses: reserveAddress(t)})
	late := f.send(f.producer(client, keylane.ProducerConfig{DeliveryTimeout: 50 * time.Millisecond}), "k", 0)
	f.equal(f.fails(errorOf(late.Wait(f.ctx)), keylane.ErrTimedOut).FateUnknown, false)

	producer := f.producer(client, keylane.ProducerConfig{})
	unsent := f.send(producer, "k", 0)
	ended, cancel := context.WithCancel(f.ctx)
	cancel()
	f.equal(producer.Close(ended), context.Canceled)
	f.equal(f.fails(errorOf(unsent.Wait(f.ctx)), keylane.ErrClosed).FateUnknown, false)
}

func TestProducerContinuesAfterItsQueueIsCreatedAgain(t *testing.T) {
	f := setUp(t, settings{"shards": "2"})
	producer := f.producer(f.client, keylane.ProducerConfig{})
	for _, shards := range []string{"3", "1"} {
		must(f.send(producer, "k", "old").Wait(f.ctx))
		must(f.admin.DeleteQueue(f.ctx, &pb.DeleteQueueRequest{Queue: "q"}))
		must(f.admin.CreateQueue(f.ctx, &pb.CreateQueueRequest{Queue: "q", Settings: settings{"shards": shards}}))
		must(f.send(producer, "k", "new").Wait(f.ctx))
		f.equal(f.stored("k"), "[new]")
	}
}

func TestProducerGetsThroughAProxyThatCutsStreamsAtOneMiB(t *testing.T) {
	f := setUp(t, nil)
	relay, client := f.relay()
	relay.limit.Store(1 << 20)
	producer := f.producer(client, keylane.ProducerConfig{})
	for range 400 {
		f.send(producer, "k", strings.Repeat("x", 10_000))
	}
	f.ok(producer.Close(f.ctx))
	f.equal(f.queue().Pending, 400)
	f.equal(relay.accepted.Load() > 3, true)
}

func TestAnEventThatCannotPassAProxyFailsAloneAndNamesTheLimit(t *testing.T) {
	f := setUp(t, nil)
	relay, client := f.relay()
	relay.limit.Store(600_000)
	producer := f.producer(client, keylane.ProducerConfig{})
	before := f.send(producer, "other", "before")
	large := f.send(producer, "k", strings.Repeat("x", 700_000))
	behind, after := f.send(producer, "k", "behind"), f.send(producer, "other", "after")
	_, err := large.Wait(f.ctx)
	f.fails(err, keylane.ErrInvalid)
	f.equal(strings.Contains(err.Error(), "client_max_body_size"), true)
	f.fails(errorOf(behind.Wait(f.ctx)), keylane.ErrBehindRefused)
	must(before.Wait(f.ctx))
	must(after.Wait(f.ctx))
	f.equal(f.stored("other"), "[before after]")
}

func TestClosingTheClientStoresTheEventsOfOpenProducers(t *testing.T) {
	f := setUp(t, nil)
	must(f.admin.BanKey(f.ctx, &pb.BanKeyRequest{Queue: "q", Key: "banned"}))
	client := f.connect(keylane.Config{Addresses: f.server.Address})
	f.send(f.producer(client, keylane.ProducerConfig{}), "k", "kept")
	f.send(f.producer(client, keylane.ProducerConfig{}), "banned", "refused")
	f.fails(client.Close(), keylane.ErrKeyBanned)
	f.equal(f.stored("k"), "[kept]")
}

func TestAcksNoneIsConfirmedWithoutAnID(t *testing.T) {
	f := setUp(t, nil)
	f.fails(errorOf(f.client.NewProducer("q", keylane.ProducerConfig{Acks: 9})), keylane.ErrConfig)
	for _, acks := range []keylane.Acks{keylane.AcksNone, keylane.AcksAll} {
		receipt := must(f.send(f.producer(f.client, keylane.ProducerConfig{Acks: acks}), "k", 0).Wait(f.ctx))
		f.equal(receipt.ID == 0, acks == keylane.AcksNone)
	}
	f.eventually("both events", func() bool { return f.queue().Pending == 2 })
}
