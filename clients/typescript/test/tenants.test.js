import assert from "node:assert/strict";
import { describe, it } from "node:test";
import { Failure, KeyStatus, Limit, TenantOrder } from "keylane";
import { collect, eventually, setUp, work } from "./support.js";

describe("a postponement", { concurrency: 4 }, () => {
  for (const [scope, sibling, stranger] of [
    ["key"],
    ["tenant", Limit.TENANT_THROTTLED],
    ["queue", Limit.QUEUE_THROTTLED, Limit.QUEUE_THROTTLED],
  ]) {
    it(`holds up the scope "${scope}", and uses no attempt`, async (t) => {
      const { client, admin, push, queue } = await setUp(t);
      const lookUp = async (key) => (await admin.getKey({ queue: "q", key })).key;
      const reaches = (key, limit) =>
        eventually(() => lookUp(key).then((it) => (limit ? it.limit === limit : !it.pending)));
      await push(["{a}first", 1]);
      const worker = work(t, client, (event) => {
        if (event.key === "{a}first") throw Failure.postpone(3_600_000, { scope });
      });
      await eventually(async () => (await lookUp("{a}first")).wait?.seconds > 3000);
      await push(["{a}second", 1], ["{b}first", 1]);
      await reaches("{a}second", sibling);
      await reaches("{b}first", stranger);
      await worker.drain();
      assert.equal((await lookUp("{a}first")).failures, 0);
      assert.equal((await queue()).counters.throttles, scope === "key" ? 0 : 1);
    });
  }

  it("refuses an unknown scope", () => {
    assert.throws(() => Failure.postpone(1, { scope: "shard" }), { code: "INVALID" });
  });
});

describe("the admin client", { concurrency: 4 }, () => {
  it("lists, ranks, updates, pauses and resumes tenants", async (t) => {
    const { client, admin, push, queue, isEmpty } = await setUp(t);
    const names = async (request) =>
      (await collect(admin.listTenants({ queue: "q", ...request }))).map((it) => it.name);
    const a = { queue: "q", tenant: "a" };
    await push(["{a}k", 1], ["{a}k", 2], ["{b}k", 1], ["plain", 1]);
    assert.deepEqual((await names({ pageSize: 2 })).sort(), ["a", "b", "plain"]);
    assert.deepEqual(await names({ order: TenantOrder.BACKLOG, pageSize: 1 }), ["a"]);
    assert.deepEqual((await admin.updateTenant({ ...a, settings: { weight: "3" } })).tenant.overridden, ["weight"]);
    await admin.pauseTenant(a);
    const worker = work(t, client, () => {});
    await eventually(async () => (await queue()).pending === 2);
    const { tenant } = await admin.getTenant(a);
    assert.deepEqual([tenant.settings.weight, tenant.paused, tenant.pending], ["3", true, 2]);
    const [key] = await collect(admin.listKeys({ queue: "q", status: KeyStatus.LIMITED }));
    assert.deepEqual([key.tenant, key.limit], ["a", Limit.TENANT_PAUSED]);
    await admin.resumeTenant(a);
    await eventually(isEmpty);
    await worker.drain();
  });

  it("creates, lists and deletes schedules", async (t) => {
    const { admin, stored } = await setUp(t);
    const schedule = { name: "tick", cron: "* * * * * *", key: "clock", payload: Buffer.from("now") };
    assert.ok((await admin.createSchedule({ queue: "q", schedule })).schedule.nextTime instanceof Date);
    assert.equal(await eventually(async () => (await stored("clock"))[0]), "now");
    assert.deepEqual(
      (await collect(admin.listSchedules({ queue: "q" }))).map((it) => it.name),
      ["tick"],
    );
    for (const deleted of [true, false])
      assert.deepEqual(await admin.deleteSchedule({ queue: "q", name: "tick" }), { deleted });
  });
});
