// Keeps a worker's stream open. When it breaks, handlers go on, and the next stream resumes their leases.

package keylane

import (
	"context"
	cryptorand "crypto/rand"
	"math/rand/v2"
	"time"

	"google.golang.org/protobuf/proto"

	pb "keylane.invalid/keylane/keylanepb"
)

const (
	// While handlers have more work, outcomes are batched for this long between requests.
	reportInterval = time.Millisecond
	// The longest delay between reconnects while a lease can still be saved.
	resumeDelay = 250 * time.Millisecond
)

// session is what a worker's streams have in common.
type session struct {
	workerID []byte
	streams  uint64
	address  string    // of the last stream
	openedAt time.Time // when the server first answered on it
	isDone   bool      // the worker has drained, and everything is confirmed. The worker's mutex guards it
}

// keepConnected returns when the worker has drained or given up, or when the server refuses it for good.
func (w *Worker) keepConnected(ctx context.Context) error {
	s := &session{workerID: make([]byte, 16)}
	cryptorand.Read(s.workerID)
	for failures := 0; ; failures++ {
		s.openedAt = time.Time{}
		err := w.work(ctx, s)
		w.mu.Lock()
		isIdle := len(w.leases) == 0
		w.disconnect(err)
		_, isUrgent := w.reconnectLimit(time.Now())
		isDone, isDraining := s.isDone, w.isDraining
		w.mu.Unlock()
		notify(w.check)
		isRefused := !err.Retryable() && err.Kind != ErrQueueNotFound && err.Kind != ErrEvicted
		// A refusal does not matter to a draining worker that has nothing left to report.
		if isDone || ctx.Err() != nil || (isRefused && isDraining && isIdle) {
			return nil
		} else if isRefused {
			return err
		}
		// Proxies routinely end long streams, so only a second failure is worth a warning.
		if !s.openedAt.IsZero() && time.Since(s.openedAt) >= resumeDelay {
			failures = 0
		} else if failures == 1 {
			w.log.Warn("keylane: cannot work, and will keep trying", "error", err)
		}
		delay := retryDelay(err, failures)
		if isUrgent {
			delay = min(delay, resumeDelay)
		}
		sleep(ctx, delay)
	}
}

// work runs one stream, and returns why it ended.
func (w *Worker) work(ctx context.Context, s *session) *Error {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	w.mu.Lock()
	limit, isUrgent := w.reconnectLimit(time.Now())
	w.mu.Unlock()
	opening := abortAfter(limit, abort)
	defer opening.Stop()
	// The leader of a random shard, so that workers are spread over the nodes.
	conn, failure := w.client.connect(ctx, w.queue, rand.Int(), s.address)
	if failure != nil {
		return failure
	}
	defer conn.Close()
	opening.Reset(limit)
	s.address, s.streams = conn.address, s.streams+1
	stream, err := pb.NewWorkerServiceClient(conn).Work(ctx)
	if err != nil {
		return fromStatus(ctx, err, conn.address)
	}
	w.mu.Lock()
	if ctx.Err() != nil { // The worker has just stopped, and could not give back what a hello would bring.
		w.mu.Unlock()
		return fromStatus(ctx, ctx.Err(), conn.address)
	}
	w.abort = abort
	hello := &pb.Hello{Queue: w.queue, Worker: w.config.Name, MinPriority: uint32(w.config.MinPriority),
		Concurrency: uint32(min(w.config.Concurrency*w.batch.keys, w.config.MaxInbox)), MaxInbox: uint32(w.config.MaxInbox),
		Resume: &pb.Resume{WorkerId: s.workerID, Stream: s.streams, Leases: w.resume(time.Now())}}
	if w.batch.events > 1 {
		hello.Batch = &pb.BatchSize{Events: uint32(w.batch.events), Keys: uint32(w.batch.keys)}
	}
	w.mu.Unlock()
	_ = stream.Send(&pb.WorkRequest{Hello: hello, Sequence: 1}) // If it fails, Recv returns the cause.
	for {
		response, err := stream.Recv()
		w.mu.Lock()
		if err != nil {
			if !w.isConnected && !isUrgent && proto.Size(hello) > batchBytes {
				w.dropLeases("a proxy may never pass so large a hello, and its leases have expired")
			}
			w.mu.Unlock()
			return fromStatus(ctx, err, conn.address)
		}
		if !w.isConnected {
			opening.Stop()
			w.isConnected, s.openedAt, w.grace = true, time.Now(), 0
			go w.write(ctx, abort, stream, s)
		}
		w.receive(response, time.Now())
		if w.isDraining {
			notify(w.report)
		}
		w.mu.Unlock()
	}
}

// write sends reports until the stream ends, or says goodbye once the worker has drained.
func (w *Worker) write(ctx context.Context, abort context.CancelCauseFunc, stream pb.WorkerService_WorkClient, s *session) {
	// This goroutine may have taken the signal that the next stream needs.
	defer notify(w.report)
	for {
		w.mu.Lock()
		if ctx.Err() != nil {
			w.mu.Unlock()
			return
		}
		request, hasWork := w.nextRequest(time.Now()), len(w.urgent)+len(w.ready) > 0
		isDone := w.isDraining && w.unfinished == 0 && w.confirmed >= w.sequence
		s.isDone = isDone
		w.mu.Unlock()
		switch {
		case isDone:
			// Wait for the end of the stream only so that the server sees a goodbye, and not a crash.
			_ = stream.CloseSend()
			sleep(ctx, cancelTimeout)
			abort(nil)
		case request == nil:
			select {
			case <-w.report:
			case <-ctx.Done():
			}
		case stream.Send(request) != nil:
			return // Recv returns the cause.
		case hasWork:
			time.Sleep(reportInterval)
		}
	}
}
