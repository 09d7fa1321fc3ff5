// Mistakes that JavaScript does not catch, and that would otherwise lose or misplace events.

import assert from "node:assert/strict";
import { describe, it } from "node:test";
import { Client, Failure } from "keylane";
import { eventually, setUp, work } from "./support.js";

describe("a mistake", { concurrency: 4 }, () => {
  it("in the name of an option or a field is refused", async (t) => {
    const { client, admin, queue } = await setUp(t);
    const producer = client.producer("q");
    assert.throws(() => producer.send("k", 1, { delay: 5000 }), /cannot have delay: use .*delayMs/);
    assert.throws(() => producer.send("k", 1, { timer: { id: "remind", afterMs: 1 } }), /cannot have id/);
    assert.throws(() => client.producer("q", { ack: "all" }), /cannot have ack/);
    assert.throws(() => client.worker("q", { signal: AbortSignal.abort() }), /cannot have signal/);
    assert.throws(() => new Client("127.0.0.1:1", { ssl: {} }), /cannot have ssl/);
    assert.throws(() => new Client({ token: "secret" }), /addresses come before the options/);
    assert.throws(() => admin.getQueue("q"), /must be an object with queue/);
    assert.throws(() => admin.listDeadLetters({ queue: "q", keyName: "k" }), /cannot have keyName/);
    await producer.close();
    assert.equal((await queue()).pending, 0);
  });

  it("of returning an error instead of throwing it fails the event", async (t) => {
    const { client, admin, push } = await setUp(t, { handover_grace: "30s" });
    await push(["k", 0]);
    const results = [new Error("first"), Failure.giveUp("second")];
    work(t, client, async () => results.shift());
    await eventually(async () => (await admin.getKey({ queue: "q", key: "k" })).key.lastFailure === "second");
  });

  it("in a handler or a batch size is refused before any event is taken", async () => {
    const worker = new Client("127.0.0.1:1").worker("q", { maxInbox: 10 });
    await assert.rejects(
      worker.run(function* () {}),
      /plain or async function/,
    );
    await assert.rejects(worker.runBatches(11, console.log), /maxEvents is 11/);
    await assert.rejects(worker.runPerKey(console.log), /plain or async function/);
  });
});
