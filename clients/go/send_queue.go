// Decides what a producer sends to one shard. It does no I/O, and the producer's mutex guards it.
//
// A numbered batch is resent unchanged until it is answered or abandoned. An abandoned batch may still
// reach the server, so an empty batch, a fence, is sent under its number before anything new.

package keylane

import (
	"context"
	"crypto/rand"
	"slices"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	pb "keylane.invalid/keylane/keylanepb"
)

const (
	batchEvents = 2000
	batchBytes  = 512 * kib // half of what nginx passes on one stream by default
	// While this many batches are in flight over all shards, only full batches are added.
	busyBatches = 4
	// The server forgets a producer after an hour, and would then store a resent batch again.
	resendTime = 50 * time.Minute
	// An event fails after this many streams were cut while they carried only that event, if it is larger
	// than what every proxy is assumed to pass.
	maxCuts      = 5
	assumedBytes = 32 * kib
	// The field number of PushStreamRequest.events.
	eventsField = 2
)

type sendQueue struct {
	producer *Producer
	index    int
	wakeup   chan struct{}
	stop     context.CancelFunc
	abort    context.CancelCauseFunc // ends the current stream

	unsent      []*Confirmation
	refused     map[string]*refusedKey
	batches     []*batch // not answered yet
	written     int      // how many of them the current stream has carried
	producerID  []byte
	sequence    uint64
	provenBytes int // the size of the largest batch that was answered
	fullUntil   time.Time
	lastError   *Error // why there is no progress
}

type batch struct {
	request *pb.PushStreamRequest
	events  []*Confirmation // none in a fence, or after the answer. Some may have timed out
	bytes   int
	builtAt time.Time // by the wall clock, which also runs while the machine is suspended
	inDoubt bool      // it was written to a stream that broke
	cuts    int       // how many streams broke while they carried only this batch
}

// refusedKey holds a key's events from its first refusal until it has caught up, while other keys go on.
type refusedKey struct {
	returned  []*Confirmation // came back from the server, and precede `waiting`
	waiting   []*Confirmation
	lastBatch *batch // more events may come back until this is answered
	retryAt   time.Time
	refusal   *Error
}

func (k *refusedKey) isInFlight() bool { return k.lastBatch != nil && k.lastBatch.events != nil }

func (k *refusedKey) isCaughtUp() bool { return len(k.returned)+len(k.waiting) == 0 && !k.isInFlight() }

// mayNotPass reports whether the batch is one event that is larger than any request that got through.
func (b *batch) mayNotPass(provenBytes int) bool {
	return len(b.events) == 1 && b.bytes > max(provenBytes, assumedBytes)
}

// fill moves the first events into the batch, and returns the rest.
func (b *batch) fill(events []*Confirmation, skip func(*Confirmation) bool) []*Confirmation {
	for len(events) > 0 && len(b.events) < batchEvents && (b.bytes == 0 || b.bytes+len(events[0].encoded) <= batchBytes) {
		if !skip(events[0]) {
			b.events, b.bytes = append(b.events, events[0]), b.bytes+len(events[0].encoded)+4
		}
		events[0], events = nil, events[1:]
	}
	return events
}

func (q *sendQueue) add(event *Confirmation) {
	if q.unsent = append(q.unsent, event); len(q.unsent) == 1 || len(q.unsent) == batchEvents {
		notify(q.wakeup)
	}
}

// divert puts an event behind its key's refused events, if there are any.
func (q *sendQueue) divert(event *Confirmation) bool {
	key := q.refused[event.key]
	if key != nil {
		key.waiting = append(key.waiting, event)
		q.producer.refusedBytes += event.size()
		q.producer.wakeSenders()
	}
	return key != nil
}

func (q *sendQueue) hasBatches() bool { return len(q.batches) > 0 }

// events returns the events without a result. If no batch is in flight, each key's are in order.
func (q *sendQueue) events() (all []*Confirmation) {
	for _, b := range q.batches {
		all = append(all, b.events...)
	}
	all = slices.DeleteFunc(all, func(event *Confirmation) bool { return event.isDone })
	for _, key := range q.refused {
		all = append(append(all, key.returned...), key.waiting...)
	}
	return append(all, q.unsent...)
}

// nextRequest returns what to write to a stream that allows `credit` batches in flight, or nil.
func (q *sendQueue) nextRequest(credit int, now time.Time) *pb.PushStreamRequest {
	if q.written >= credit || (q.written == len(q.batches) && !q.buildBatch(now)) {
		return nil
	}
	if next := q.batches[q.written]; next.inDoubt && next.events != nil && now.Sub(next.builtAt) > resendTime {
		q.sweep(q.abandon(newError(ErrTimedOut, "not confirmed within %v", resendTime)), now, nil)
		return nil
	}
	q.written++
	return q.batches[q.written-1].request
}

func (q *sendQueue) buildBatch(now time.Time) bool {
	p := q.producer
	isFencing := q.hasBatches() && q.batches[0].events == nil
	isBusy := len(q.batches)*len(p.shards) >= busyBatches && len(q.unsent) < batchEvents
	// While the server's queue is full, one batch at a time is tried.
	isFull := !q.fullUntil.IsZero() && (now.Before(q.fullUntil) || q.hasBatches())
	// Batches behind one that never gets through would be left in doubt with it.
	isBlocked := q.hasBatches() && q.batches[len(q.batches)-1].mayNotPass(q.provenBytes)
	if isFencing || isBlocked || isBusy || isFull || len(p.shards) != p.shardCount {
		return false
	}
	b := &batch{builtAt: now.Round(0)}
	q.addRetries(b, now)
	if q.unsent = b.fill(q.unsent, q.divert); b.events == nil {
		return false
	}
	if q.sequence++; q.sequence == 1 {
		q.producerID = make([]byte, 16)
		rand.Read(q.producerID)
	}
	number := &pb.BatchNumber{ProducerId: q.producerID, Sequence: q.sequence, Seen: q.sequence - 1 - uint64(len(q.batches))}
	b.request = &pb.PushStreamRequest{Queue: p.queue, Batch: number, Acks: pb.Acks(p.config.Acks)}
	if len(p.shards) > 1 {
		b.request.Shard = &pb.ShardChoice{Index: uint32(q.index), Count: uint32(len(p.shards))}
	}
	encoded := make([]byte, 0, b.bytes)
	for _, event := range b.events {
		encoded = protowire.AppendBytes(protowire.AppendTag(encoded, eventsField, protowire.BytesType), event.encoded)
	}
	// Unknown fields are written as they are, which saves encoding the events again.
	b.request.ProtoReflect().SetUnknown(encoded)
	q.batches = append(q.batches, b)
	return true
}

// addRetries fills the batch from the refused keys that are due, and forgets those that have caught up.
func (q *sendQueue) addRetries(b *batch, now time.Time) {
	// A retry that is in flight at the deadline would turn a plain refusal into an unknown fate.
	tooLate := now.Add(min(q.producer.config.DeliveryTimeout/4, time.Second))
	for name, key := range q.refused {
		if key.isInFlight() {
			continue
		}
		if key.returned != nil {
			key.returned, key.waiting = nil, append(key.returned, key.waiting...)
		}
		if len(key.waiting) == 0 {
			delete(q.refused, name)
			q.producer.wakeSenders()
		} else if !now.Before(key.retryAt) && key.waiting[0].deadline.After(tooLate) {
			key.waiting = b.fill(key.waiting, func(event *Confirmation) bool {
				key.lastBatch = b
				q.producer.refusedBytes -= event.size()
				return false
			})
		}
	}
}

// onResponse completes the events of the first batch, or sets them aside for a retry.
func (q *sendQueue) onResponse(response *pb.PushStreamResponse, now time.Time) {
	b, exceptions, failed := q.batches[0], response.Exceptions, failedKeys{}
	q.batches, q.written, q.lastError = slices.Delete(q.batches, 0, 1), q.written-1, nil
	q.provenBytes = max(q.provenBytes, b.bytes)
	if now.After(q.fullUntil) {
		q.fullUntil = time.Time{}
	}
	for position, event := range b.events {
		var exception *pb.PushException
		if len(exceptions) > 0 && int(exceptions[0].Position) == position {
			exception, exceptions = exceptions[0], exceptions[1:]
		}
		if event.isDone {
			continue
		}
		if exception == nil {
			var receipt Receipt
			if response.FirstId != 0 {
				receipt.ID = response.FirstId + uint64(position)*uint64(max(response.IdStep, 1))
			}
			event.complete(receipt, nil)
			continue
		}
		result := exception.Result
		if result.GetError() == nil {
			event.complete(Receipt{ID: result.GetId(), Duplicate: result.GetDuplicate()}, nil)
			continue
		}
		refusal := fromRefusal(result.Error)
		retryAt := now.Add(refusal.RetryAfter)
		if refusal.Kind == ErrQueueFull {
			q.fullUntil, q.lastError = retryAt, refusal
		}
		if refusal.Kind == ErrBehindRefused || event.behind != nil || (refusal.Retryable() && retryAt.Before(event.deadline)) {
			q.setAside(event, refusal, retryAt)
		} else {
			failed.fail(event, refusal)
		}
	}
	b.events, b.request = nil, nil
	if len(failed) > 0 {
		q.sweep(failed, time.Time{}, nil)
	}
}

// setAside keeps an event that was not stored for a retry, unless an earlier event of its key has failed.
func (q *sendQueue) setAside(event *Confirmation, refusal *Error, retryAt time.Time) {
	if event.behind != nil {
		event.complete(Receipt{}, event.behind)
		return
	}
	key := q.refused[event.key]
	if key == nil {
		key = &refusedKey{}
		if q.refused[event.key] = key; q.hasBatches() {
			key.lastBatch = q.batches[len(q.batches)-1]
		}
	}
	if len(key.returned) == 0 {
		key.retryAt, key.refusal = retryAt, refusal
	}
	key.returned = append(key.returned, event)
	q.producer.refusedBytes += event.size()
	q.producer.wakeSenders()
}
