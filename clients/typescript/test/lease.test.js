import assert from "node:assert/strict";
import { it } from "node:test";
import { Lease } from "../dist/worker/lease.js";

it("an ack that emits is kept until its own event is confirmed, also if ids fall in the lease", () => {
  const lease = new Lease("k", 1, 1000, Buffer.alloc(0), { size: 0 });
  const events = [8, 9, 3].map((id) => ({ id }));
  const report = () => {
    const request = { acks: [], nacks: [], releases: [] };
    lease.report(request, Infinity);
    return request.acks.map((ack) => [ack.throughId, ...ack.emit]);
  };
  lease.events.push(...events);
  for (const { id } of events) {
    lease.ack({ stateToAck: lease.state, emitsToAck: { size: 1, events: [`of ${id}`] } });
    report();
  }
  const resentAfter = (confirmed) => {
    lease.confirmAcks(confirmed);
    lease.resetForNewStream();
    return report();
  };
  assert.deepEqual(resentAfter(events[0]), [
    [9, "of 9"],
    [3, "of 3"],
  ]);
  assert.deepEqual(resentAfter(events[1]), [[3, "of 3"]]);
});
