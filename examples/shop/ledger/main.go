// Ledger adds up what each customer has ordered.
//
// The sum is the key's state, which is stored together with the ack. So an event that is delivered
// again after a crash is still counted once.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strconv"
	"syscall"

	"keylane.invalid/keylane"
)

func book(_ context.Context, event *keylane.Delivery) error {
	var sale struct{ Order, Cents int }
	if err := json.Unmarshal(event.Payload, &sale); err != nil {
		return err
	}
	total := 0
	if state := event.State(); len(state) > 0 {
		if err := json.Unmarshal(state, &total); err != nil {
			return err
		}
	}
	total += sale.Cents
	event.SetState([]byte(strconv.Itoa(total)))
	fmt.Printf("ledger    %s order %d adds %d cents, total %d (event %d)\n", event.Key, sale.Order, sale.Cents, total, event.ID)
	return nil
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	client, err := keylane.NewClient(keylane.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	worker, err := client.NewWorker("ledger", keylane.WorkerConfig{})
	if err != nil {
		log.Fatal(err)
	}
	if err := worker.Run(ctx, book); err != nil {
		log.Fatal(err)
	}
}
