// Judge has Porcupine check each key of a history that ../history.py has saved.
//
// It prints the keys that fail or cannot be judged in time, and then exits with status 1. Beside
// the history, it writes a page that shows how far each of the first few could be explained.
package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/anishathalye/porcupine"
)

const mostPages = 5

func main() {
	timeout := flag.Duration("timeout", 5*time.Minute, "for each key")
	flag.Parse()
	path := flag.Arg(0)
	text, err := os.ReadFile(path)
	if err != nil {
		log.Fatal(err)
	}
	var recorded history
	if err := json.Unmarshal(text, &recorded); err != nil {
		log.Fatal(err)
	}

	failures := 0
	for name, lane := range recorded.lanes() {
		operations := lane.operations(recorded.Ended)
		result := porcupine.CheckOperationsTimeout(model, operations, *timeout)
		if result == porcupine.Ok {
			continue
		}
		failures++
		verdict := "the history is not linearizable"
		if result == porcupine.Unknown {
			verdict = "Porcupine has timed out"
		}
		if failures <= mostPages {
			_, details := porcupine.CheckOperationsVerbose(model, operations, *timeout)
			page := fmt.Sprintf("%s.%d.html", path, failures)
			if err := porcupine.VisualizePath(model, details, page); err != nil {
				log.Fatal(err)
			}
			verdict += ", see " + page
		}
		fmt.Printf("%s: %s\n", name, verdict)
	}
	if failures > 0 {
		os.Exit(1)
	}
}
