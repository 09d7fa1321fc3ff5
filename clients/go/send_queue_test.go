package keylane

import (
	"testing"
	"time"
)

func TestPausedStreamIsWokenWhenAnOldShardCountIsTakenBack(t *testing.T) {
	p := &Producer{shardCount: 2}
	for index := range p.shardCount {
		p.shards = append(p.shards, &sendQueue{producer: p, index: index, wakeup: make(chan struct{}, 1)})
	}
	busy, paused := p.shards[0], p.shards[1]
	// A batch in flight puts the resharding off.
	busy.add(&Confirmation{key: "a"})
	if busy.nextRequest(1, time.Now()) == nil {
		t.Fatal("no batch was built")
	}

	p.setShardCount(1)
	paused.add(&Confirmation{key: "b"})
	<-paused.wakeup
	if paused.nextRequest(1, time.Now()) != nil {
		t.Fatal("a batch was built while a resharding was due")
	}

	p.setShardCount(2)
	if len(paused.wakeup) == 0 {
		t.Error("the paused stream was not woken")
	}
	if paused.nextRequest(1, time.Now()) == nil {
		t.Error("the paused stream has nothing to send")
	}
}
