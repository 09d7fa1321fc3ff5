// What is particular to this SDK. The conformance suite takes emit through faults.

import assert from "node:assert/strict";
import { describe, it } from "node:test";
import { setImmediate as nextTurn } from "node:timers/promises";
import { collect, eventually, gate, quietClient, range, setUp, startRelay, work } from "./support.js";

// No lease runs out while a test drops the renewals, however slow the machine is.
const PATIENT = { handover_grace: "1h", lease_timeout: "1h" };
const REMIND = { name: "remind", afterMs: 3_600_000 };

/** A server with the queues `q` and `out`. `settle` waits until all that `q` emits has arrived. */
async function withTarget(t, settings) {
  const setup = await setUp(t, { ...PATIENT, ...settings });
  const { admin, queue } = setup;
  await admin.createQueue({ queue: "out" });
  return {
    ...setup,
    settle: () => eventually(() => queue().then((it) => !it.pending && !it.outbox)),
    target: async () => (await admin.getQueue({ queue: "out" })).queue,
  };
}

describe("a handler's emit", { concurrency: 4 }, () => {
  it("takes each kind of value as it was at the call", async (t) => {
    const { client, admin, push, settle } = await withTarget(t);
    await push(["k", 0]);
    const worker = work(t, client, (event) => {
      const [bytes, object, headers] = [Buffer.from("bytes"), { a: 1 }, { h: "before" }];
      for (const value of [bytes, object, "text"]) event.emit("out", "k", value, { headers });
      bytes.fill(0);
      [object.a, headers.h] = [2, "after"];
    });
    await settle();
    await worker.drain();
    assert.deepEqual(
      (await collect(admin.peek({ queue: "out" }))).map((it) => `${it.payload} ${it.headers.h}`),
      ["bytes before", '{"a":1} before', "text before"],
    );
  });

  it("throws once the handler has ended, even if the ack still waits for a send", async (t) => {
    const { client, admin, push, settle, target } = await withTarget(t);
    await admin.createQueue({ queue: "sent" });
    await admin.banKey({ queue: "sent", key: "k", duration: { seconds: 60, nanos: 0 } });
    await push(["k", 0]);
    const [handled, producer] = [gate(), client.producer("sent")];
    const worker = work(t, client, (event) => {
      producer.send("k", 0);
      handled.open(event);
    });
    const event = await handled;
    await nextTurn();
    assert.throws(() => event.emit("out", "k", 0), { code: "CLOSED", message: /after its handler ended/ });
    assert.throws(() => event.cancelTimer("remind"), { code: "CLOSED" });
    await admin.unbanKey({ queue: "sent", key: "k" });
    await settle();
    await worker.drain();
    await producer.close();
    assert.equal((await target()).pending, 0);
  });

  it("and its cancelTimer take effect in the order of the calls", async (t) => {
    const { client, admin, push, settle, target } = await withTarget(t);
    await push(["set cancel", 0], ["cancel set", 0], ["cancel set cancel", 0]);
    const worker = work(t, client, (event) => {
      event.emit("out", event.key, "other queue", { timer: REMIND });
      event.emit("q", `beside ${event.key}`, "other key", { timer: REMIND });
      for (const step of event.key.split(" ")) {
        if (step === "set") event.emit("q", event.key, "own", { timer: REMIND });
        else event.cancelTimer("remind");
      }
    });
    await settle();
    await worker.drain();
    const keys = (await collect(admin.listTimers({ queue: "q" }))).map((it) => it.key).sort();
    assert.deepEqual(keys, ["beside cancel set", "beside cancel set cancel", "beside set cancel", "cancel set"]);
    assert.equal((await target()).timers, 3);
  });

  for (const [what, count, value, handled] of [
    ["32 MiB", 1, Buffer.alloc(1 << 20), 32],
    ["too many small events", 1000, "", 84],
  ]) {
    it(`starts no handler while ${what} are unconfirmed`, async (t) => {
      const { server, admin, push, settle, target } = await withTarget(t, { inbox_target: "1h" });
      const relay = Object.assign(await startRelay(t, server.address), { dropsMessages: false });
      const [start, total] = [gate(), handled + 2];
      let calls = 0;
      const worker = work(t, quietClient(relay.address), async (event) => {
        if (event.key !== "k") return;
        await start;
        calls++;
        for (let n = 0; n < count; n++) event.emit("out", "k", value);
      });
      // The server sends ahead only to a worker whose speed it has measured.
      await push(...range(5).map((n) => ["warm-up", n]));
      await settle();
      await push(...range(total).map((n) => ["k", n]));
      await eventually(async () => (await admin.getKey({ queue: "q", key: "k" })).key.lease?.events === total);
      relay.dropsMessages = true;
      start.open();
      await eventually(() => calls >= handled);
      // A handler that could start would do so within these turns.
      for (let turn = 0; turn < 100; turn++) await nextTurn();
      assert.equal(calls, handled);
      relay.cut();
      relay.dropsMessages = false;
      await settle();
      await worker.drain();
      assert.equal((await target()).pending, total * count);
    });
  }

  it("gets through a proxy that cuts each connection at 1 MiB", async (t) => {
    const { server, push, settle, target } = await withTarget(t);
    const relay = Object.assign(await startRelay(t, server.address), { maxBytes: 1 << 20 });
    await push(...range(400).map((n) => [`k${n % 4}`, n]));
    const worker = work(t, quietClient(relay.address), (event) => event.emit("out", event.key, Buffer.alloc(10_000)));
    await settle();
    await worker.drain();
    assert.equal((await target()).pending, 400);
    assert.ok(relay.connections >= 4);
  });
});
