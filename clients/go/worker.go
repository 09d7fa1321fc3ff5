package keylane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"slices"
	"sync"
	"unicode/utf8"
)

// WorkerConfig holds the options of a [Worker]. Every field has a default.
type WorkerConfig struct {
	// Name is what operators see. By default the server generates one.
	Name string
	// Concurrency is how many handlers run at once. The default is 16, or 1 for [Worker.RunBatches].
	Concurrency int
	// MaxInbox is the most events that the worker holds. The default is 20,000. Within this limit, the
	// server sends about 100 ms of work ahead.
	MaxInbox int
	// MinPriority makes the worker take only keys that have an event of at least this priority.
	MinPriority int
}

// batchSize is the most events, and the most keys, in one call of the handler.
type batchSize struct{ events, keys int }

// Worker handles a queue's events: those of one key in order, and different keys concurrently. It
// renews its leases, acks in batches, reconnects indefinitely, and waits for a queue that does not exist.
type Worker struct {
	client  *Client
	queue   string
	config  WorkerConfig
	log     *slog.Logger
	handler BatchHandler
	batch   batchSize
	base    context.Context // the parent of the handlers' contexts
	calls   sync.WaitGroup
	check   chan struct{} // runs the timers now
	report  chan struct{} // wakes the stream's writer

	mu sync.Mutex
	inbox
	reports
	goroutines  int
	abort       context.CancelCauseFunc // ends the stream. It is set from the hello until the stream has ended
	isConnected bool
	isDraining  bool
	isCancelled bool
}

// NewWorker returns a worker for the queue. It does nothing until [Worker.Run].
func (c *Client) NewWorker(queue string, config WorkerConfig) (*Worker, error) {
	if len(config.Name) > maxNameBytes || !utf8.ValidString(config.Name) {
		return nil, newError(ErrConfig, "Name must be at most %d bytes of UTF-8", maxNameBytes)
	}
	if err := cmp.Or(
		checkQueue(queue),
		checkRange("Concurrency", cmp.Or(config.Concurrency, 1), 1, maxInbox),
		checkRange("MaxInbox", cmp.Or(config.MaxInbox, 1), 1, maxInbox),
		checkRange("MinPriority", config.MinPriority, 0, maxPriority),
	); err != nil {
		return nil, err
	}
	return &Worker{client: c, queue: queue, config: config, log: c.log.With("queue", queue),
		check: make(chan struct{}, 1), report: make(chan struct{}, 1),
		inbox: inbox{leases: map[uint64]*lease{}, running: map[string]*lease{}, tick: maxTick}}, nil
}

// Run calls the handler for each event, until ctx ends or an operator drains the worker. Then it drains:
// running handlers finish, with contexts that stay alive, and other events go to other workers.
//
// Run returns only after all handlers have. It fails if the server refuses the worker permanently, or if
// the last acks could not be confirmed. A worker runs only once.
func (w *Worker) Run(ctx context.Context, handler Handler) error {
	var handleFirst BatchHandler
	if handler != nil {
		handleFirst = func(ctx context.Context, events []*Delivery) error { return handler(ctx, events[0]) }
	}
	return w.run(ctx, batchSize{events: 1, keys: 1}, 16, handleFirst)
}

// RunPerKey is like [Worker.Run], but the handler gets up to maxEvents consecutive events of one key.
func (w *Worker) RunPerKey(ctx context.Context, maxEvents int, handler BatchHandler) error {
	return w.run(ctx, batchSize{events: maxEvents, keys: 1}, 16, handler)
}

// RunBatches is like [Worker.Run], but the handler gets up to maxEvents events of any keys.
func (w *Worker) RunBatches(ctx context.Context, maxEvents int, handler BatchHandler) error {
	return w.run(ctx, batchSize{events: maxEvents, keys: maxEvents}, 1, handler)
}

func (w *Worker) run(ctx context.Context, batch batchSize, defaultConcurrency int, handler BatchHandler) error {
	w.mu.Lock()
	err := checkRange("maxEvents", batch.events, 1, cmp.Or(w.config.MaxInbox, maxInbox))
	if handler == nil || w.handler != nil {
		err = newError(ErrConfig, "Run needs a handler, and a worker that has not run before")
	}
	if err != nil {
		w.mu.Unlock()
		return err
	}
	w.handler, w.batch, w.base = handler, batch, context.WithoutCancel(ctx)
	w.config.Concurrency = cmp.Or(w.config.Concurrency, defaultConcurrency)
	w.config.MaxInbox = cmp.Or(w.config.MaxInbox, min(max(20_000, 2*w.config.Concurrency*batch.events), maxInbox))
	w.mu.Unlock()
	defer context.AfterFunc(ctx, func() { w.stop(false) })()
	online, giveUp := context.WithCancel(context.Background())
	defer giveUp()
	go w.keepTime(online, giveUp)
	refusal := w.keepConnected(online)
	w.mu.Lock()
	w.dropLeases("the worker has stopped")
	w.mu.Unlock()
	w.calls.Wait()
	if refusal == nil && w.inDoubt > 0 {
		return newError(ErrUnavailable, "%d handled events may be delivered again, because their acks were not confirmed", w.inDoubt)
	}
	return refusal
}

// Cancel drains the worker, and also cancels the contexts of its running handlers. Their events are
// delivered again, without using an attempt.
func (w *Worker) Cancel() { w.stop(true) }

func (w *Worker) stop(cancels bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.drain()
	if cancels {
		w.isCancelled = true
		for _, l := range w.leases {
			if l.isRunning() {
				l.lose(newError(ErrClosed, "the worker was cancelled"))
			}
		}
	}
}

// dispatch starts a goroutine for each ready lease, up to the concurrency. The caller holds the mutex.
func (w *Worker) dispatch() {
	for w.goroutines < w.config.Concurrency {
		next := w.startCall()
		if next == nil {
			return
		}
		w.goroutines++
		go w.serve(next)
	}
}

// serve makes one call after another, for as long as leases are ready.
func (w *Worker) serve(c *call) {
	// The deferred function also covers runtime.Goexit, as from t.Fatal in a handler.
	inHandler := true
	defer func() {
		if inHandler {
			err := fmt.Errorf("the handler panicked: %v", recover())
			w.log.Error("keylane: a handler panicked", "key", c.runs[0].lease.key, "error", err, "stack", string(debug.Stack()))
			w.finishAlone(c, toFailure(err), 1)
		}
	}()
	for c != nil {
		inHandler = true
		failed := toFailure(w.handle(c))
		inHandler = false
		sends := c.takeSends()
		w.mu.Lock()
		if failed == nil && len(sends) > 0 {
			go w.finishAfter(c, sends)
		} else {
			w.finish(c, failed)
		}
		if c = w.startCall(); c == nil {
			w.goroutines--
		}
		w.dispatch()
		w.mu.Unlock()
	}
}

func (w *Worker) handle(c *call) error {
	defer c.end()
	ctx, events := context.Context(c), c.events()
	if slices.ContainsFunc(events, isTraced) {
		traced, span := startSpan(ctx, w.queue, events)
		defer span.End()
		ctx = traced
	}
	err := w.handler(ctx, events)
	if _, wasChosen := errors.AsType[*failure](err); err != nil && !wasChosen && c.Err() == nil {
		first := &c.runs[0].events[0]
		w.log.Warn("keylane: a handler failed", "key", first.Key, "id", first.ID, "attempt", first.Attempt, "events", c.size, "error", err)
	}
	return err
}

// finishAfter waits for a handler's sends. Meanwhile its key stays taken, but its place is free.
func (w *Worker) finishAfter(c *call, sends []*Confirmation) {
	for _, sent := range sends {
		if _, err := sent.Wait(c); err != nil {
			w.finishAlone(c, toFailure(fmt.Errorf("an event that the handler sent failed: %w", err)), 0)
			return
		}
	}
	w.finishAlone(c, nil, 0)
}

// finishAlone finishes a call outside the loop of serve. `ended` is 1 if that loop has ended with it.
func (w *Worker) finishAlone(c *call, failed *failure, ended int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.finish(c, failed)
	w.goroutines -= ended
	w.dispatch()
}
