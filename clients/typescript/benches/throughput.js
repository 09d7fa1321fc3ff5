// Measures how fast one process pushes events one by one and then handles them, and then does both at once.
// It starts its own server, from $KEYLANE_BINARY or the PATH. Use an optimized build. On a busy machine, compare the
// processor time for each event, which varies less than the rate.

import assert from "node:assert/strict";
import { parseArgs } from "node:util";
import { Client } from "keylane";
import { TestServer } from "keylane/testing";

const defaults = { events: 1_000_000, keys: 1000, size: 128, shards: 1 };
const options = Object.fromEntries(Object.keys(defaults).map((name) => [name, { type: "string" }]));
const given = Object.entries(parseArgs({ options }).values).map(([name, value]) => [name, Number(value)]);
const { events, keys, size, shards } = { ...defaults, ...Object.fromEntries(given) };

const server = await TestServer.start();
const client = new Client(server.address);
await client.admin().createQueue({ queue: "bench", settings: { shards: String(shards) } });

async function push() {
  const producer = client.producer("bench");
  const payload = Buffer.alloc(size);
  for (let n = 0; n < events; n++) {
    payload.writeUInt32BE(n);
    await producer.send(`key-${n % keys}`, payload).buffered;
  }
  await producer.close();
}

/** Checks that each key's events are handled once each, and in order. */
async function handle() {
  const expected = Uint32Array.from({ length: keys }, (_, key) => key);
  const stop = new AbortController();
  let [handled, misplaced] = [0, 0];
  const handler = async (event) => {
    const n = event.payload.readUInt32BE();
    if (n !== expected[n % keys]) misplaced++;
    expected[n % keys] += keys;
    if (++handled === events) stop.abort();
  };
  await client.worker("bench").run(handler, { signal: stop.signal });
  assert.equal(misplaced, 0);
}

async function measure(name, step, pending) {
  const [start, cpuStart] = [performance.now(), process.cpuUsage()];
  await step();
  const rate = Math.round(events / ((performance.now() - start) / 1000));
  const { user, system } = process.cpuUsage(cpuStart);
  assert.equal((await client.admin().getQueue({ queue: "bench" })).queue.pending, pending);
  console.log(
    `${name.padEnd(6)} ${rate.toLocaleString("en").padStart(9)} events/s ${((user + system) / events).toFixed(1)} us of CPU each`,
  );
}

try {
  await measure("push", push, events);
  await measure("handle", handle, 0);
  await measure("both", () => Promise.all([push(), handle()]), 0);
} finally {
  await server.close();
}
