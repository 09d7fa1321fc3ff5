// Choosing a node and connecting to it. Every stream has its own connection, so that a stream which
// the server has stopped reading delays no other, and a new stream never reuses a dead connection.

package keylane

import (
	"context"
	"crypto/tls"
	"math/rand/v2"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	pb "keylane.invalid/keylane/keylanepb"
)

// penalty is the unit of time by which connect delays the answers of less suitable nodes.
const penalty = 100 * time.Millisecond

type endpoint struct {
	address string
	tls     *tls.Config
}

type connection struct {
	*grpc.ClientConn
	address string
	leaders []string // of the queue's shards, or none if the node did not say
}

// connect asks all addresses at once and takes the first to answer, so that a hung node costs no time.
// It prefers the leader of the given shard, modulo their number. The address `avoid` is the last choice.
func (c *Client) connect(ctx context.Context, queue string, shard int, avoid string) (*connection, *Error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	found, failed := make(chan *connection), make(chan string, len(c.endpoints))
	for _, to := range c.endpoints {
		go func() {
			conn, err := c.dial(ctx, to, queue)
			if err != nil {
				failed <- err.Message
				return
			}
			switch {
			case len(c.endpoints) == 1:
			case to.address == avoid:
				sleep(ctx, 2*penalty)
			default:
				conn.awaitLeadership(ctx, queue, shard)
			}
			select {
			case found <- conn:
			case <-ctx.Done():
				conn.Close()
				failed <- to.address + ": no answer in time"
			}
		}()
	}
	var causes []string
	for range c.endpoints {
		select {
		case conn := <-found:
			return conn, nil
		case cause := <-failed:
			causes = append(causes, cause)
		}
	}
	remedy := "check the address and the TLS settings, and that `keylane serve` runs there"
	return nil, newError(ErrUnavailable, "cannot connect (%s): %s", strings.Join(causes, "; "), remedy)
}

// awaitLeadership returns when the node leads the shard, or after the penalty. It asks again meanwhile,
// because a stream ends as soon as its leader steps down, which is a moment before the successor is elected.
func (c *connection) awaitLeadership(ctx context.Context, queue string, shard int) {
	ctx, cancel := context.WithTimeout(ctx, penalty)
	defer cancel()
	for attempt := 0; ctx.Err() == nil && !c.leads(shard); attempt++ {
		sleep(ctx, backoffDelay(attempt))
		if located, err := pb.NewClusterServiceClient(c).LocateQueue(ctx, &pb.LocateQueueRequest{Queue: queue}); err == nil {
			c.leaders = located.GetLeaders()
		}
	}
}

func (c *connection) leads(shard int) bool {
	return len(c.leaders) > 0 && c.leaders[shard%len(c.leaders)] == c.address
}

// dial returns a connection on which a node has answered. A refusal is an answer too.
func (c *Client) dial(ctx context.Context, to endpoint, queue string) (*connection, *Error) {
	security := insecure.NewCredentials()
	if to.tls != nil {
		security = credentials.NewTLS(to.tls)
	}
	client, err := grpc.NewClient("passthrough:///"+strings.ReplaceAll(to.address, "%", "%25"),
		grpc.WithTransportCredentials(security),
		grpc.WithPerRPCCredentials(bearer(c.token)),
		grpc.WithNoProxy(),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: 5 * time.Second}),
		// gRPC allows no shorter Time.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 5 * time.Second}),
		grpc.WithStaticStreamWindowSize(8*mib),
		grpc.WithStaticConnWindowSize(16*mib),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(64*mib)))
	if err != nil {
		return nil, newError(ErrConfig, "%s: %v", to.address, err)
	}
	located, err := pb.NewClusterServiceClient(client).LocateQueue(ctx, &pb.LocateQueueRequest{Queue: queue})
	if failure := fromStatus(ctx, err, to.address); failure != nil && failure.isOutage() && !failure.fromServer {
		client.Close()
		return nil, failure
	}
	return &connection{client, to.address, located.GetLeaders()}, nil
}

type bearer string

func (bearer) RequireTransportSecurity() bool { return false }

func (token bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	if token == "" {
		return nil, nil
	}
	return map[string]string{"authorization": "Bearer " + string(token)}, nil
}

// abortAfter aborts a stream that is not open after `limit`. Stop the timer once it is.
func abortAfter(limit time.Duration, abort context.CancelCauseFunc) *time.Timer {
	return time.AfterFunc(limit, func() { abort(newError(ErrTimedOut, "no server answered in %v", limit)) })
}

// retryDelay is the wait that a refusal asks for, or else the backoff.
func retryDelay(err *Error, failures int) time.Duration {
	if err.RetryAfter > 0 && !err.isOutage() {
		return err.RetryAfter
	}
	return backoffDelay(failures)
}

// backoffDelay grows exponentially, with jitter.
func backoffDelay(failures int) time.Duration {
	delay := min(10*time.Millisecond<<min(failures, 7), time.Second)
	return delay/2 + rand.N(delay/2)
}

func sleep(ctx context.Context, duration time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
}

// notify wakes the goroutine that waits on a channel with room for one signal.
func notify(wakeup chan struct{}) {
	select {
	case wakeup <- struct{}{}:
	default:
	}
}
