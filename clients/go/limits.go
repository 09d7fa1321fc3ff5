// The server's limits. Checking them here makes a bad value fail at once, without its batch.

package keylane

import (
	"cmp"
	"regexp"
	"time"
)

const (
	kib = 1 << 10
	mib = 1 << 20

	maxKeyBytes     = kib
	maxNameBytes    = 256
	maxPayloadBytes = mib
	maxHeaders      = 64
	maxHeaderBytes  = 16 * kib
	maxStateBytes   = 16 * kib
	maxReasonBytes  = kib
	maxInbox        = 100_000
	maxPriority     = 9
	maxDuration     = 10 * 366 * 24 * time.Hour

	// The server allows more, but this many long names fill a request.
	maxCancelsPerAck = 1000
	// What a handler may emit for one event. With these, its ack always fits in a request.
	maxEmits     = 1000
	maxEmitBytes = 4 * mib
)

var queuePattern = regexp.MustCompile(`^\w[\w.:-]{0,127}$`)

func checkQueue(name string) error {
	if !queuePattern.MatchString(name) {
		rule := "use up to 128 letters, digits and _, and after the first also - . :"
		return newError(ErrInvalid, "%.200q is not a queue name: %s", name, rule)
	}
	return nil
}

func checkSize(what string, size, limit int) error {
	if size > limit {
		return newError(ErrInvalid, "%s is %d, and may be at most %d", what, size, limit)
	}
	return nil
}

func checkRange[T cmp.Ordered](option string, value, least, most T) error {
	if value < least || value > most {
		return newError(ErrConfig, "%s is %v, and must be from %v to %v", option, value, least, most)
	}
	return nil
}
