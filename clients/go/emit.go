// Events that a handler pushes together with its ack.

package keylane

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

// The field numbers of Ack.emit, Emit.queue and Emit.event.
const emitField, emitQueueField, emitEventField = 6, 1, 2

// emit is an event that a handler has emitted.
type emit struct {
	field    []byte // encoded as a field of the ack
	ownTimer string // the name of its timer, if it goes to the handled event's queue and key
}

// Emit pushes an event to a queue, atomically with the handled event's ack. It reaches that queue exactly
// once, and the events from one key to one key arrive in order. If the handler fails, postpones its event
// or loses its lease, nothing is pushed.
//
//	return order.Emit(ctx, "invoices", keylane.Event{Key: order.Key, Payload: invoice})
//
// Emit copies the event, and never waits. It takes only the trace context from ctx. Several goroutines may
// call it at once.
//
// It returns an [ErrInvalid] for an invalid queue name or event, and for more than 1,000 events or 4 MiB.
// Once the handler has returned, it returns an [ErrClosed].
func (d *Delivery) Emit(ctx context.Context, queue string, event Event) error {
	event.Headers = withTrace(ctx, event.Headers)
	encoded, err := event.encode()
	if err = cmp.Or(checkQueue(queue), err); err != nil {
		return err
	}
	size := protowire.SizeTag(emitQueueField) + protowire.SizeBytes(len(queue)) +
		protowire.SizeTag(emitEventField) + protowire.SizeBytes(len(encoded))
	field := make([]byte, 0, protowire.SizeTag(emitField)+protowire.SizeBytes(size))
	field = protowire.AppendVarint(protowire.AppendTag(field, emitField, protowire.BytesType), uint64(size))
	field = protowire.AppendString(protowire.AppendTag(field, emitQueueField, protowire.BytesType), queue)
	added := emit{field: protowire.AppendBytes(protowire.AppendTag(field, emitEventField, protowire.BytesType), encoded)}
	if event.Timer != nil && queue == d.queue && event.Key == d.Key {
		added.ownTimer = event.Timer.Name
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.hasEnded {
		return newError(ErrClosed, "the handler has returned, so its event can no longer emit: call Emit earlier")
	}
	if len(d.emits) == maxEmits || d.emitBytes+len(added.field) > maxEmitBytes {
		return newError(ErrInvalid, "a handler may emit at most %d events and %d bytes for one event: use a producer for more",
			maxEmits, maxEmitBytes)
	}
	d.emits, d.emitBytes = append(d.emits, added), d.emitBytes+len(added.field)
	return nil
}

// dropEmittedTimer removes the key's timers of this name from what the handler has emitted so far. An ack
// cancels before it emits, so the server would keep them. The caller holds the mutex.
func (d *Delivery) dropEmittedTimer(name string) {
	d.emits = slices.DeleteFunc(d.emits, func(e emit) bool {
		if e.ownTimer == name {
			d.emitBytes -= len(e.field)
		}
		return e.ownTimer == name
	})
}
