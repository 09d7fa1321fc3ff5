package keylane_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"keylane.invalid/keylane"
	pb "keylane.invalid/keylane/keylanepb"
)

// reminder is an event with the timer "remind", which is not due during a test.
func reminder(key string) keylane.Event {
	return keylane.Event{Key: key, Timer: &keylane.Timer{Name: "remind", After: time.Hour}}
}

func (f *fixture) remind(key string) {
	producer := f.producer(f.client, keylane.ProducerConfig{})
	must(must(producer.Send(f.ctx, reminder(key))).Wait(f.ctx))
}

// holdRun starts a worker, and returns once it has all `count` events of the key "k" in one lease.
func (f *fixture) holdRun(client *keylane.Client, count int) chan heldCall {
	must(f.admin.UpdateQueue(f.ctx, &pb.UpdateQueueRequest{Queue: "q", Settings: settings{"inbox_target": "1h"}}))
	_, calls := f.hold(client, keylane.WorkerConfig{})
	// The server sends ahead only to a worker whose speed it has measured.
	f.push("warm-up", 0, 1, 2, 3, 4)
	for range 5 {
		receive(f, calls).finish <- nil
	}
	f.waitUntilEmpty()
	f.push("k", make([]any, count)...)
	f.eventually("the whole run", func() bool { return int(f.key("k").GetLease().GetEvents()) == count })
	return calls
}

func TestInvalidTimerIsRefusedBeforeItIsBuffered(t *testing.T) {
	f := setUp(t, nil)
	producer, elevenYears := f.producer(f.client, keylane.ProducerConfig{}), 11*366*24*time.Hour
	for _, event := range []keylane.Event{
		{Key: "k", Timer: &keylane.Timer{After: time.Hour, At: time.Now()}},
		{Key: "k", Timer: &keylane.Timer{After: -1}},
		{Key: "k", Timer: &keylane.Timer{After: elevenYears}},
		{Key: "k", Timer: &keylane.Timer{At: time.Now().Add(elevenYears)}},
		{Key: "k", Timer: &keylane.Timer{Name: strings.Repeat("n", 257)}},
		{Key: "k", Timer: &keylane.Timer{Name: "\xff"}},
		{Key: "k", Timer: &keylane.Timer{}, Delay: time.Second},
		{Timer: &keylane.Timer{Name: "remind"}},
	} {
		f.fails(errorOf(producer.Send(f.ctx, event)), keylane.ErrInvalid)
	}
	dueNow := []keylane.Timer{{}, {Name: strings.Repeat("n", 256)}, {At: time.Time{}.AddDate(-1, 0, 0)}}
	for _, timer := range dueNow {
		must(producer.Send(f.ctx, keylane.Event{Key: "k", Timer: &timer}))
	}
	f.ok(producer.Flush(f.ctx))
	f.eventually("the timers to fire", func() bool { return int(f.queue().Pending) == len(dueNow) })
}

func TestCancelTimerLeavesEarlierFailuresForFlush(t *testing.T) {
	f := setUp(t, nil)
	must(f.admin.BanKey(f.ctx, &pb.BanKeyRequest{Queue: "q", Key: "banned"}))
	producer := f.producer(f.client, keylane.ProducerConfig{})
	f.send(producer, "banned", 0)
	must(producer.Send(f.ctx, reminder("k")))
	f.equal(must(producer.CancelTimer(f.ctx, "k", "remind")), true)
	f.fails(producer.Flush(f.ctx), keylane.ErrKeyBanned)
	f.fails(errorOf(producer.CancelTimer(f.ctx, "k", "")), keylane.ErrInvalid)
	f.fails(errorOf(producer.CancelTimer(f.ctx, "", "remind")), keylane.ErrInvalid)
	ended, cancel := context.WithCancel(f.ctx)
	cancel()
	f.equal(errors.Is(errorOf(producer.CancelTimer(ended, "k", "remind")), context.Canceled), true)
	f.ok(producer.Close(f.ctx))
	f.fails(errorOf(producer.CancelTimer(f.ctx, "k", "remind")), keylane.ErrClosed)
}

func TestCancelTimerReconnectsButIsNeverRepeated(t *testing.T) {
	f := setUp(t, nil)
	f.remind("the-key")
	relay, client := f.relay()
	producer := f.producer(client, keylane.ProducerConfig{})
	for range 2 {
		f.equal(must(producer.CancelTimer(f.ctx, "other", "remind")), false)
	}
	f.equal(relay.accepted.Load(), 1)
	relay.cutsAt.Store(new("the-key"))
	_, err := producer.CancelTimer(f.ctx, "the-key", "remind")
	f.equal([]any{f.fails(err, keylane.ErrUnavailable).FateUnknown, f.queue().Timers}, "[true 1]")
	f.equal(must(producer.CancelTimer(f.ctx, "the-key", "remind")), true)
	f.server.Kill()
	_, err = producer.CancelTimer(f.ctx, "the-key", "remind")
	f.equal(f.fails(err, keylane.ErrUnavailable).FateUnknown, false)
}

func TestHandlerCannotCancelAnInvalidName(t *testing.T) {
	f := newFixture(t)
	f.fails(new(keylane.Delivery).CancelTimer("remind"), keylane.ErrInvalid)
	event := &keylane.Delivery{Key: "k"}
	for _, name := range []string{"", "\xff", strings.Repeat("n", 257)} {
		f.fails(event.CancelTimer(name), keylane.ErrInvalid)
	}
	for n := range 2000 {
		f.ok(event.CancelTimer(fmt.Sprint(n % 1000)))
	}
	f.fails(event.CancelTimer("one too many"), keylane.ErrInvalid)
}

func TestResentAckDoesNotCancelATimerThatWasSetSince(t *testing.T) {
	f := setUp(t, nil)
	f.remind("k")
	f.push("k", 0, 1)
	relay, client := f.relay()
	f.workBatches(client, 2, func(_ context.Context, events []*keylane.Delivery) error {
		relay.dropsResponses.Store(events[0].Key == "k")
		return events[0].CancelTimer("remind")
	})
	f.eventually("the cancel", func() bool { return f.queue().Timers == 0 })
	f.waitUntilEmpty()
	f.remind("k")
	relay.cut()
	f.push("other", "after the resent ack")
	f.waitUntilEmpty()
	f.equal(f.queue().Timers, 1)
}

func TestKeysNextEventWaitsForTheAckThatCancelsATimer(t *testing.T) {
	f := setUp(t, nil)
	f.remind("k")
	relay, client := f.relay()
	calls := f.holdRun(client, 2)
	first := receive(f, calls)
	relay.silence()
	f.ok(first.CancelTimer("remind"))
	first.finish <- nil
	select {
	case <-calls:
		t.Fatal("the next event started before the server had the cancel")
	case <-time.After(100 * time.Millisecond):
	}
	relay.cut()
	second := receive(f, calls)
	f.equal(f.queue().Timers, 0)
	f.remind("k")
	second.finish <- nil
	f.waitUntilEmpty()
	f.equal(f.queue().Timers, 1)
}

func TestBatchCancelsMoreTimersThanFitInOneRequest(t *testing.T) {
	const count = 20
	f := setUp(t, nil)
	producer := f.producer(f.client, keylane.ProducerConfig{})
	name := func(event, n int) string { return fmt.Sprintf("%0128d%0128d", event, n) }
	for event := range count {
		must(producer.Send(f.ctx, keylane.Event{Key: "k", Timer: &keylane.Timer{Name: name(event, 0), After: time.Hour}}))
		f.send(producer, "k", event)
	}
	f.send(producer, "k", count)
	f.ok(producer.Flush(f.ctx))
	f.workBatches(f.client, count+1, func(_ context.Context, events []*keylane.Delivery) error {
		for _, event := range events {
			number := must(strconv.Atoi(string(event.Payload)))
			for n := range 1000 {
				event.Fail(event.CancelTimer(name(number, n)))
			}
			if event.SetState(event.Payload); number == count {
				event.Fail(keylane.RetryIn(time.Hour, errors.New("planned")))
			}
		}
		return nil
	})
	f.eventually("the nack", func() bool { return f.key("k").Failures == 1 })
	f.equal([]any{f.queue().Pending, f.queue().Timers, string(f.key("k").State)}, []any{1, 0, count - 1})
}

func TestTenantAndScheduleCallsAreRepeatedOnlyIfThatIsHarmless(t *testing.T) {
	f := setUp(t, nil)
	relay, client := f.relay()
	admin := client.Admin()
	must(admin.UpdateTenant(f.ctx, &pb.UpdateTenantRequest{Queue: "q", Tenant: "the-name", Settings: settings{"weight": "3"}}))
	must(admin.PauseTenant(f.ctx, &pb.PauseTenantRequest{Queue: "q", Tenant: "the-name"}))
	f.equal(must(admin.ListTenants(f.ctx, &pb.ListTenantsRequest{Queue: "q"})).Tenants[0].Paused, true)
	relay.cutsAt.Store(new("the-name"))
	must(admin.ResumeTenant(f.ctx, &pb.ResumeTenantRequest{Queue: "q", Tenant: "the-name"}))
	tenant := must(admin.GetTenant(f.ctx, &pb.GetTenantRequest{Queue: "q", Tenant: "the-name"})).Tenant
	f.equal([]any{tenant.Paused, tenant.Settings["weight"]}, "[false 3]")

	f.remind("k")
	f.equal(must(admin.ListTimers(f.ctx, &pb.ListTimersRequest{Queue: "q"})).Timers[0].Name, "remind")

	relay.cutsAt.Store(new("the-name"))
	schedule := &pb.Schedule{Name: "the-name", Cron: "0 0 29 2 *", Key: "k"}
	must(admin.CreateSchedule(f.ctx, &pb.CreateScheduleRequest{Queue: "q", Schedule: schedule}))
	f.equal(len(must(admin.ListSchedules(f.ctx, &pb.ListSchedulesRequest{Queue: "q"})).Schedules), 1)
	relay.cutsAt.Store(new("the-name"))
	deletion := &pb.DeleteScheduleRequest{Queue: "q", Name: "the-name"}
	f.equal(f.fails(errorOf(admin.DeleteSchedule(f.ctx, deletion)), keylane.ErrUnavailable).FateUnknown, true)
	f.equal(must(admin.DeleteSchedule(f.ctx, deletion)).Deleted, true)
}
