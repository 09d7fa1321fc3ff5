package keylane_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"syscall"
	"testing"
	"time"

	"keylane.invalid/keylane"
	pb "keylane.invalid/keylane/keylanepb"
	"keylane.invalid/keylane/keylanetest"
)

// Only a test that hangs reaches this, even on an overloaded machine.
const timeout = 2 * time.Minute

type settings = map[string]string

// fixture is a server with the queue "q", and a client that reaches it directly.
type fixture struct {
	*testing.T
	ctx    context.Context
	server *keylanetest.Server
	client *keylane.Client
	admin  pb.AdminServiceClient
}

func setUp(t *testing.T, queue settings) *fixture {
	f := newFixture(t)
	f.server = keylanetest.StartAt(t, reserveAddress(t))
	// No lease runs out by accident, and a test that waits for one to do so fails.
	all := settings{"handover_grace": "1h", "lease_timeout": "1h"}
	maps.Copy(all, queue)
	f.use(keylane.Config{Addresses: f.server.Address}, all)
	return f
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	t.Cleanup(cancel)
	return &fixture{T: t, ctx: ctx}
}

func (f *fixture) use(config keylane.Config, queue settings) {
	f.client = f.connect(config)
	f.admin = f.client.Admin()
	must(f.admin.ListQueues(f.ctx, &pb.ListQueuesRequest{})) // waits for a leader
	must(f.admin.CreateQueue(f.ctx, &pb.CreateQueueRequest{Queue: "q", Settings: queue}))
}

func (f *fixture) connect(config keylane.Config) *keylane.Client {
	config.Logger = cmp.Or(config.Logger, slog.New(slog.DiscardHandler))
	client := must(keylane.NewClient(config))
	f.Cleanup(func() { client.Close() })
	return client
}

func (f *fixture) producer(client *keylane.Client, config keylane.ProducerConfig) *keylane.Producer {
	producer := must(client.NewProducer("q", config))
	f.Cleanup(func() { producer.Close(f.Context()) })
	return producer
}

func (f *fixture) send(producer *keylane.Producer, key string, payload any) *keylane.Confirmation {
	return must(producer.Send(f.ctx, keylane.Event{Key: key, Payload: fmt.Append(nil, payload)}))
}

// push stores one event for each payload.
func (f *fixture) push(key string, payloads ...any) {
	producer := f.producer(f.client, keylane.ProducerConfig{})
	for _, payload := range payloads {
		f.send(producer, key, payload)
	}
	f.ok(producer.Close(f.ctx))
}

// stored returns the payloads of a key's unfinished events.
func (f *fixture) stored(key string) (payloads []string) {
	for page, err := range keylane.Pages(f.ctx, f.admin.Peek, &pb.PeekRequest{Queue: "q", Key: &key, PageSize: 1000}) {
		f.ok(err)
		for _, event := range page.Events {
			payloads = append(payloads, string(event.Payload))
		}
	}
	return payloads
}

func (f *fixture) queue() *pb.Queue {
	return must(f.admin.GetQueue(f.ctx, &pb.GetQueueRequest{Queue: "q"})).Queue
}

func (f *fixture) key(key string) *pb.Key {
	return must(f.admin.GetKey(f.ctx, &pb.GetKeyRequest{Queue: "q", Key: key})).Key
}

func (f *fixture) eventually(what string, condition func() bool) {
	f.Helper()
	for !condition() {
		if f.ctx.Err() != nil {
			f.Fatalf("timed out waiting for %s", what)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (f *fixture) waitUntilEmpty() {
	f.Helper()
	f.eventually("an empty queue", func() bool { return f.queue().Pending == 0 })
}

func (f *fixture) ok(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// equal compares the values as text.
func (f *fixture) equal(got, want any) {
	f.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		f.Fatalf("got %.500s, want %.500s", fmt.Sprint(got), fmt.Sprint(want))
	}
}

func (f *fixture) fails(err error, kind keylane.Kind) *keylane.Error {
	f.Helper()
	failure, ok := errors.AsType[*keylane.Error](err)
	if !ok || !errors.Is(err, kind) {
		f.Fatalf("got the error %v, want %s", err, kind)
	}
	return failure
}

// running is a worker in the background.
type running struct {
	*keylane.Worker
	drain  func()
	result chan error
}

func (f *fixture) work(client *keylane.Client, config keylane.WorkerConfig, handler keylane.Handler) *running {
	return f.start(client, config, func(ctx context.Context, w *keylane.Worker) error { return w.Run(ctx, handler) })
}

func (f *fixture) workBatches(client *keylane.Client, maxEvents int, handler keylane.BatchHandler) *running {
	return f.start(client, keylane.WorkerConfig{}, func(ctx context.Context, w *keylane.Worker) error {
		return w.RunBatches(ctx, maxEvents, handler)
	})
}

func (f *fixture) start(client *keylane.Client, config keylane.WorkerConfig, run func(context.Context, *keylane.Worker) error) *running {
	ctx, drain := context.WithCancel(f.ctx)
	r := &running{must(client.NewWorker("q", config)), drain, make(chan error, 1)}
	go func() { r.result <- run(ctx, r.Worker) }()
	f.Cleanup(r.Cancel)
	return r
}

// heldCall is a call of a handler that returns what the test sends to `finish`.
type heldCall struct {
	*keylane.Delivery
	ctx    context.Context
	finish chan error
}

func (f *fixture) hold(client *keylane.Client, config keylane.WorkerConfig) (*running, chan heldCall) {
	calls := make(chan heldCall, 100)
	return f.work(client, config, func(ctx context.Context, event *keylane.Delivery) error {
		call := heldCall{event, ctx, make(chan error, 1)}
		calls <- call
		select {
		case err := <-call.finish:
			return err
		case <-f.ctx.Done():
			return nil
		}
	}), calls
}

func receive[T any](f *fixture, from <-chan T) (value T) {
	f.Helper()
	select {
	case value = <-from:
	case <-f.ctx.Done():
		f.Fatal("timed out waiting on a channel")
	}
	return value
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func errorOf[T any](_ T, err error) error { return err }

func upTo(count int) (numbers []int) {
	for n := range count {
		numbers = append(numbers, n)
	}
	return numbers
}

// reserveAddress binds a free port without listening. On Linux, a server that names the port can
// still use it, and no other test is given it while that server is down.
func reserveAddress(t *testing.T) string {
	syscall.ForkLock.RLock()
	socket := must(syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0))
	syscall.CloseOnExec(socket)
	syscall.ForkLock.RUnlock()
	t.Cleanup(func() { syscall.Close(socket) })
	must(0, syscall.SetsockoptInt(socket, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1))
	must(0, syscall.Bind(socket, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	return fmt.Sprint("127.0.0.1:", must(syscall.Getsockname(socket)).(*syscall.SockaddrInet4).Port)
}
