// Package keylane is the client for Keylane, a work queue in which the events of one key are handled
// one at a time, in order, and different keys never wait for each other.
//
// Create a [Client], and from it a [Producer] to send events and a [Worker] to handle them. All three
// are safe for concurrent use. The manual is docs/go.md in Keylane's repository.
package keylane

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"os"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

var (
	addressPattern = regexp.MustCompile(`^(?:(https?)://)?((?:[\w.-]+|\[[\w:.%]+\]):\d{1,5})/?$`)
	tokenPattern   = regexp.MustCompile(`^[ -~]*$`)
)

// Config holds the options of a [Client]. Every field has a default.
type Config struct {
	// Addresses is HOST:PORT, or a cluster's members separated by commas. The default is
	// $KEYLANE_SERVER, and then 127.0.0.1:7420.
	Addresses string
	// Token is the access token.
	Token string
	// TLS turns on TLS. So does an address that starts with https://, which trusts the system's roots.
	TLS *tls.Config
	// Timeout limits an admin call, and the opening of a stream. The default is 30 seconds.
	Timeout time.Duration
	// Logger gets the warnings. The default is [slog.Default].
	Logger *slog.Logger
}

// Client is a client of one server or cluster.
type Client struct {
	endpoints []endpoint
	token     string
	timeout   time.Duration
	log       *slog.Logger
	shared    atomic.Pointer[connection] // for the admin calls that are safe to repeat, and for CancelTimer
	producers sync.Map                   // its keys are the producers that are open
}

// NewClient checks the config. It connects on first use, so a program can start before its server.
func NewClient(config Config) (*Client, error) {
	c := &Client{
		token:   strings.TrimSpace(config.Token),
		timeout: cmp.Or(config.Timeout, 30*time.Second),
		log:     cmp.Or(config.Logger, slog.Default()),
	}
	if !tokenPattern.MatchString(c.token) {
		return nil, newError(ErrConfig, "the token must be one line of plain text")
	}
	if err := checkRange("Timeout", c.timeout, 1, maxDuration); err != nil {
		return nil, err
	}
	addresses := cmp.Or(config.Addresses, os.Getenv("KEYLANE_SERVER"), "127.0.0.1:7420")
	for address := range strings.SplitSeq(addresses, ",") {
		parts := addressPattern.FindStringSubmatch(strings.TrimSpace(address))
		if parts == nil {
			return nil, newError(ErrConfig, "%q is not an address: write HOST:PORT, as in 127.0.0.1:7420", address)
		}
		to := endpoint{address: parts[2], tls: config.TLS}
		if parts[1] == "https" && to.tls == nil {
			to.tls = &tls.Config{}
		}
		c.endpoints = append(c.endpoints, to)
	}
	return c, nil
}

// Close closes the producers that are still open, which waits for their events, and then the connection
// for admin calls. It does not stop workers.
func (c *Client) Close() (err error) {
	for open := range c.producers.Range {
		p := open.(*Producer)
		if failure := p.Close(context.Background()); failure != nil {
			// Close is usually deferred, so nobody reads its result.
			c.log.Error("keylane: the client closes with events that were not stored", "queue", p.queue, "error", failure)
			err = errors.Join(err, failure)
		}
	}
	if conn := c.shared.Swap(nil); conn != nil {
		return errors.Join(err, conn.Close())
	}
	return err
}
