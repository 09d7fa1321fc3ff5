package main

import (
	"fmt"

	"github.com/anishathalye/porcupine"
)

// A state is one key's lane. Events are named by their positions in it, which count from 0.
type state struct {
	stored, finished int
	// The number of the latest lease, and the highest token so far.
	holder int
	token  uint64
}

// An operation returns the states that can follow it, which are none if it cannot happen now.
type operation interface {
	step(state) []any
}

// A store appends an event to the lane.
type store struct {
	Event    string
	Position int
}

func (op store) step(s state) []any {
	if op.Position != s.stored {
		return nil
	}
	s.stored++
	return []any{s}
}

// A grant leases the front of the lane, and ends the lease before it. SQS has the token 0.
type grant struct {
	Lease     int
	Token     uint64
	Positions []int
}

func (op grant) step(s state) []any {
	for offset, position := range op.Positions {
		if position != s.finished+offset || position >= s.stored {
			return nil
		}
	}
	if op.Token != 0 && op.Token <= s.token {
		return nil
	}
	s.holder, s.token = op.Lease, max(s.token, op.Token)
	return []any{s}
}

// A finish is a confirmed ack. Only the latest lease can have one.
type finish struct {
	Lease, Position int
}

func (op finish) step(s state) []any {
	if op.Lease != s.holder {
		return nil
	}
	s.finished = max(s.finished, op.Position+1)
	return []any{s}
}

// A maybeFinish is a lease's acks whose outcomes are unknown. Any of them may have counted, or none.
type maybeFinish struct {
	Lease     int
	Positions []int
}

func (op maybeFinish) step(s state) []any {
	states := []any{s}
	for _, position := range op.Positions {
		states = append(states, finish{op.Lease, position}.step(s)...)
	}
	return states
}

// An empty finds the lane empty, as it is at the end of the history.
type empty struct{}

func (empty) step(s state) []any {
	if s.finished != s.stored {
		return nil
	}
	return []any{s}
}

var model = (&porcupine.NondeterministicModel{
	Init:              func() []any { return []any{state{holder: -1}} },
	Step:              func(s, op, _ any) []any { return op.(operation).step(s.(state)) },
	DescribeOperation: func(op, _ any) string { return fmt.Sprintf("%T%+v", op, op) },
	DescribeState:     func(s any) string { return fmt.Sprintf("%+v", s) },
}).ToModel()
