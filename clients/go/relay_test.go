package keylane_test

import (
	"bytes"
	"io"
	"net"
	"sync"
	"sync/atomic"

	"keylane.invalid/keylane"
)

// relay is a TCP proxy in front of the test's server, which can break connections in several ways.
type relay struct {
	dropsRequests, dropsResponses atomic.Bool
	limit                         atomic.Int64 // if set, a connection is cut after so many bytes of requests
	accepted, silentUpTo          atomic.Int64
	cutsAt                        atomic.Pointer[string] // if set, the next connection to carry this text is cut

	mu   sync.Mutex
	open []net.Conn
}

// relay returns a new relay, and a client that goes through it.
func (f *fixture) relay() (*relay, *keylane.Client) {
	r, listener, target := &relay{}, must(net.Listen("tcp", "127.0.0.1:0")), f.server.Address
	f.Cleanup(func() { listener.Close(); r.cut() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", target)
			if err != nil {
				client.Close()
				continue
			}
			r.mu.Lock()
			r.open = append(r.open, client, server)
			number := r.accepted.Add(1)
			r.mu.Unlock()
			requests := io.Reader(client)
			if limit := r.limit.Load(); limit > 0 {
				requests = io.LimitReader(client, limit)
			}
			go r.forward(server, requests, func() bool { return r.dropsRequests.Load() || number <= r.silentUpTo.Load() }, client)
			go r.forward(client, server, func() bool { return r.dropsResponses.Load() || number <= r.silentUpTo.Load() }, server)
		}
	}()
	return r, f.connect(keylane.Config{Addresses: listener.Addr().String()})
}

func (r *relay) forward(to net.Conn, from io.Reader, drops func() bool, other net.Conn) {
	defer to.Close()
	defer other.Close()
	for buffer := make([]byte, 64<<10); ; {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		if text := r.cutsAt.Load(); text != nil && bytes.Contains(buffer[:n], []byte(*text)) {
			r.cutsAt.Store(nil)
			return
		}
		if !drops() {
			to.Write(buffer[:n])
		}
	}
}

// silence drops all data, also on new connections.
func (r *relay) silence() {
	r.dropsRequests.Store(true)
	r.dropsResponses.Store(true)
}

// silenceOpen drops the data on the open connections only.
func (r *relay) silenceOpen() { r.silentUpTo.Store(r.accepted.Load()) }

func (r *relay) closeOpen() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, conn := range r.open {
		conn.Close()
	}
	r.open = nil
}

// cut closes the open connections, and lets new ones work.
func (r *relay) cut() {
	r.silenceOpen()
	r.dropsRequests.Store(false)
	r.dropsResponses.Store(false)
	r.closeOpen()
}
