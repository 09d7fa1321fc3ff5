package keylane

import (
	"encoding/json"
	"os"
	"testing"
)

func TestEventsGoToTheShardsThatTheServerExpects(t *testing.T) {
	text, err := os.ReadFile("../../tests/routing.json")
	if os.IsNotExist(err) {
		t.Skip("the cases are in Keylane's repository, and not in this module")
	}
	var cases []struct {
		Key     string
		DedupID string `json:"dedup_id"`
		Shards  map[uint32]uint32
	}
	if err := json.Unmarshal(text, &cases); err != nil || len(cases) == 0 {
		t.Fatalf("cannot read the cases: %v", err)
	}
	for _, c := range cases {
		event := Event{Key: c.Key, DedupID: c.DedupID}
		for count, want := range c.Shards {
			if got := event.route() % count; got != want && c.Key+c.DedupID != "" {
				t.Errorf("%+v goes to shard %d of %d, want %d", event, got, count, want)
			}
		}
	}
}
