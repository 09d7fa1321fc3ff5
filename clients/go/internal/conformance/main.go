// The Go SDK's driver for the conformance suite. clients/conformance/README.md defines what it does.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"log"
	"maps"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"keylane.invalid/keylane"
	"keylane.invalid/keylane/keylanepb"
)

type options struct {
	Addresses, Queue, Token, CA, Name string
	Concurrency                       int
	DeliveryTimeoutMs                 int64 `json:"delivery_timeout_ms"`
}

type command struct {
	eventFields
	Do, Traceparent, Outcome string
	Name, Scope              string
	Call                     int64
	State                    *string
	CancelTimers             []string `json:"cancel_timers"`
	Emit                     []eventFields
	MaxEvents                int  `json:"max_events"`
	PerKey                   bool `json:"per_key"`
	FailsAlone               bool `json:"fails_alone"`
}

// eventFields describes an event to send or to emit. `finish` also has a `delay_ms` of its own.
type eventFields struct {
	Queue, Key, Payload, Type string
	DedupID                   string `json:"dedup_id"`
	Repeat                    int
	Headers                   map[string]string
	DelayMs                   int64 `json:"delay_ms"`
	Timer                     *timer
}

type timer struct {
	Name    string
	AfterMs int64  `json:"after_ms"`
	AtMs    *int64 `json:"at_ms"`
}

type fields map[string]any

var (
	output   sync.Mutex
	lastCall atomic.Int64
	waiting  sync.Map // the channel on which each running call waits for its `finish`
)

func main() {
	var o options
	check(json.Unmarshal([]byte(os.Args[1]), &o))
	config := keylane.Config{Addresses: o.Addresses, Token: o.Token}
	if o.CA != "" {
		config.TLS = &tls.Config{RootCAs: x509.NewCertPool()}
		config.TLS.RootCAs.AppendCertsFromPEM([]byte(o.CA))
	}
	client, err := keylane.NewClient(config)
	check(err)
	producer := sync.OnceValue(func() *keylane.Producer {
		timeout := time.Duration(o.DeliveryTimeoutMs) * time.Millisecond
		producer, err := client.NewProducer(o.Queue, keylane.ProducerConfig{DeliveryTimeout: timeout})
		check(err)
		return producer
	})
	ctx := context.Background()
	working, drain := context.WithCancel(ctx)
	defer drain()
	for input := json.NewDecoder(os.Stdin); input.More(); {
		var c command
		check(input.Decode(&c))
		switch c.Do {
		case "send":
			send(producer(), c)
		case "cancel_timer":
			cancelled, err := producer().CancelTimer(ctx, c.Key, c.Name)
			report("cancelled", fields{"key": c.Key, "name": c.Name, "cancelled": cancelled, "error": kind(err)})
		case "close":
			go func() { report("closed", fields{"error": kind(producer().Close(ctx))}) }()
		case "work", "work_batches":
			worker, err := client.NewWorker(o.Queue, keylane.WorkerConfig{Name: o.Name, Concurrency: o.Concurrency})
			check(err)
			go func() { report("stopped", fields{"error": kind(work(working, worker, c))}) }()
		case "finish":
			if finish, ok := waiting.LoadAndDelete(c.Call); ok {
				finish.(chan command) <- c
			}
		case "drain":
			drain()
		case "pending":
			go func() {
				response, err := client.Admin().GetQueue(ctx, &keylanepb.GetQueueRequest{Queue: o.Queue})
				report("pending", fields{"count": response.GetQueue().GetPending(), "error": kind(err)})
			}()
		default:
			log.Fatalf("there is no command %q", c.Do)
		}
	}
}

func (e eventFields) event() keylane.Event {
	event := keylane.Event{Key: e.Key, Payload: []byte(e.Payload), Type: e.Type, DedupID: e.DedupID, Headers: e.Headers,
		Delay: time.Duration(e.DelayMs) * time.Millisecond}
	if e.Timer != nil {
		event.Timer = &keylane.Timer{Name: e.Timer.Name, After: time.Duration(e.Timer.AfterMs) * time.Millisecond}
		if e.Timer.AtMs != nil {
			event.Timer.At = time.UnixMilli(*e.Timer.AtMs)
		}
	}
	return event
}

func send(producer *keylane.Producer, c command) {
	ctx := propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier{"traceparent": c.Traceparent})
	sent, err := producer.Send(ctx, c.event())
	go func() {
		var receipt keylane.Receipt
		if err == nil {
			receipt, err = sent.Wait(ctx)
		}
		if failure, ok := errors.AsType[*keylane.Error](err); ok {
			report("failed", fields{"key": c.Key, "payload": c.Payload, "error": failure.Kind, "fate_unknown": failure.FateUnknown})
		} else {
			check(err)
			report("stored", fields{"key": c.Key, "payload": c.Payload, "duplicate": receipt.Duplicate})
		}
	}()
}

func work(ctx context.Context, worker *keylane.Worker, c command) error {
	switch {
	case c.Do == "work":
		return worker.Run(ctx, handle)
	case c.PerKey:
		return worker.RunPerKey(ctx, c.MaxEvents, c.handleBatch)
	}
	return worker.RunBatches(ctx, c.MaxEvents, c.handleBatch)
}

func (c command) handleBatch(ctx context.Context, events []*keylane.Delivery) error {
	var payloads []string
	for _, event := range events {
		payloads = append(payloads, string(event.Payload))
	}
	report("batch", fields{"payloads": payloads})
	failedKeys := map[string]bool{}
	for _, event := range events {
		if failedKeys[event.Key] {
			continue
		}
		err := handle(ctx, event)
		if err != nil && !c.FailsAlone {
			return err
		}
		event.Fail(err)
		failedKeys[event.Key] = err != nil
	}
	return nil
}

func handle(ctx context.Context, event *keylane.Delivery) error {
	call, finish := lastCall.Add(1), make(chan command, 1)
	waiting.Store(call, finish)
	headers := map[string]string{}
	maps.Copy(headers, event.Headers)
	report("started", fields{"call": call, "key": event.Key, "payload": string(event.Payload), "headers": headers,
		"attempt": event.Attempt, "token": strconv.FormatUint(event.Token, 10), "state": string(event.State()),
		"trace_id": trace.SpanContextFromContext(ctx).TraceID().String()})
	defer report("ended", fields{"call": call})
	var c command
	select {
	case c = <-finish:
	case <-ctx.Done():
		report("lost", fields{"call": call})
		c = <-finish
	}
	if c.State != nil {
		event.SetState([]byte(*c.State))
	}
	for _, name := range c.CancelTimers {
		check(event.CancelTimer(name))
	}
	for index, emitted := range c.Emit {
		emitted.Payload = strings.Repeat(emitted.Payload, emitted.Repeat)
		if err := event.Emit(ctx, emitted.Queue, emitted.event()); err != nil {
			report("refused", fields{"call": call, "index": index, "error": kind(err)})
		}
	}
	postpone := map[string]func(time.Duration) error{
		"key": keylane.Postpone, "tenant": keylane.PostponeTenant, "queue": keylane.PostponeQueue}[c.Scope]
	planned, delay := errors.New("planned"), time.Duration(c.DelayMs)*time.Millisecond
	return map[string]error{"error": planned, "retry": keylane.RetryIn(delay, planned),
		"postpone": postpone(delay), "give_up": keylane.GiveUp(planned)}[c.Outcome]
}

func kind(err error) any {
	if failure, ok := errors.AsType[*keylane.Error](err); ok {
		return failure.Kind
	}
	check(err)
	return nil
}

func report(is string, line fields) {
	output.Lock()
	defer output.Unlock()
	line["is"], line["at"] = is, float64(time.Now().UnixMicro())/1000
	check(json.NewEncoder(os.Stdout).Encode(line))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
