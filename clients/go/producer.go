package keylane

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	pb "keylane.invalid/keylane/keylanepb"
)

// Acks says how durable an event must be before it is confirmed.
type Acks pb.Acks

// The durability levels.
const (
	AcksNone   = Acks(pb.Acks_ACKS_NONE)   // received by the server
	AcksLeader = Acks(pb.Acks_ACKS_LEADER) // synced on the leader
	AcksQuorum = Acks(pb.Acks_ACKS_QUORUM) // synced on a majority of the replicas
	AcksAll    = Acks(pb.Acks_ACKS_ALL)    // synced on a majority, and on every replica that is in sync
)

// ProducerConfig holds the options of a [Producer]. Every field has a default.
type ProducerConfig struct {
	// Acks is the durability level. The default is [AcksQuorum].
	Acks Acks
	// BufferBytes limits the unconfirmed events. The default is 32 MiB.
	BufferBytes int
	// DeliveryTimeout is how long an event is retried. The default is 2 minutes, and the limit is 30.
	DeliveryTimeout time.Duration
}

// Producer sends events to one queue, in batches. It stores each key's events once each, in the order
// of the Send calls, through broken connections, restarts and failovers.
type Producer struct {
	client  *Client
	queue   string
	config  ProducerConfig
	streams sync.WaitGroup

	mu           sync.Mutex
	shards       []*sendQueue
	shardCount   int // as a server last reported it
	bytes        int // of all events without a result
	refusedBytes int // of those that wait for their key's retry
	room         chan struct{}
	expiry       *time.Timer
	firstFailure error
	isClosed     bool
}

// NewProducer returns a producer for the queue. Keep it, and close it or the client when the program ends.
func (c *Client) NewProducer(queue string, config ProducerConfig) (*Producer, error) {
	config.Acks = cmp.Or(config.Acks, AcksQuorum)
	config.BufferBytes = cmp.Or(config.BufferBytes, 32*mib)
	config.DeliveryTimeout = cmp.Or(config.DeliveryTimeout, 2*time.Minute)
	if err := cmp.Or(
		checkQueue(queue),
		checkRange("Acks", config.Acks, AcksNone, AcksAll),
		checkRange("BufferBytes", config.BufferBytes, kib, 1024*mib),
		checkRange("DeliveryTimeout", config.DeliveryTimeout, time.Millisecond, 30*time.Minute),
	); err != nil {
		return nil, err
	}
	p := &Producer{client: c, queue: queue, config: config, shardCount: 1}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.reshard()
	p.expiry = time.AfterFunc(config.DeliveryTimeout, p.expire)
	c.producers.Store(p, nil)
	return p, nil
}

// Send copies the event into the buffer. It waits only while the buffer is full, and ctx limits only
// that wait. If it returns an error, the event was not buffered.
//
// If ctx is a handler's, the worker acks the handled event only once this one is stored.
func (p *Producer) Send(ctx context.Context, event Event) (*Confirmation, error) {
	event.Headers = withTrace(ctx, event.Headers)
	encoded, err := event.encode()
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return nil, err
	}
	sent := &Confirmation{producer: p, key: event.Key, route: event.route(), encoded: encoded}
	for {
		room, err := p.add(sent)
		if err != nil {
			return nil, err
		}
		if room == nil {
			trackSend(ctx, sent)
			return sent, nil
		}
		select {
		case <-room:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// add buffers the event, or returns a channel that is closed when there may be room. Half of the buffer
// is kept for refused keys, so that they do not block the others.
func (p *Producer) add(event *Confirmation) (<-chan struct{}, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.isClosed {
		return nil, newError(ErrClosed, "the producer is closed")
	}
	shard, half := p.shards[event.route%uint32(len(p.shards))], p.config.BufferBytes/2
	if p.bytes >= half && (p.bytes-min(p.refusedBytes, half) >= half || shard.refused[event.key] != nil) {
		if p.room == nil {
			p.room = make(chan struct{})
		}
		return p.room, nil
	}
	event.deadline = time.Now().Add(p.config.DeliveryTimeout)
	p.bytes += event.size()
	shard.add(event)
	return nil, nil
}

func (p *Producer) wakeSenders() {
	if p.room != nil {
		close(p.room)
		p.room = nil
	}
}

// Flush waits for the results of the events sent so far. It returns the first failure since the last Flush.
func (p *Producer) Flush(ctx context.Context) error {
	if err := p.awaitResults(ctx); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	err := p.firstFailure
	p.firstFailure = nil
	return err
}

// awaitResults waits until the events sent so far are stored or have failed. It fails only if ctx ends.
func (p *Producer) awaitResults(ctx context.Context) error {
	var events []*Confirmation
	p.mu.Lock()
	for _, shard := range p.shards {
		events = append(events, shard.events()...)
	}
	p.mu.Unlock()
	for _, event := range events {
		if err := event.await(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Close refuses further events, flushes, and closes the connections. If ctx ends first, the remaining
// events fail with [ErrClosed].
func (p *Producer) Close(ctx context.Context) error {
	p.mu.Lock()
	p.isClosed = true
	p.wakeSenders()
	p.mu.Unlock()
	err := p.Flush(ctx)
	p.mu.Lock()
	for _, shard := range p.shards {
		shard.failAll(newError(ErrClosed, "the producer was closed before the event was confirmed"))
		shard.stop()
	}
	p.expiry.Stop()
	p.mu.Unlock()
	p.streams.Wait()
	p.client.producers.Delete(p)
	return err
}

// expire fails the events that are past their deadlines, and schedules its next call.
func (p *Producer) expire() {
	p.mu.Lock()
	defer p.mu.Unlock()
	next := p.config.DeliveryTimeout
	for _, shard := range p.shards {
		shard.expire(time.Now())
		for _, event := range shard.events() {
			next = min(next, time.Until(event.deadline))
		}
	}
	if !p.isClosed || p.bytes > 0 {
		p.expiry.Reset(max(next, 10*time.Millisecond))
	}
}

// setShardCount records the number of shards that a server has reported.
func (p *Producer) setShardCount(count int) {
	// A node that lags behind can report an old number. If the next report takes that back before any
	// resharding, the streams that have paused meanwhile must go on.
	if count != p.shardCount {
		for _, shard := range p.shards {
			notify(shard.wakeup)
		}
	}
	p.shardCount = count
	p.reshard()
}

// reshard gives each of the queue's shards its own stream. Events can move to another stream without
// being reordered only while no batch is in flight, so until then no new batch is built.
func (p *Producer) reshard() {
	if len(p.shards) == p.shardCount || slices.ContainsFunc(p.shards, (*sendQueue).hasBatches) {
		return
	}
	old := p.shards
	p.shards, p.refusedBytes = nil, 0
	for index := range p.shardCount {
		p.shards = append(p.shards, startSendQueue(p, index))
	}
	for _, shard := range old {
		for _, event := range shard.events() {
			p.shards[event.route%uint32(p.shardCount)].add(event)
		}
		shard.unsent, shard.refused = nil, nil
		shard.stop()
	}
}
