// Keeps a PushStream to one shard open while a send queue has something to send.

package keylane

import (
	"cmp"
	"context"
	"time"

	pb "keylane.invalid/keylane/keylanepb"
)

const (
	// retryInterval is how often a stream looks whether a refused key or a full queue is due for a retry.
	retryInterval = 20 * time.Millisecond
	// maxUnseen is the server's limit on batches in flight.
	maxUnseen = 64
)

func startSendQueue(p *Producer, index int) *sendQueue {
	ctx, stop := context.WithCancel(context.Background())
	q := &sendQueue{producer: p, index: index, stop: stop, abort: func(error) {},
		wakeup: make(chan struct{}, 1), refused: map[string]*refusedKey{}}
	p.streams.Go(func() { q.keepSending(ctx) })
	return q
}

func (q *sendQueue) keepSending(ctx context.Context) {
	p, failures, address := q.producer, 0, ""
	for ctx.Err() == nil {
		stream, abort := context.WithCancelCause(ctx)
		p.mu.Lock()
		q.abort = abort
		isIdle := len(q.unsent)+len(q.batches)+len(q.refused) == 0
		p.mu.Unlock()
		if isIdle {
			abort(nil)
			select {
			case <-q.wakeup:
			case <-ctx.Done():
			}
			continue
		}
		answered, err := q.push(stream, abort, &address)
		p.mu.Lock()
		isBroken := ctx.Err() == nil && context.Cause(stream) != errAbandoned
		if isBroken {
			q.onStreamError(err)
		}
		if ctx.Err() == nil {
			p.reshard()
		}
		p.mu.Unlock()
		if !err.isOutage() {
			address = "" // A refusal is no reason to avoid the node.
		}
		// A stream that stored something and then ended is routine behind a proxy.
		if failures++; answered {
			failures = 0
		} else if failures == 1 && isBroken && err.isOutage() {
			p.client.log.Warn("keylane: cannot push, and will try again", "queue", p.queue, "error", err)
		}
		sleep(ctx, retryDelay(err, failures))
	}
}

// push runs one stream, and returns whether it answered a batch, and why it ended. It avoids the node
// at `address`, and stores the address that it used.
func (q *sendQueue) push(ctx context.Context, abort context.CancelCauseFunc, address *string) (answered bool, _ *Error) {
	p := q.producer
	defer abort(nil)
	opening := abortAfter(p.client.timeout, abort)
	defer opening.Stop()
	conn, failure := p.client.connect(ctx, p.queue, q.index, *address)
	if failure != nil {
		return false, failure
	}
	defer conn.Close()
	*address = conn.address
	stream, err := pb.NewProducerServiceClient(conn).PushStream(ctx)
	if err != nil {
		return false, fromStatus(ctx, err, conn.address)
	}
	credit, offered := 0, 1
	p.streams.Go(func() { q.write(ctx, stream, &credit) })
	for {
		response, err := stream.Recv()
		if err != nil {
			return answered, fromStatus(ctx, err, conn.address)
		}
		opening.Stop()
		offered = cmp.Or(int(response.Credit), offered)
		p.mu.Lock()
		switch {
		case ctx.Err() != nil:
		case response.Sequence == 0 && credit == 0:
			// One batch goes alone, so that it is answered even if a proxy cuts streams at some size.
			credit = 1
			p.setShardCount(cmp.Or(len(conn.leaders), p.shardCount))
		case q.written > 0 && response.Sequence == q.batches[0].request.Batch.Sequence:
			q.onResponse(response, time.Now())
			credit, answered = min(offered, maxUnseen), true
			p.reshard()
		case response.Sequence != 0:
			abort(newError(ErrUnavailable, "the server answered batch %d out of turn", response.Sequence))
		}
		p.mu.Unlock()
		notify(q.wakeup)
	}
}

// write sends requests until the stream ends. The producer's mutex guards `credit`.
func (q *sendQueue) write(ctx context.Context, stream pb.ProducerService_PushStreamClient, credit *int) {
	// This goroutine may have taken the signal that the next stream needs.
	defer notify(q.wakeup)
	for {
		q.producer.mu.Lock()
		if ctx.Err() != nil {
			q.producer.mu.Unlock()
			return
		}
		now := time.Now()
		request := q.nextRequest(*credit, now)
		hasRetries := len(q.refused) > 0 || now.Before(q.fullUntil)
		q.producer.mu.Unlock()
		if request != nil {
			if stream.Send(request) != nil {
				return // Recv returns the cause.
			}
			continue
		}
		var retry <-chan time.Time
		if hasRetries {
			retry = time.After(retryInterval)
		}
		select {
		case <-q.wakeup:
		case <-retry:
		case <-ctx.Done():
		}
	}
}
