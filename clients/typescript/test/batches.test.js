// The conformance suite has the rules for batches. These tests cover what is particular to this SDK.

import assert from "node:assert/strict";
import { once } from "node:events";
import { it } from "node:test";
import { eventually, setUp } from "./support.js";

it("a batch that loses one key acks nothing, and uses no attempt", async (t) => {
  const { client, admin, push, isEmpty } = await setUp(t, { handover_grace: "30s" });
  await push(["kept", 0], ["kept", 1], ["purged", 0]);
  const [stop, batches] = [new AbortController(), []];
  t.after(() => stop.abort());
  const handle = async (events) => {
    batches.push([...events]);
    // The array is the handler's own.
    const kept = events.splice(0).find(({ key }) => key === "kept");
    if (batches.length === 1) await once(kept.signal, "abort");
  };
  const running = client.worker("q").runBatches(10, handle, { cancelSignal: stop.signal });
  assert.equal((await eventually(() => batches[0])).length, 3);
  await admin.purgeKey({ queue: "q", key: "purged" });
  await eventually(isEmpty);
  stop.abort();
  await running;
  const again = batches.slice(1).flat();
  assert.deepEqual(
    again.map((event) => `${event.key} ${event.text()} ${event.attempt} ${event.redelivered}`),
    ["kept 0 1 true", "kept 1 1 true"],
  );
});
