// How a producer gives up on events. When an event fails, the buffered events of its key fail too, so
// that none of them overtakes it.

package keylane

import (
	"cmp"
	"maps"
	"slices"
	"time"

	pb "keylane.invalid/keylane/keylanepb"
)

var errAbandoned = newError(ErrClosed, "the producer abandoned the stream")

// failedKeys has, for each key with a failed event, the error for the events behind that one.
type failedKeys map[string]*Error

func (failed failedKeys) fail(event *Confirmation, err *Error) {
	if event.key != "" && failed[event.key] == nil {
		failed[event.key] = newError(ErrBehindRefused, "not sent, because an earlier event of its key failed: %s", err.Message)
	}
	event.complete(Receipt{}, err)
}

// sweep fails the buffered events that are behind a failure or were due by `now`. With a `fatal` error,
// it fails all of them.
func (q *sendQueue) sweep(failed failedKeys, now time.Time, fatal *Error) {
	filter := func(events []*Confirmation, ifLate *Error, counter *int) []*Confirmation {
		return slices.DeleteFunc(events, func(event *Confirmation) bool {
			err := cmp.Or(fatal, failed[event.key])
			if err == nil && event.deadline.After(now) {
				return false
			}
			*counter -= event.size()
			failed.fail(event, cmp.Or(err, ifLate))
			return true
		})
	}
	for _, key := range q.refused {
		key.returned = filter(key.returned, key.refusal, &q.producer.refusedBytes)
		key.waiting = filter(key.waiting, key.refusal, &q.producer.refusedBytes)
	}
	maps.DeleteFunc(q.refused, func(_ string, key *refusedKey) bool { return key.isCaughtUp() })
	q.unsent = filter(q.unsent, q.timeoutError(), new(int))
	for _, b := range q.batches {
		for _, event := range b.events {
			event.behind = cmp.Or(event.behind, failed[event.key])
		}
	}
}

// expire fails the events that are past their deadlines.
//
// A batch that may be stored is safe to resend only unchanged and under its own number. So while such a batch
// has an event with time left, all batches stay as they are, and their late events may still be stored.
func (q *sendQueue) expire(now time.Time) {
	var late []*Confirmation
	keepsBatches := false
	for index, b := range q.batches {
		for _, event := range b.events {
			if !event.deadline.After(now) {
				late = append(late, event)
			} else if b.inDoubt || index < q.written {
				keepsBatches = true
			}
		}
	}
	failed := failedKeys{}
	if len(late) > 0 && !keepsBatches {
		failed = q.abandon(q.timeoutError())
	}
	for _, event := range late {
		if keepsBatches && !event.isDone {
			failed.fail(event, q.timeoutError().withUnknownFate())
		}
	}
	q.sweep(failed, now, nil)
}

func (q *sendQueue) failAll(err *Error) { q.sweep(q.abandon(err), time.Time{}, err) }

// timeoutError prefers the server's last refusal, which says more than that time has run out.
func (q *sendQueue) timeoutError() *Error {
	if q.lastError != nil && !q.lastError.isOutage() {
		return q.lastError
	}
	err := newError(ErrTimedOut, "not confirmed within %v", q.producer.config.DeliveryTimeout)
	if q.lastError != nil {
		err.Message += ": " + q.lastError.Message
	}
	return err
}

// abandon ends the stream and starts a new producer id. The events of batches that may have been stored
// fail, and those batches become fences. The other batches' events are sent again. Call sweep afterwards.
func (q *sendQueue) abandon(err *Error) failedKeys {
	q.abort(errAbandoned)
	q.endStream(true)
	abandoned, failed := q.batches, failedKeys{}
	q.batches, q.sequence = nil, 0
	for _, b := range abandoned {
		for _, event := range b.events {
			if event.isDone {
				continue
			} else if b.inDoubt {
				failed.fail(event, err.withUnknownFate())
			} else {
				q.setAside(event, err, time.Time{})
			}
		}
		b.events, b.request = nil, &pb.PushStreamRequest{Queue: b.request.Queue, Batch: b.request.Batch, Shard: b.request.Shard}
	}
	if slices.ContainsFunc(abandoned, func(b *batch) bool { return b.inDoubt }) {
		q.batches = abandoned
	}
	return failed
}

func (q *sendQueue) endStream(inDoubt bool) {
	for _, b := range q.batches[:q.written] {
		b.inDoubt = b.inDoubt || inDoubt
	}
	q.written = 0
}

// onStreamError handles the error with which a stream ended or failed to open.
func (q *sendQueue) onStreamError(err *Error) {
	tooLarge := q.countCut(err)
	q.endStream(err.isOutage() || !err.fromServer)
	q.lastError = err
	switch isFencing := q.hasBatches() && q.batches[0].events == nil; {
	case tooLarge != nil:
		q.sweep(q.abandon(tooLarge), time.Time{}, nil)
	case isFencing && (err.Kind == ErrOutOfSequence || err.Kind == ErrInvalid):
		q.batches = nil // The server would refuse the fenced batches too.
	case err.Kind == ErrOutOfSequence:
		q.sweep(q.abandon(err), time.Time{}, nil)
	case !err.Retryable():
		q.failAll(err)
	}
}

// countCut returns an error if the only event on the stream seems too large to ever get through.
func (q *sendQueue) countCut(cause *Error) *Error {
	if cause.fromServer || q.written != 1 || !q.batches[0].mayNotPass(q.provenBytes) {
		return nil
	}
	b := q.batches[0]
	if b.cuts++; b.cuts < maxCuts {
		return nil
	}
	return newError(ErrInvalid, "an event of %d bytes does not reach the server: %d streams in a row were cut while they carried it. "+
		"If a proxy limits the size of requests, raise its limit (in nginx, client_max_body_size). The last error: %s", b.bytes, b.cuts, cause.Message)
}
