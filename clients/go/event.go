package keylane

import (
	"cmp"
	"hash/crc32"
	"math/rand/v2"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "keylane.invalid/keylane/keylanepb"
)

// Event is what a [Producer] sends. Its strings must be UTF-8.
type Event struct {
	// Key orders events. An event without a key is not ordered with any other.
	Key     string
	Payload []byte
	// Type selects the queue's priority.TYPE, event_ttl.TYPE and keep.TYPE.
	Type    string
	Headers map[string]string
	// DedupID makes the server drop a repeat of this key and id, within the queue's dedup_window.
	DedupID string
	// Delay postpones the delivery. The key's later events wait behind it.
	Delay time.Duration
	// Timer postpones the delivery without blocking the key. It cannot be combined with Delay.
	Timer *Timer
}

// encode checks the limits, and returns the event as a protobuf message.
func (e *Event) encode() ([]byte, error) {
	headerBytes := 0
	for name, value := range e.Headers {
		headerBytes += len(name) + len(value)
	}
	if err := cmp.Or(
		checkSize("the key's size in bytes", len(e.Key), maxKeyBytes),
		checkSize("the payload's size in bytes", len(e.Payload), maxPayloadBytes),
		checkSize("the type's size in bytes", len(e.Type), maxNameBytes),
		checkSize("the dedup id's size in bytes", len(e.DedupID), maxNameBytes),
		checkSize("the number of headers", len(e.Headers), maxHeaders),
		checkSize("the headers' size in bytes", headerBytes, maxHeaderBytes),
	); err != nil {
		return nil, err
	}
	if e.Delay > maxDuration {
		return nil, newError(ErrInvalid, "the delay is %v, and may be at most 10 years", e.Delay)
	}
	message := &pb.Event{Key: e.Key, Payload: e.Payload, Type: e.Type, Headers: e.Headers, DedupId: e.DedupID}
	if e.Delay > 0 {
		message.Delay = durationpb.New(e.Delay)
	}
	if e.Timer != nil {
		var err error
		if message.Timer, err = e.Timer.encode(e); err != nil {
			return nil, err
		}
	}
	encoded, err := proto.Marshal(message)
	if err != nil {
		return nil, newError(ErrInvalid, "the key, type, dedup id and headers must be UTF-8: %v", err)
	}
	return encoded, nil
}

// route returns the hash whose remainder is the event's shard, as docs/shards.md defines it.
func (e *Event) route() uint32 {
	text := cmp.Or(e.Key, e.DedupID)
	if end := strings.IndexByte(e.Key, '}'); end > 1 && e.Key[0] == '{' {
		text = e.Key[1:end]
	}
	if text == "" {
		return rand.Uint32()
	}
	return crc32.ChecksumIEEE([]byte(text))
}
