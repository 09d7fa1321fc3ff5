import assert from "node:assert/strict";
import { once } from "node:events";
import { describe, it } from "node:test";
import { setImmediate as nextTurn } from "node:timers/promises";
import { Failure } from "keylane";
import { collect, eventually, gate, quietClient, range, setUp, startRelay, startServer, work } from "./support.js";

// Long enough that a loaded machine loses no lease.
const PATIENT = { handover_grace: "30s" };

describe("a worker", { concurrency: 4 }, () => {
  for (const shards of ["1", "3"]) {
    it(`handles each key in order, one event at a time, with its state, on ${shards} shards`, async (t) => {
      const { client, admin, push, isEmpty } = await setUp(t, { shards, ...PATIENT });
      const keys = ["\ufeffbom", "顧客", ...range(18).map(String)];
      const [running, problems] = [new Set(), []];
      let [most, count] = [0, 0];
      const handle = async (event) => {
        if (running.has(event.key) || Number(event.state) !== event.json()) problems.push(event);
        most = Math.max(most, running.add(event.key).size);
        await nextTurn();
        event.setState(event.json() + 1);
        running.delete(event.key);
        count++;
      };
      const worker = work(t, client, handle, { concurrency: 4 });
      await push(...range(50).flatMap((n) => keys.map((key) => [key, n])));
      await eventually(isEmpty);
      await worker.drain();
      assert.deepEqual({ problems, most, count }, { problems: [], most: 4, count: 1000 });
      assert.equal(String((await admin.getKey({ queue: "q", key: keys[0] })).key.state), "50");
    });
  }

  it("retries, postpones and gives up as the handler says, and discards the state that it set", async (t) => {
    const { client, admin, push, isEmpty } = await setUp(t, { on_exhausted: "skip", ...PATIENT });
    await push(["k", "a"], ["k", "b"]);
    const plan = [
      new Error("boom"),
      null,
      new Failure("soon", { retryInMs: 1 }),
      Failure.postpone(1),
      Failure.giveUp("no"),
    ];
    const seen = [];
    const worker = work(t, client, (event) => {
      seen.push(`${event.text()} ${event.attempt} ${event.redelivered} [${event.state}]`);
      event.setState("changed");
      if (plan.length) throw plan.shift();
    });
    await eventually(isEmpty);
    await worker.drain();
    assert.deepEqual(seen, [
      "a 1 false []",
      "a 2 true []",
      "a 3 true []",
      "a 4 true []",
      "a 4 true []",
      "b 1 false []",
    ]);
    assert.deepEqual(
      (await collect(admin.listDeadLetters({ queue: "q" }))).map((it) => it.reason),
      ["no"],
    );
    assert.equal(client.warnings.filter((it) => it.includes("the handler of q failed")).length, 2);
  });

  it("discards the state of a failed event whose handler changed it in place", async (t) => {
    const { client, admin, push, isEmpty } = await setUp(t, { on_exhausted: "skip", ...PATIENT });
    await push(...range(40).map((n) => ["k", n]));
    const worker = work(t, client, (event) => {
      const count = event.state.length ? event.state : Buffer.of(0);
      count[0]++;
      event.setState(count);
      if (event.json() % 4 === 3) throw Failure.giveUp("no");
    });
    await eventually(isEmpty);
    await worker.drain();
    assert.equal((await admin.getKey({ queue: "q", key: "k" })).key.state[0], 30);
  });

  it("runs events without a key at the same time, and waits for its queue", async (t) => {
    const client = quietClient((await startServer(t)).address);
    const both = gate();
    let started = 0;
    const worker = work(t, client, () => (++started === 2 ? both.open() : both));
    await eventually(() => client.warnings.length);
    const producer = client.producer("q");
    for (const n of range(2)) producer.send("", n);
    await producer.close();
    await both;
    await worker.drain();
    assert.equal((await client.admin().getQueue({ queue: "q" })).queue.pending, 0);
  });

  it("renews a lease for longer than its timeout", async (t) => {
    const { client, admin, push, isEmpty } = await setUp(t, { lease_timeout: "3s" });
    await push(["k", 0]);
    const [finish, events] = [gate(), []];
    const worker = work(t, client, (event) => events.push(event) && finish);
    await eventually(async () => (await admin.getKey({ queue: "q", key: "k" })).key.lease?.age.seconds >= 4);
    finish.open();
    await worker.drain();
    assert.equal(events.length, 1);
    assert.ok(await isEmpty());
  });

  it("drains: running handlers finish, and other events move at once without an attempt", async (t) => {
    const { client, push, isEmpty } = await setUp(t, PATIENT);
    await push(...range(5).map((n) => [`k${n}`, n]));
    const [finish, first, second] = [gate(), [], []];
    const worker = work(t, client, (event) => first.push(event) && finish, { concurrency: 1 });
    await eventually(() => first.length);
    const drained = worker.drain();
    const other = work(t, client, (event) => second.push([event.attempt, event.redelivered]));
    await eventually(() => second.length === 4);
    finish.open();
    await Promise.all([drained, other.drain()]);
    assert.deepEqual(second, Array(4).fill([1, false]));
    assert.equal(first.length, 1);
    assert.ok(await isEmpty());
  });

  it("aborts its handlers when it is cancelled, and uses no attempt", async (t) => {
    const { client, admin, push } = await setUp(t, PATIENT);
    await push(["k", 0]);
    const started = gate();
    const worker = work(t, client, (event) => {
      started.open();
      return once(event.signal, "abort");
    });
    await started;
    await worker.cancel();
    assert.deepEqual(
      (await collect(admin.peek({ queue: "q" }))).map((it) => it.attempt),
      [1],
    );
  });

  it("returns a cancelled event whose handler watched another signal", async (t) => {
    const { client, admin, push } = await setUp(t, PATIENT);
    await push(["returns", 0], ["throws", 0]);
    const cancel = new AbortController();
    let started = 0;
    const handle = async (event) => {
      const cancelled = once(cancel.signal, "abort");
      if (++started === 2) cancel.abort();
      await cancelled;
      if (event.key === "throws") cancel.signal.throwIfAborted();
    };
    await client.worker("q").run(handle, { cancelSignal: cancel.signal });
    assert.deepEqual(
      (await collect(admin.peek({ queue: "q" }))).map((it) => it.attempt),
      [1, 1],
    );
  });

  it("stops when an operator drains it", async (t) => {
    const { client, admin, queue } = await setUp(t);
    const worker = work(t, client, () => {}, { name: "w" });
    await eventually(async () => (await queue()).workers);
    await admin.drainWorker({ queue: "q", worker: "w" });
    await worker.done;
    await eventually(async () => !(await queue()).workers);
  });

  it("acks only once the handler's sends are stored, and fails the event if one fails unread", async (t) => {
    const { client, admin, push, isEmpty } = await setUp(t, PATIENT);
    await admin.createQueue({ queue: "out" });
    await admin.banKey({ queue: "out", key: "banned" });
    await push(["reads", 0], ["drops", 0]);
    const producer = client.producer("out");
    const worker = work(t, client, async (event) => {
      const sent = producer.send("banned", event.key);
      if (event.key === "reads") await sent.catch(() => {});
    });
    const key = async (key) => (await admin.getKey({ queue: "q", key })).key;
    assert.match(await eventually(async () => (await key("drops")).lastFailure), /a send of the handler failed/);
    await eventually(async () => !(await key("reads")).pending);
    await admin.unbanKey({ queue: "out", key: "banned" });
    await eventually(isEmpty);
    assert.deepEqual(
      (await collect(admin.peek({ queue: "out" }))).map((it) => String(it.payload)),
      ["drops"],
    );
    await worker.drain();
    await assert.rejects(producer.close(), { code: "KEY_BANNED" });
  });

  it("fails the event if a send fails after the handler has stopped waiting for it", async (t) => {
    const { client, admin, push, queue } = await setUp(t, { max_attempts: "1", ...PATIENT });
    await admin.createQueue({ queue: "out" });
    await admin.banKey({ queue: "out", key: "banned" });
    await push(["k", 0]);
    const producer = client.producer("out");
    const handled = gate();
    const worker = work(t, client, async () => {
      await Promise.race([producer.send("banned", 0), nextTurn()]);
      handled.open();
    });
    await handled;
    await worker.drain();
    await assert.rejects(producer.close(), { code: "KEY_BANNED" });
    assert.equal((await queue()).heldKeys, 1);
  });

  for (const fault of ["a broken stream", "a restart"]) {
    it(`keeps its lease through ${fault}`, async (t) => {
      const { server, client, push, isEmpty } = await setUp(t, PATIENT);
      const relay = await startRelay(t, server.address);
      await push(["k", 0], ["k", 1]);
      const [finish, seen] = [gate(), []];
      const handle = async (event) => {
        seen.push(`start ${event.key} ${event.text()} ${event.attempt}`);
        if (event.key === "k") await finish;
        if (event.signal.aborted) seen.push("aborted");
      };
      const first = work(t, quietClient(relay.address), handle);
      await eventually(() => seen.length);
      await (fault === "a restart" ? server.restart() : relay.cut());
      const second = work(t, client, handle);
      await push(["other", 0]);
      await eventually(() => seen.length > 1 && relay.connections > 1);
      finish.open();
      await eventually(isEmpty);
      await Promise.all([first.drain(), second.drain()]);
      assert.deepEqual(seen, ["start k 0 1", "start other 0 1", "start k 1 1"]);
    });
  }

  it("signals a handler that is cut off before another worker gets its key", async (t) => {
    const { server, client, push, isEmpty } = await setUp(t, { handover_grace: "3s" });
    const relay = await startRelay(t, server.address);
    await push(["k", 0]);
    const events = [];
    const isolated = quietClient(relay.address);
    const first = work(t, isolated, (event) => events.push(event) && once(event.signal, "abort"));
    await eventually(() => events.length);
    relay.dropsRequests = relay.dropsResponses = true;
    let wasSignalled;
    const second = work(t, client, () => (wasSignalled ??= events[0].signal.aborted));
    await eventually(isEmpty);
    assert.equal(wasSignalled, true);
    assert.ok(isolated.warnings.some((it) => it.includes('lost the lease of key "k"')));
    relay.dropsRequests = relay.dropsResponses = false;
    relay.cut();
    await Promise.all([first.drain(), second.drain()]);
  });

  it("does not run a key again while a handler that lost it still runs", async (t) => {
    const { client, admin, push, isEmpty } = await setUp(t, { handover_grace: "1s" });
    await push(["k", 0]);
    const [finish, events] = [gate(), []];
    const worker = work(t, client, (event) => events.push(event) && finish, { name: "w" });
    await eventually(() => events.length);
    await admin.evictWorker({ queue: "q", worker: "w" });
    await eventually(() => events[0].signal.aborted);
    await push(["other", 0]);
    await eventually(() => events.length > 1);
    assert.deepEqual(
      events.map((it) => it.key),
      ["k", "other"],
    );
    finish.open();
    await eventually(isEmpty);
    assert.ok(events.findLast((it) => it.key === "k").token > events[0].token);
    await worker.drain();
  });

  it("rejects if its last acks cannot be confirmed", async (t) => {
    const { server, client, push } = await setUp(t, { handover: "on-disconnect" });
    const relay = await startRelay(t, server.address);
    await push(["k", 0]);
    const [started, finish] = [gate(), gate()];
    const worker = work(t, quietClient(relay.address), () => started.open() ?? finish);
    await started;
    relay.dropsRequests = true;
    const drained = worker.drain();
    finish.open();
    await eventually(() => relay.dropped);
    relay.cut();
    await assert.rejects(drained, /the last acks were not confirmed/);
    assert.equal((await client.admin().getQueue({ queue: "q" })).queue.pending, 1);
  });
});
