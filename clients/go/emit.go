// Events that a handler pushes together with its ack.

package keylane

import (
	"cmp"
	"context"

	"google.golang.org/protobuf/encoding/protowire"
)

// The field numbers of Ack.emit, Emit.queue and Emit.event.
const emitField, emitQueueField, emitEventField = 6, 1, 2

// emits holds events as the encoded `emit` fields of an ack.
type emits struct {
	encoded []byte
	count   int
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
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.hasEnded {
		return newError(ErrClosed, "the handler has returned, so its event can no longer emit: call Emit earlier")
	}
	if d.emits.count == maxEmits || len(d.emits.encoded)+size > maxEmitBytes {
		return newError(ErrInvalid, "a handler may emit at most %d events and %d bytes for one event: use a producer for more",
			maxEmits, maxEmitBytes)
	}
	fields := protowire.AppendVarint(protowire.AppendTag(d.emits.encoded, emitField, protowire.BytesType), uint64(size))
	fields = protowire.AppendString(protowire.AppendTag(fields, emitQueueField, protowire.BytesType), queue)
	fields = protowire.AppendBytes(protowire.AppendTag(fields, emitEventField, protowire.BytesType), encoded)
	d.emits = emits{fields, d.emits.count + 1}
	return nil
}
