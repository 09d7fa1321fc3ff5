package keylane

import (
	"context"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "keylane.invalid/keylane/keylanepb"
)

// lease is the right to handle one key, from its arrival until the last report about it is confirmed.
type lease struct {
	key    string
	token  uint64
	events []*pb.LeasedEvent // those whose acks are not confirmed
	lastID uint64            // the id that an extension must follow
	state  []byte
	// How many of its events have reached each stage. `reported` restarts with each stream.
	started, acked, reported, confirmed int
	effectAcks                          []*effectAck // oldest first

	// The server keeps the key for this worker until at least `since` plus `validity`.
	since, renewedAt time.Time
	ttl, validity    time.Duration

	cancel     context.CancelCauseFunc // set while a handler runs
	successors []*lease                // later leases of the key, which wait for that handler

	nack        *pb.Nack // a nack or a release ends a lease that has events left
	release     *pb.Release
	endSequence uint64 // of the request that carried it

	keepRunning   bool
	hasNewState   bool // an unconfirmed ack changes the state
	awaitsRenewal bool // too little of its validity is left to start an event
	wantsRenewal  bool
	isQueued      bool // for the next request
	isRecalled    bool // no more of its events may start
	isLost        bool // its handler's result does not count
	isRevoked     bool // the server accepts only a release
}

func (l *lease) isRunning() bool    { return l.cancel != nil }
func (l *lease) hasUnstarted() bool { return len(l.events) > l.started-l.confirmed }
func (l *lease) hasEnded() bool     { return l.nack != nil || l.release != nil }
func (l *lease) dropUnstarted()     { l.events = l.events[:l.started-l.confirmed] }

// unstarted returns the events that no handler has been given.
func (l *lease) unstarted() []*pb.LeasedEvent { return l.events[l.started-l.confirmed:] }

// isOpen reports whether the server has unfinished events under the lease, so that it can be renewed.
func (l *lease) isOpen() bool {
	return !l.isRevoked && !l.hasEnded() && (l.isRunning() || l.hasUnstarted())
}

// isPast reports whether that percentage of the validity has passed since `start`.
func (l *lease) isPast(percent time.Duration, start, now time.Time) bool {
	return now.Sub(start) >= l.validity/100*percent
}

// lose cancels the handler's context, and starts no more events.
func (l *lease) lose(cause *Error) {
	l.dropUnstarted()
	if l.isLost = true; l.isRunning() {
		l.cancel(cause)
	}
}

// giveBack ends the lease without using an attempt. No handler may be running on it.
func (l *lease) giveBack(delay *durationpb.Duration) {
	l.dropUnstarted()
	isUnstarted := l.started == 0 || (l.started == l.acked && !l.isRevoked)
	l.nack, l.endSequence = nil, 0
	l.release = &pb.Release{Key: l.key, Token: l.token, Delay: delay, Unstarted: isUnstarted}
}

// fail ends the lease at its first event that is not acked. If `isShared`, another event may be the cause.
func (l *lease) fail(failed *failure, isShared bool) {
	if failed.isPostponed {
		l.giveBack(failed.delay)
		l.release.Scope = failed.scope
		return
	}
	l.dropUnstarted()
	l.nack = &pb.Nack{Key: l.key, Token: l.token, Id: l.events[l.acked-l.confirmed].Id,
		Delay: failed.delay, Reason: failed.reason, NoRetry: failed.givesUp && !isShared, Shared: isShared}
}
