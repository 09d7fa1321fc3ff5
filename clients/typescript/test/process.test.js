// What needs a process of its own: exiting, signals, and a blocked event loop.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { describe, it } from "node:test";
import { eventually, setUp } from "./support.js";

/** Runs `code` with a `client`. Its `output` grows, and `exited` resolves to its status. */
function start(t, server, code) {
  const args = ["--input-type=module", "-e", `import { Client } from "keylane"; const client = new Client(); ${code}`];
  const child = execFile(process.execPath, args, { cwd: import.meta.dirname, env: { KEYLANE_SERVER: server.address } });
  t.after(() => child.kill("SIGKILL"));
  child.output = "";
  for (const stream of [child.stdout, child.stderr]) stream.on("data", (text) => (child.output += text));
  child.exited = new Promise((resolve) => child.on("close", (code, signal) => resolve(code ?? signal)));
  return child;
}

describe("a process", { concurrency: 4 }, () => {
  it("stores an unclosed producer's events before it exits, and fails if one failed unread", async (t) => {
    const { server, admin, stored } = await setUp(t);
    assert.equal(await start(t, server, 'client.producer("q").send("k", 0)').exited, 0);
    assert.deepEqual(await stored("k"), ["0"]);
    await admin.banKey({ queue: "q", key: "k" });
    const child = start(t, server, 'client.producer("q").send("k", 1)');
    assert.equal(await child.exited, 1);
    assert.match(child.output, /an event for q failed.*banned/);
    const readsAllButOne = `
      const producer = client.producer("q");
      const sent = Array.from({ length: 3000 }, () => producer.send("k", 1));
      await producer.cancelTimer("k", "waits for the sends");
      await Promise.allSettled(sent.slice(0, -1));`;
    const reader = start(t, server, readsAllButOne);
    assert.equal(await reader.exited, 1);
    assert.match(reader.output, /nobody read that/);
    assert.equal(await start(t, server, `${readsAllButOne} await Promise.allSettled(sent);`).exited, 0);
  });

  it("fails, and says why, if it exits before its events are confirmed", async (t) => {
    const { server } = await setUp(t);
    const child = start(t, server, 'client.producer("q").send("k", 0); process.exit(0)');
    assert.equal(await child.exited, 1);
    assert.match(child.output, /unconfirmed events for q/);
    assert.equal(await start(t, server, 'await client.producer("q").send("k", 0); process.exit(0)').exited, 0);
  });

  it("drains at the first SIGTERM, and cancels at the second", async (t) => {
    const { server, admin, push, queue } = await setUp(t, { handover_grace: "30s" });
    await push(["k", 0]);
    const handler = '(event) => new Promise((resolve) => { event.signal.onabort = resolve; console.log("started"); })';
    const child = start(t, server, `await client.worker("q").run(${handler}); console.log("stopped")`);
    await eventually(() => child.output);
    child.kill();
    await eventually(
      async () => (await admin.listWorkers({ queue: "q" }).next()).value.status === "WORKER_STATUS_DRAINING",
    );
    child.kill();
    assert.equal(await child.exited, 0);
    assert.match(child.output, /^started\n.*signal again to cancel them\nstopped\n$/);
    assert.equal((await queue()).pending, 1);
  });

  it("keeps a lease when a handler blocks the event loop for longer than the grace", async (t) => {
    const { server, push, isEmpty } = await setUp(t, { handover_grace: "3s" });
    await push(["k", 0]);
    const handler = `async ({ signal }) => {
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 3500);
      await new Promise((resolve) => setTimeout(resolve, 50));
      console.log("aborted:", signal.aborted);
    }`;
    const child = start(t, server, `await client.worker("q").run(${handler})`);
    assert.equal(await eventually(() => child.output), "aborted: false\n");
    await eventually(isEmpty);
  });
});
