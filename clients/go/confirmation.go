package keylane

import (
	"context"
	"time"
)

// Receipt says that an event is stored.
type Receipt struct {
	// ID increases within a key. It is 0 if the server does not know it.
	ID uint64
	// Duplicate means that the event had been stored before, under the same DedupID.
	Duplicate bool
}

// Confirmation is the future result of [Producer.Send].
type Confirmation struct {
	producer *Producer
	key      string
	route    uint32
	deadline time.Time

	// The producer's mutex guards the rest.
	encoded []byte
	behind  *Error // set if an earlier event of its key failed while this one was in flight
	receipt Receipt
	err     *Error
	isDone  bool
	isRead  bool          // Wait has returned the result
	done    chan struct{} // exists only while someone waits
}

// Wait returns when the event is stored or has failed. If ctx ends first, Wait returns its error, and
// the producer goes on trying.
func (c *Confirmation) Wait(ctx context.Context) (Receipt, error) {
	if err := c.await(ctx); err != nil {
		return Receipt{}, err
	}
	c.producer.mu.Lock()
	defer c.producer.mu.Unlock()
	if c.isRead = true; c.err != nil {
		return Receipt{}, c.err
	}
	return c.receipt, nil
}

func (c *Confirmation) await(ctx context.Context) error {
	c.producer.mu.Lock()
	if !c.isDone && c.done == nil {
		c.done = make(chan struct{})
	}
	done := c.done
	c.producer.mu.Unlock()
	if done == nil {
		return nil
	}
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// isSettled reports whether the event is stored, or has failed with an error that was read.
func (c *Confirmation) isSettled() bool {
	c.producer.mu.Lock()
	defer c.producer.mu.Unlock()
	return c.isDone && (c.err == nil || c.isRead)
}

// size is what the event counts for in the producer's buffer.
func (c *Confirmation) size() int { return len(c.encoded) + 200 }

// complete sets the result. The caller holds the producer's mutex.
func (c *Confirmation) complete(receipt Receipt, err *Error) {
	p := c.producer
	if p.firstFailure == nil && err != nil {
		p.firstFailure = err
	}
	p.bytes -= c.size()
	p.wakeSenders()
	c.receipt, c.err, c.isDone, c.encoded = receipt, err, true, nil
	if c.done != nil {
		close(c.done)
		c.done = nil
	}
}
