package keylane

import (
	"cmp"
	"context"
	"iter"
	"regexp"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "keylane.invalid/keylane/keylanepb"
)

// repeatable matches the methods that do no harm if they take effect twice.
var repeatable = regexp.MustCompile(`/(Get|List|Locate|Peek|Update|Pause|ResumeQueue|ResumeTenant|CreateSchedule|ReplaceEvent|Ban|Unban|Move)\w*$`)

// Admin returns the calls that inspect and manage queues. They fail over between the client's
// addresses, and fail with an [*Error]. A call that must not take effect twice is never sent twice.
func (c *Client) Admin() pb.AdminServiceClient { return pb.NewAdminServiceClient(invoker{client: c}) }

// Cluster is like [Client.Admin], for the calls about members and shards.
func (c *Client) Cluster() pb.ClusterServiceClient {
	return pb.NewClusterServiceClient(invoker{client: c})
}

// Pages calls a list method, such as Admin().ListKeys, for one page after another. It ends at an error.
func Pages[Request proto.Message, Page interface{ GetNextPageToken() string }](
	ctx context.Context, list func(context.Context, Request, ...grpc.CallOption) (Page, error), request Request,
) iter.Seq2[Page, error] {
	return func(yield func(Page, error) bool) {
		next := request.ProtoReflect().New().Interface().(Request)
		proto.Merge(next, request) // Unlike a clone, this can be changed even if the request is nil.
		token := next.ProtoReflect().Descriptor().Fields().ByName("page_token")
		for {
			page, err := list(ctx, next)
			if !yield(page, err) || err != nil || page.GetNextPageToken() == "" {
				return
			}
			next.ProtoReflect().Set(token, protoreflect.ValueOfString(page.GetNextPageToken()))
		}
	}
}

type invoker struct {
	grpc.ClientConnInterface // nil: only streams would use it, and none is opened through an invoker
	client                   *Client
}

func (i invoker) Invoke(caller context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	if _, err := proto.Marshal(request.(proto.Message)); err != nil {
		return newError(ErrInvalid, "cannot encode the request: %v", err)
	}
	ctx, cancel := context.WithTimeout(caller, i.client.timeout)
	defer cancel()
	queue := ""
	if named, ok := request.(interface{ GetQueue() string }); ok {
		queue = named.GetQueue()
	}
	call := i.client.callOnce
	if repeatable.MatchString(method) {
		call = i.client.callWithRetries
	} else if method == pb.ProducerService_CancelTimer_FullMethodName {
		call = i.client.callOnceOnShared
	}
	err := call(ctx, queue, func(conn *connection) *Error {
		return fromStatus(ctx, conn.Invoke(ctx, method, request, reply, options...), conn.address)
	})
	if err == nil {
		return nil
	}
	if err.isOutage() && ctx.Err() != nil {
		err.Kind, err.cause = ErrTimedOut, caller.Err()
	}
	return err
}

// callOnce uses a new connection, which shows that the node is up before the request is sent.
func (c *Client) callOnce(ctx context.Context, queue string, call func(*connection) *Error) *Error {
	conn, err := c.connect(ctx, queue, 0, "")
	if err != nil {
		return err
	}
	defer conn.Close()
	if err = call(conn); err != nil && err.isOutage() {
		return err.withUnknownFate()
	}
	return err
}

// callOnceOnShared is like callOnce, for a call that is too frequent to have a connection of its own. It
// fails over until a node answers a harmless request, and then sends the real one to that node.
func (c *Client) callOnceOnShared(ctx context.Context, queue string, call func(*connection) *Error) (result *Error) {
	err := c.callWithRetries(ctx, queue, func(conn *connection) *Error {
		_, err := pb.NewClusterServiceClient(conn).LocateQueue(ctx, &pb.LocateQueueRequest{Queue: queue})
		if failure := fromStatus(ctx, err, conn.address); failure != nil && failure.isOutage() {
			return failure
		}
		if result = call(conn); result != nil && result.isOutage() {
			result = result.withUnknownFate()
		}
		return nil
	})
	return cmp.Or(err, result)
}

// callWithRetries waits through an election, but fails as soon as no node can be reached.
func (c *Client) callWithRetries(ctx context.Context, queue string, call func(*connection) *Error) (err *Error) {
	avoid := ""
	for failures := 0; ; failures++ {
		conn := c.shared.Load()
		if conn == nil {
			if conn, err = c.connect(ctx, queue, 0, avoid); err != nil {
				return err
			}
			if !c.shared.CompareAndSwap(nil, conn) {
				conn.Close()
				continue
			}
		}
		if err = call(conn); err == nil || !err.isOutage() || ctx.Err() != nil {
			return err
		}
		// The other calls on this connection fail too, and are retried.
		c.shared.CompareAndSwap(conn, nil)
		conn.Close()
		avoid = conn.address
		if sleep(ctx, retryDelay(err, failures)); ctx.Err() != nil {
			return err
		}
	}
}
