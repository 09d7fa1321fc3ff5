import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { describe, it } from "node:test";
import { setImmediate as nextTurn } from "node:timers/promises";
import { collect, eventually, freeAddress, quietClient, range, setUp, startRelay, startServer } from "./support.js";

const texts = (count) => range(count).map(String);

describe("a producer", { concurrency: 4 }, () => {
  it("stores every field, and each kind of value as it was at the call", async (t) => {
    const { client, admin, stored } = await setUp(t);
    const producer = client.producer("q");
    const bytes = Buffer.from("bytes");
    const options = { type: "paid", headers: { größe: "🙂" }, dedupId: "d" };
    const first = producer.send("k", bytes, options);
    bytes.fill(0);
    for (const value of ["text", { a: 1 }, 7, Uint8Array.of(65).buffer, Uint16Array.of(0x4242)])
      producer.send("k", value);
    assert.deepEqual(await producer.send("k", "again", options), { id: (await first).id, duplicate: true });
    await producer.send("later", "", { delayMs: 3_600_000 });
    await producer.close();

    assert.deepEqual(await stored("k"), ["bytes", "text", '{"a":1}', "7", "A", "BB"]);
    const [{ id, type, headers, dedupId }] = await collect(admin.peek({ queue: "q", key: "k" }));
    assert.deepEqual({ id, type, headers, dedupId }, { id: (await first).id, ...options });
    assert.equal((await admin.getKey({ queue: "q", key: "later" })).key.status, "KEY_STATUS_DELAYED");
    assert.throws(() => producer.send("k", ""), { code: "CLOSED" });
  });

  it("refuses a bad event at once, and stores its neighbours", async (t) => {
    const { client, stored } = await setUp(t);
    const producer = client.producer("q");
    const tooMany = Object.fromEntries(range(65).map((n) => [n, ""]));
    producer.send("k", 0);
    for (const [args, message] of [
      [["é".repeat(513), ""], /the key is 1026 bytes/],
      [["\ud800", ""], /lone surrogate/],
      [[7, ""], /the key must be a string/],
      [["k", Buffer.alloc((1 << 20) + 1)], /the payload is 1048577 bytes/],
      [["k", undefined], /the payload must be/],
      [["k", "", { type: "x".repeat(257) }], /the type/],
      [["k", "", { dedupId: "x".repeat(257) }], /the dedupId/],
      [["k", "", { headers: tooMany }], /number of headers/],
      [["k", "", { headers: { a: "x".repeat(1 << 14) } }], /total size/],
      [["k", "", { headers: { a: 1 } }], /must be a string/],
      [["k", "", { delayMs: -1 }], /the delay/],
      [["k", "", { delayMs: NaN }], /the delay/],
    ]) {
      assert.throws(() => producer.send(...args), message);
    }
    producer.send("k", 1);
    producer.send("é".repeat(512), Buffer.alloc(1 << 20));
    await producer.close();
    assert.deepEqual(await stored("k"), ["0", "1"]);
  });

  it("stores events once when their responses are lost", async (t) => {
    const { server, stored } = await setUp(t);
    const relay = await startRelay(t, server.address);
    const producer = quietClient(relay.address).producer("q");
    await producer.send("k", 0);
    relay.dropsResponses = true;
    const sent = range(99).map((n) => producer.send("k", n + 1));
    await eventually(async () => (await stored("k")).length === 100 || relay.connections > 1);
    relay.dropsResponses = false;
    relay.cut();
    assert.ok((await Promise.all(sent)).every((receipt) => receipt.id && !receipt.duplicate));
    await producer.close();
    assert.deepEqual(await stored("k"), texts(100));
  });

  it("gets through a proxy that cuts each connection at 1 MiB", async (t) => {
    const { server, queue } = await setUp(t);
    const relay = Object.assign(await startRelay(t, server.address), { maxBytes: 1 << 20 });
    const producer = quietClient(relay.address).producer("q");
    for (const n of range(400)) producer.send(`k${n}`, Buffer.alloc(10_000));
    await producer.close();
    assert.equal((await queue()).pending, 400);
    assert.ok(relay.connections >= 4);
  });

  it("fails only the event that cannot pass a proxy, and names the limit", async (t) => {
    const { server, stored } = await setUp(t);
    const relay = Object.assign(await startRelay(t, server.address), { maxBytes: 600_000 });
    const producer = quietClient(relay.address).producer("q");
    const outcomes = await Promise.allSettled([
      producer.send("other", "before"),
      producer.send("k", Buffer.alloc(700_000)),
      producer.send("k", "behind"),
      producer.send("other", "after"),
    ]);
    assert.deepEqual(
      outcomes.map((outcome) => outcome.reason?.code),
      [undefined, "INVALID", "BEHIND_REFUSED", undefined],
    );
    assert.match(outcomes[1].reason.message, /client_max_body_size/);
    assert.deepEqual(await stored("other"), ["before", "after"]);
  });

  it("keeps a full key in order, holds its sender back, and lets other keys pass", async (t) => {
    const { client, admin, stored } = await setUp(t, { max_pending_per_key: "5" });
    const producer = client.producer("q", { bufferBytes: 20_000 });
    let accepted = 0;
    const sending = (async () => {
      for (; accepted < 200; accepted++) await producer.send("full", accepted).buffered;
    })();
    await eventually(() => accepted >= 24);
    for (const n of range(100)) await producer.send(`other${n}`, n).buffered;
    await producer.send("last", "");
    assert.ok(accepted <= 30, `${accepted} events were accepted`);

    await admin.updateQueue({ queue: "q", settings: { max_pending_per_key: "default" } });
    await sending;
    await producer.close();
    assert.deepEqual(await stored("full"), texts(200));
  });

  it("fails a banned key's events, and reports each failure in one flush", async (t) => {
    const { client, admin, stored } = await setUp(t);
    await admin.banKey({ queue: "q", key: "banned" });
    const producer = client.producer("q");
    const [first, second] = [producer.send("banned", 0), producer.send("banned", 1)];
    await assert.rejects(first, { code: "KEY_BANNED", fateUnknown: false });
    await assert.rejects(second, { fateUnknown: false });
    await assert.rejects(producer.flush(), { code: "KEY_BANNED" });
    await producer.flush();

    producer.send("banned", 2);
    await assert.rejects(producer.flush(), { code: "KEY_BANNED" });
    await admin.unbanKey({ queue: "q", key: "banned" });
    producer.send("banned", 3);
    await producer.close();
    assert.deepEqual(await stored("banned"), ["3"]);
  });

  it("fails to close after the failure of a send whose caller stopped waiting", async (t) => {
    const { client, admin } = await setUp(t);
    await admin.banKey({ queue: "q", key: "banned" });
    const producer = client.producer("q");
    assert.equal(await Promise.race([producer.send("banned", 0), Promise.resolve("gave up")]), "gave up");
    await producer.send("other", 0);
    await assert.rejects(producer.close(), { code: "KEY_BANNED" });
  });

  it("fails to flush if one of thousands of failures was never read", async (t) => {
    const { client, admin } = await setUp(t);
    await admin.banKey({ queue: "q", key: "banned" });
    const producer = client.producer("q");
    const sent = range(3000).map((n) => producer.send("banned", n));
    await producer.cancelTimer("k", "waits for the sends");
    await Promise.allSettled(sent.slice(0, -1));
    await assert.rejects(producer.flush(), { code: "KEY_BANNED" });
    await producer.close();
  });

  it("knows that an event was not stored if it was never sent", async () => {
    const client = quietClient(await freeAddress());
    const producer = client.producer("q", { deliveryTimeoutMs: 200 });
    await assert.rejects(producer.send("k", 0), { code: "TIMED_OUT", fateUnknown: false });
    await assert.rejects(producer.close(), { code: "TIMED_OUT" });
  });

  it("fails an unanswered event with an unknown fate, and goes on afterwards", async (t) => {
    const { server, stored } = await setUp(t);
    const relay = await startRelay(t, server.address);
    const producer = quietClient(relay.address).producer("q", { deliveryTimeoutMs: 1000 });
    const isStored = (value) => producer.send("k", value, { dedupId: value }).then(Boolean, () => false);
    let lost;
    // Under load, the stream may have closed as idle before the event is sent on it.
    await eventually(async () => {
      relay.dropsRequests = false;
      await eventually(() => isStored("before"));
      [relay.dropsRequests, relay.dropped] = [true, 0];
      const sent = producer.send("k", "lost".repeat(1000));
      sent.catch((error) => (lost = error));
      await eventually(() => relay.dropped > 4000 || lost);
      relay.cut();
      return (await sent.catch((error) => error)).fateUnknown;
    });
    assert.equal(lost.code, "TIMED_OUT");
    relay.dropsRequests = false;
    relay.cut();
    await eventually(() => isStored("after"));
    await assert.rejects(producer.close(), { code: "TIMED_OUT" });
    assert.deepEqual(await stored("k"), ["before", "after"]);
  });

  it("fails the events that are left when close is aborted", async () => {
    const producer = quietClient(await freeAddress()).producer("q");
    const sent = producer.send("k", 0);
    await assert.rejects(producer.close({ signal: AbortSignal.timeout(10) }), { name: "TimeoutError" });
    await assert.rejects(sent, { code: "CLOSED", fateUnknown: false });
  });

  it("reports a missing queue that may not be created", async (t) => {
    const server = await startServer(t, { args: ["--create-on-push", "false"] });
    const producer = quietClient(server.address).producer("q");
    await assert.rejects(producer.send("k", 0), { code: "QUEUE_NOT_FOUND", fateUnknown: false });
    await assert.rejects(producer.close(), { code: "QUEUE_NOT_FOUND" });
  });

  it("routes keys as the server does, and outlives its queue", async (t) => {
    const { client, admin, queue, stored } = await setUp(t, { shards: "3" });
    const cases = JSON.parse(readFileSync(new URL("../../../tests/routing.json", import.meta.url))).filter(
      (it) => it.key,
    );
    const producer = client.producer("q");
    for (const n of range(10)) for (const { key } of cases) producer.send(key, n);
    for (const { key, shards } of cases) assert.equal((await producer.send(key, 10)).id % 3, shards[3], key);
    assert.deepEqual(await stored(cases[0].key), texts(11));

    await admin.deleteQueue({ queue: "q" });
    await admin.createQueue({ queue: "q", settings: { shards: "2" } });
    for (const n of range(10)) {
      for (const { key } of cases) producer.send(key, n);
      // Several batches are then in flight when the server refuses the first.
      await nextTurn();
    }
    await producer.close();
    assert.equal((await queue()).pending, cases.length * 10);
    assert.deepEqual(await stored(cases[0].key), texts(10));
  });
});
