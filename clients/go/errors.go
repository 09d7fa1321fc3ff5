package keylane

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "keylane.invalid/keylane/keylanepb"
)

// Kind is the cause of an [Error]. Test for one with [errors.Is].
type Kind string

func (k Kind) Error() string { return string(k) }

// The kinds of error.
const (
	ErrInvalid         Kind = "invalid"         // something is missing, malformed or over its limit
	ErrQueueNotFound   Kind = "queue_not_found" // there is no such queue
	ErrQueueExists     Kind = "queue_exists"    // a queue with this name already exists
	ErrQueueFull       Kind = "queue_full"      // the queue is at one of its limits
	ErrKeyFull         Kind = "key_full"        // the key is at one of its limits
	ErrKeyBanned       Kind = "key_banned"      // an operator has banned the key
	ErrBehindRefused   Kind = "behind_refused"  // an earlier event of the same key failed
	ErrOutOfSequence   Kind = "out_of_sequence" // the server has forgotten this producer
	ErrServerFull      Kind = "server_full"     // the server is out of disk or memory
	ErrUnavailable     Kind = "unavailable"     // no server can be reached, or none can serve now
	ErrNotFound        Kind = "not_found"       // there is no such worker or dead letter
	ErrEvicted         Kind = "evicted"         // the server closed this worker's stream
	ErrDamaged         Kind = "damaged"         // stored data fails its checksum
	ErrUnauthenticated Kind = "unauthenticated" // the token is missing or wrong
	ErrForbidden       Kind = "forbidden"       // the token lacks the right for this call
	ErrConfig          Kind = "config"          // an address or an option is unusable
	ErrTimedOut        Kind = "timed_out"       // there was no answer in time
	ErrClosed          Kind = "closed"          // the producer is closed, the worker was cancelled, or the handler has returned
	ErrLeaseLost       Kind = "lease_lost"      // a handler's key may go to another worker
	ErrOther           Kind = "other"           // see the message
)

// Error is an error from the server or the SDK.
type Error struct {
	Kind Kind
	// Message says what happened, and what to do about it.
	Message string
	// RetryAfter is how long the server asks to wait before a retry, or 0.
	RetryAfter time.Duration
	// FateUnknown means that the event or change may have been stored despite the error.
	FateUnknown bool
	fromServer  bool  // and not from the network or a proxy
	cause       error // the error of the caller's context, if that ended the call
}

func (e *Error) Error() string {
	if e.FateUnknown {
		return "keylane: " + e.Message + " (it may or may not have been stored)"
	}
	return "keylane: " + e.Message
}

// Is makes [errors.Is] match the error's [Kind].
func (e *Error) Is(target error) bool { return target == e.Kind }

// Unwrap returns the error of the caller's context, if that ended the call.
func (e *Error) Unwrap() error { return e.cause }

// Retryable reports whether the same call may succeed later. Check FateUnknown first.
func (e *Error) Retryable() bool { return e.RetryAfter > 0 || e.isOutage() }

func (e *Error) isOutage() bool { return e.Kind == ErrUnavailable || e.Kind == ErrTimedOut }

func (e *Error) withUnknownFate() *Error {
	unknown := *e
	unknown.FateUnknown = true
	return &unknown
}

func newError(kind Kind, format string, arguments ...any) *Error {
	return &Error{Kind: kind, Message: fmt.Sprintf(format, arguments...)}
}

// fromRefusal converts the server's reason for refusing one event.
func fromRefusal(refusal *pb.Error) *Error {
	kind := Kind(strings.ToLower(strings.TrimPrefix(refusal.Code.String(), "ERROR_CODE_")))
	err := &Error{Kind: kind, Message: refusal.Message, RetryAfter: refusal.RetryAfter.AsDuration(), fromServer: true}
	if err.Message == "" {
		err.Message = "the server refused the event: " + string(kind)
	}
	return err
}

// fromStatus converts the error of a call to `address`. It returns nil for nil.
func fromStatus(ctx context.Context, failure error, address string) *Error {
	if failure == nil {
		return nil
	}
	if ctx.Err() != nil {
		err := newError(ErrTimedOut, "%s: %v", address, context.Cause(ctx))
		if own, ok := errors.AsType[*Error](context.Cause(ctx)); ok {
			err.Message = address + ": " + own.Message
		}
		return err
	}
	answer := status.Convert(failure)
	err := newError(ErrUnavailable, "%s: %s", address, answer.Message())
	switch answer.Code() {
	case codes.InvalidArgument, codes.OutOfRange:
		err.Kind = ErrInvalid
	case codes.Unauthenticated:
		err.Kind = ErrUnauthenticated
	case codes.PermissionDenied:
		err.Kind = ErrForbidden
	case codes.Unimplemented:
		err.Kind = ErrOther
		err.Message += ": check that this is Keylane's API port, 7420 by default, and that the server is recent enough"
	case codes.NotFound, codes.FailedPrecondition:
		err.Kind = ErrOther
	}
	for _, detail := range answer.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.Domain == "keylane" {
			err.Kind, err.Message, err.fromServer = Kind(strings.ToLower(info.Reason)), answer.Message(), true
		} else if info, ok := detail.(*errdetails.RetryInfo); ok {
			err.RetryAfter = info.RetryDelay.AsDuration()
		}
	}
	return err
}
