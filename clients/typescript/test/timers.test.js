import assert from "node:assert/strict";
import { describe, it } from "node:test";
import { Failure } from "keylane";
import { collect, eventually, freeAddress, gate, quietClient, range, setUp, startRelay, work } from "./support.js";

const HOUR = 3_600_000;
const YEAR = 365 * 24 * HOUR;
const REMIND = { name: "remind", afterMs: HOUR };

/** A server whose key `k` has a distant timer of each name. */
async function withTimers(t, names, settings) {
  const setup = await setUp(t, { handover_grace: "30s", ...settings });
  const producer = setup.client.producer("q");
  t.after(() => producer.close());
  for (const name of names) producer.send("k", name, { timer: { name, afterMs: HOUR } });
  await producer.flush();
  const timers = () => collect(setup.admin.listTimers({ queue: "q" }));
  return { ...setup, producer, timers, timerNames: async () => (await timers()).map((it) => it.name).sort() };
}

describe("a timer", { concurrency: 4 }, () => {
  it("blocks nothing, and fires when it is due", async (t) => {
    const { client, producer, queue } = await withTimers(t, ["distant"]);
    producer.send("k", "plain");
    producer.send("k", "now", { timer: { afterMs: 0 } });
    producer.send("k", "soon", { timer: { name: "soon", afterMs: 50 } });
    producer.send("", "past", { timer: { at: new Date(-1) } });
    await producer.flush();
    const seen = [];
    const worker = work(t, client, (event) => seen.push(event.text()));
    await eventually(() => seen.length === 4);
    await worker.drain();
    assert.deepEqual(seen.sort(), ["now", "past", "plain", "soon"]);
    assert.equal((await queue()).timers, 1);
  });

  it("replaces the one of its name, with the time that `send` was given", async (t) => {
    const { producer, timers } = await withTimers(t, ["remind"]);
    const due = Date.now() + 10 * YEAR;
    const at = new Date(due);
    const sent = producer.send("k", 1, { timer: { name: "remind", at } });
    at.setTime(0);
    const { id } = await sent;
    assert.deepEqual(
      (await timers()).map((it) => [it.id, it.dueTime.getTime()]),
      [[id, due]],
    );
  });

  it("is refused at once if it is invalid, and spares its batch", async (t) => {
    const { producer, timerNames } = await withTimers(t, []);
    producer.send("k", "good", { timer: { name: "é".repeat(128), afterMs: HOUR } });
    for (const [key, options, message] of [
      ["k", { timer: {} }, /exactly one/],
      ["k", { timer: { afterMs: 1, at: new Date() } }, /exactly one/],
      ["k", { timer: { afterMs: -1 } }, /from 0/],
      ["k", { timer: { afterMs: NaN } }, /from 0/],
      ["k", { timer: { afterMs: 11 * YEAR } }, /from 0/],
      ["k", { timer: { at: new Date(Date.now() + 11 * YEAR) } }, /ten years/],
      ["k", { timer: { at: new Date(NaN) } }, /Invalid Date/],
      ["k", { timer: { name: "é".repeat(129), afterMs: 1 } }, /258 bytes/],
      ["k", { timer: REMIND, delayMs: 1 }, /both a timer and a delay/],
      ["", { timer: REMIND }, /needs a key/],
    ]) {
      assert.throws(() => producer.send(key, "bad", options), { code: "INVALID", message });
    }
    assert.throws(() => producer.send("k", "bad", { timer: { at: Date.now() } }), TypeError);
    await producer.flush();
    assert.deepEqual(await timerNames(), ["é".repeat(128)]);
  });
});

describe("a producer's cancelTimer", { concurrency: 4 }, () => {
  it("does not overtake its timer", async (t) => {
    const { producer, timerNames } = await withTimers(t, [], { shards: "3" });
    for (const key of "abcdef") {
      producer.send(key, 1, { timer: REMIND });
      assert.equal(await producer.cancelTimer(key, "remind"), true);
    }
    assert.equal(await producer.cancelTimer("a", "remind"), false);
    assert.deepEqual(await timerNames(), []);
  });

  it("leaves the failure of an earlier send to flush", async (t) => {
    const { admin, producer } = await withTimers(t, ["remind"]);
    await admin.banKey({ queue: "q", key: "banned" });
    producer.send("banned", 1);
    assert.equal(await producer.cancelTimer("k", "remind"), true);
    await assert.rejects(producer.flush(), { code: "KEY_BANNED" });
  });

  it("refuses bad arguments, an aborted signal and a closed producer", async (t) => {
    const { producer, timerNames } = await withTimers(t, ["a"]);
    await assert.rejects(producer.cancelTimer("", "a"), /key is empty/);
    await assert.rejects(producer.cancelTimer("k", ""), /name is empty/);
    await assert.rejects(producer.cancelTimer("k", "a".repeat(257)), /257 bytes/);
    await assert.rejects(producer.cancelTimer("k", "a", { signal: AbortSignal.abort() }), { name: "AbortError" });
    await producer.close();
    await assert.rejects(producer.cancelTimer("k", "a"), { code: "CLOSED" });
    assert.deepEqual(await timerNames(), ["a"]);
  });

  it("fails over while nothing was sent", async (t) => {
    const { server } = await withTimers(t, ["remind"]);
    const dead = await freeAddress();
    const cancelOn = (...addresses) => quietClient(addresses).producer("q").cancelTimer("k", "remind");
    await assert.rejects(cancelOn(dead), { code: "UNAVAILABLE", fateUnknown: false });
    assert.equal(await cancelOn(dead, server.address), true);
  });

  it("is not repeated if its answer is lost", async (t) => {
    const { server, timerNames } = await withTimers(t, ["remind", "other"]);
    const relay = await startRelay(t, server.address);
    // Only the cancellation itself has the timer's name in it.
    relay.onRequest = (data) => (relay.dropsResponses ||= data.includes("remind"));
    const producer = quietClient([relay.address, server.address]).producer("q");
    const rejected = assert.rejects(producer.cancelTimer("k", "remind"), { fateUnknown: true });
    await eventually(async () => (await timerNames()).length === 1);
    relay.cut();
    await rejected;
  });
});

describe("a handler's cancelTimer", { concurrency: 4 }, () => {
  it("counts only if the handler succeeds", async (t) => {
    const { client, push, queue, timerNames } = await withTimers(t, ["a", "b", "c", "d"]);
    await push(["k", "a"], ["k", "b"], ["k", "a"], ["", "d"], ["k", "c"]);
    const worker = work(t, client, (event) => {
      event.cancelTimer(event.text());
      if (event.text() === "c") throw Failure.giveUp("planned");
    });
    await eventually(() => queue().then((it) => it.pending === 1 && it.heldKeys === 1));
    await worker.drain();
    assert.deepEqual(await timerNames(), ["c", "d"]);
  });

  it("cancels a timer that came due behind its event", async (t) => {
    const { client, producer, queue, isEmpty } = await withTimers(t, []);
    producer.send("k", "paid");
    await producer.send("k", "reminder", { timer: { name: "remind", afterMs: 0 } });
    await eventually(async () => (await queue()).pending === 2);
    const seen = [];
    const worker = work(t, client, (event) => {
      seen.push(event.text());
      event.cancelTimer("remind");
    });
    await eventually(isEmpty);
    await worker.drain();
    assert.deepEqual(seen, ["paid"]);
  });

  it("does not cancel the timer that the next event sets", async (t) => {
    const { client, producer, push, queue, isEmpty } = await withTimers(t, []);
    await push(...range(50).flatMap((n) => ["cancel", "set"].map((step) => [`k${n}`, step])));
    const worker = work(t, client, (event) => {
      if (event.text() === "cancel") event.cancelTimer("remind");
      else producer.send(event.key, 0, { timer: REMIND });
    });
    await eventually(isEmpty);
    await worker.drain();
    assert.equal((await queue()).timers, 50);
  });

  it("refuses bad names, and more than an ack holds", async (t) => {
    const { client, push, isEmpty, timerNames } = await withTimers(t, ["32767", "more"]);
    await push(["k", 0]);
    const errors = [];
    const worker = work(t, client, (event) => {
      for (const name of ["", "a".repeat(257), ...range(32768).map(String), "0", "more"]) {
        try {
          event.cancelTimer(name);
        } catch (error) {
          errors.push(/empty|257 bytes|at most 32768/.exec(error.message)?.[0]);
        }
      }
    });
    await eventually(isEmpty);
    await worker.drain();
    assert.deepEqual(errors, ["empty", "257 bytes", "at most 32768"]);
    assert.deepEqual(await timerNames(), ["more"]);
  });

  it("is repeated on a new stream only until it is confirmed", async (t) => {
    const { server, producer, push, isEmpty, timerNames } = await withTimers(t, ["confirmed", "lost"]);
    const relay = await startRelay(t, server.address);
    await push(["k", "confirmed"], ["k", "lost"]);
    const [finish, seen] = [gate(), []];
    const worker = work(t, quietClient(relay.address), async (event) => {
      seen.push(event.text());
      event.cancelTimer(event.text());
      if (event.text() === "lost") await finish;
    });
    await eventually(() => seen.length === 2);
    assert.deepEqual(await timerNames(), ["lost"]);
    await producer.send("k", 0, { timer: { name: "confirmed", afterMs: HOUR } });
    const dropped = gate();
    relay.dropsRequests = true;
    relay.onRequest = (data) => data.includes("lost") && dropped.open();
    finish.open();
    await dropped;
    relay.cut();
    relay.dropsRequests = false;
    await eventually(isEmpty);
    await worker.drain();
    assert.deepEqual(seen, ["confirmed", "lost"]);
    assert.deepEqual(await timerNames(), ["confirmed"]);
  });
});
