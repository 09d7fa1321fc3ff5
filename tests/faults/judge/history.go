package main

import (
	"cmp"
	"slices"

	"github.com/anishathalye/porcupine"
)

// ../history.py describes these types.
type (
	history struct {
		Pushes []push
		Leases []lease
		Ended  float64
	}
	push struct {
		Queue, Key, Event, Outcome string
		Called, Returned           float64
		IsTimer                    bool `json:"is_timer"`
	}
	lease struct {
		Queue, Key string
		Token      uint64
		Called     float64
		Deliveries []delivery
		Acks       []ack
	}
	delivery struct {
		Event string
		Seen  float64
	}
	ack struct {
		Event, Outcome   string
		Called, Returned float64
		Emits            []push
	}
)

// A lane is one key's part of a history.
type lane struct {
	pushes []push
	leases []lease
}

func (h history) lanes() map[string]*lane {
	lanes := map[string]*lane{}
	of := func(queue, key string) *lane {
		name := queue + " " + key
		if lanes[name] == nil {
			lanes[name] = &lane{}
		}
		return lanes[name]
	}
	pushes := h.Pushes
	for _, lease := range h.Leases {
		lane := of(lease.Queue, lease.Key)
		lane.leases = append(lane.leases, lease)
		for _, ack := range lease.Acks {
			pushes = append(pushes, ack.Emits...)
		}
	}
	for _, push := range pushes {
		lane := of(push.Queue, push.Key)
		lane.pushes = append(lane.pushes, push)
	}
	return lanes
}

// firstDeliveries lists each event's first delivery. No other order of the lane could explain the
// history, so Porcupine need not try every order of concurrent pushes.
func (l *lane) firstDeliveries() []delivery {
	var all []delivery
	for _, lease := range l.leases {
		all = append(all, lease.Deliveries...)
	}
	slices.SortStableFunc(all, func(a, b delivery) int { return cmp.Compare(a.Seen, b.Seen) })
	known := map[string]bool{}
	return slices.DeleteFunc(all, func(it delivery) bool {
		repeated := known[it.Event]
		known[it.Event] = true
		return repeated
	})
}

// operations translates the lane for the model. What was refused has no effect, and is left out.
func (l *lane) operations(ended float64) []porcupine.Operation {
	var operations []porcupine.Operation
	add := func(op operation, called, returned float64) {
		operations = append(operations, porcupine.Operation{
			Input: op, Call: int64(called * 1e6), Return: int64(max(called, returned) * 1e6),
		})
	}
	firsts := l.firstDeliveries()
	positions := map[string]int{}
	for position, first := range firsts {
		positions[first.Event] = position
	}

	sent := map[string]float64{}
	for _, push := range l.pushes {
		position, delivered := positions[push.Event]
		sent[push.Event] = push.Called
		switch {
		case push.Outcome == "refused":
		case push.Outcome == "ok" && !delivered:
			add(store{push.Event, len(firsts)}, push.Called, push.Returned)
		case push.Outcome == "ok" && !push.IsTimer:
			add(store{push.Event, position}, push.Called, push.Returned)
		case delivered:
			// A timer, or a push without an answer, joins the lane at any time before its delivery.
			// If such a push is never delivered, it has not happened, because the lane ends empty.
			add(store{push.Event, position}, push.Called, firsts[position].Seen)
		}
	}

	for number, lease := range l.leases {
		granted := grant{Lease: number, Token: lease.Token}
		for _, delivery := range lease.Deliveries {
			granted.Positions = append(granted.Positions, positions[delivery.Event])
		}
		// A lease on a stream can be extended. It counts as granted when its last event was sent.
		last := lease.last()
		add(granted, max(lease.Called, sent[last.Event]), last.Seen)

		unknown, called := maybeFinish{Lease: number}, ended
		for _, ack := range lease.Acks {
			switch ack.Outcome {
			case "ok":
				add(finish{number, positions[ack.Event]}, ack.Called, ack.Returned)
			case "unknown":
				unknown.Positions = append(unknown.Positions, positions[ack.Event])
				called = min(called, ack.Called)
			}
		}
		if len(unknown.Positions) > 0 {
			add(unknown, called, l.replaced(number, positions, ended))
		}
	}
	add(empty{}, ended, ended)
	return operations
}

// replaced returns a time by which a later lease had been granted. From then on the model ignores
// the acks of this one, so they need not stay open for the rest of the history.
func (l *lane) replaced(number int, positions map[string]int, ended float64) float64 {
	old := l.leases[number]
	for _, other := range l.leases[number+1:] {
		if old.Token != 0 && other.Token > old.Token || other.Called > old.last().Seen ||
			positions[other.Deliveries[0].Event] > positions[old.last().Event] {
			return other.last().Seen
		}
	}
	return ended
}

func (l lease) last() delivery {
	return l.Deliveries[len(l.Deliveries)-1]
}
