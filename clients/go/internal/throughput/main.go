//go:build unix

// Measures how fast one Go process pushes events one by one, handles them, and does both at once.
// It needs a running server. On a busy machine, compare the CPU time for each event, not the rate.
package main

import (
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"log"
	"os"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"keylane.invalid/keylane"
	"keylane.invalid/keylane/keylanepb"
)

var (
	server  = flag.String("server", "", "HOST:PORT of the server")
	events  = flag.Int("events", 3_000_000, "how many, in each step")
	keys    = flag.Int("keys", 1000, "how many keys share them")
	size    = flag.Int("size", 128, "of a payload, at least 8")
	profile = flag.String("cpuprofile", "", "write a CPU profile to this file")
)

func main() {
	flag.Parse()
	if *events < 1 || *keys < 1 || *size < 8 {
		log.Fatal("-events and -keys must be at least 1, and -size at least 8")
	}
	if *profile != "" {
		check(pprof.StartCPUProfile(must(os.Create(*profile))))
		defer pprof.StopCPUProfile()
	}
	ctx, client := context.Background(), must(keylane.NewClient(keylane.Config{Addresses: *server}))
	queue := fmt.Sprint("throughput-", time.Now().UnixNano())
	must(client.Admin().CreateQueue(ctx, &keylanepb.CreateQueueRequest{Queue: queue}))
	measure("push", func() { push(client, queue) })
	measure("handle", func() { handle(client, queue) })
	measure("both", func() { push(client, queue) }, func() { handle(client, queue) })
	must(client.Admin().DeleteQueue(ctx, &keylanepb.DeleteQueueRequest{Queue: queue}))
}

func push(client *keylane.Client, queue string) {
	ctx, producer := context.Background(), must(client.NewProducer(queue, keylane.ProducerConfig{}))
	names, payload := make([]string, *keys), make([]byte, *size)
	for n := range names {
		names[n] = fmt.Sprint("key-", n)
	}
	for n := range *events {
		binary.BigEndian.PutUint64(payload, uint64(n))
		must(producer.Send(ctx, keylane.Event{Key: names[n%*keys], Payload: payload}))
	}
	check(producer.Close(ctx))
}

// handle returns when the last ack is durable. It checks that each key's events come once, in order.
func handle(client *keylane.Client, queue string) {
	ctx, drain := context.WithCancel(context.Background())
	defer drain()
	var handled atomic.Int64
	counts := make([]int, *keys)
	check(must(client.NewWorker(queue, keylane.WorkerConfig{})).Run(ctx, func(_ context.Context, event *keylane.Delivery) error {
		n := int(binary.BigEndian.Uint64(event.Payload))
		if counts[n%*keys] != n / *keys {
			log.Fatalf("event %d of %s is out of order", n, event.Key)
		}
		if counts[n%*keys]++; handled.Add(1) == int64(*events) {
			drain()
		}
		return nil
	}))
}

func measure(name string, steps ...func()) {
	began, used := time.Now(), cpuTime()
	var running sync.WaitGroup
	for _, step := range steps {
		running.Go(step)
	}
	running.Wait()
	rate, each := float64(*events)/time.Since(began).Seconds(), (cpuTime()-used).Seconds()/float64(*events)
	fmt.Printf("%-6s %9.0f events/s %6.2f µs of CPU time for each\n", name, rate, each*1e6)
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
