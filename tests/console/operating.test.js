// What an operator does with the console.

import assert from "node:assert/strict";
import { test } from "node:test";

import { card, confirm, drawn, follow, press, see, setUp, signIn, visit } from "./fixture.js";
import { base64, eventually } from "./server.js";

const queue = "orders";

test("an operator finds a held key, reads why, repairs it and sees it drain in order", async (t) => {
  const { server, page } = await setUp(t, { tokens: { ada: ["--admin", "ord*"] } });
  await server.call("CreateQueue", { queue, settings: { max_attempts: "1", hold_retry: "off" } });
  await server.call("CreateQueue", { queue: "ordinary" });
  await server.push(queue, ...["total=4x", "paid", "shipped"].map((payload) => ({ key: "acme", payload })));
  const handler = 'text=$(cat); [ "$text" != total=4x ] || { echo "4x is not a number" >&2; exit 1; }; echo "$text"';
  const handled = server.run("work", queue, "--stderr-in-reason", "--", "sh", "-c", handler);
  await eventually("the key to be held", async () => (await server.queue(queue)).heldKeys);

  await visit(page, server.url);
  await signIn(page, server.tokens.ada);
  await see(page, "ordinary");
  await follow(page, "Need attention");
  await page.getByText("ordinary").waitFor({ state: "detached" });
  await follow(page, queue);
  await follow(card(page, "Held keys"), "acme");
  await see(card(page, "Key"), "has failed 1 time, and is not tried again until an operator acts");
  await see(card(page, "Key"), "4x is not a number");
  assert.deepEqual(await card(page, "Lane").locator("code").allTextContents(), ["total=4x", "paid", "shipped"]);

  await press(page, "Replace payload…");
  assert.equal(await page.getByRole("textbox", { name: "Payload" }).inputValue(), "total=4x");
  await page.getByRole("textbox", { name: "Payload" }).fill("total=42 €");
  await confirm(page, "Replace and resume", "Replaced the payload");
  await see(card(page, "Key"), "It has no unfinished events");
  for (const payload of ["total=42 €", "paid", "shipped"]) assert.equal((await handled.next()).value, payload);
  await see(card(page, "History").getByRole("row", { name: "replace-event" }), "ada at 127.0.0.1");
});

test("what destroys data happens only once it is confirmed, and every action is in the history", async (t) => {
  const { server, page } = await setUp(t);
  await server.push(queue, ...["1st", "2nd", "3rd", "4th"].map((payload) => ({ key: "acme", payload })));
  await server.push(queue, { key: "birch" }, { key: "birch", deadReason: "malformed" });
  /**
   * @param {import("playwright-core").Locator} within
   * @param {string} name
   */
  async function openTwice(within, name) {
    const before = await server.actions(queue);
    await press(within, name);
    await press(page.getByRole("dialog"), "Cancel");
    await press(within, name);
    assert.deepEqual(await server.actions(queue), before);
  }

  await visit(page, server.url, { queue, key: "acme" });
  await openTwice(card(page, "Key"), "Skip…");
  await confirm(page, "Skip event", "Skipped event");
  await follow(page, "Dead letters");
  await press(page.getByRole("row", { name: "acme" }), "View");
  await see(page.getByRole("dialog"), "1st");
  await press(page, "Close");
  await openTwice(page.getByRole("row", { name: "acme" }), "Redrive…");
  await confirm(page, "Redrive", "Redrove 1 dead letter.");
  await openTwice(card(page, "Dead letters"), "Purge all…");
  await confirm(page, "Purge", "Purged 1 dead letter.");

  await visit(page, server.url, { queue, key: "acme" });
  assert.deepEqual(await card(page, "Lane").locator("code").allTextContents(), ["2nd", "3rd", "4th", "1st"]);
  await openTwice(card(page, "Key"), "Purge…");
  await confirm(page, "Purge key", "Purged 4 events.");

  await follow(page, "Overview");
  await press(page, "Pause");
  await see(page, "Deliveries are paused.");
  await press(page, "Resume queue");
  await see(page, "Resumed deliveries.");
  await openTwice(card(page, "Queue"), "Purge…");
  await page.getByLabel("Type the queue's name").fill("order");
  await press(page, "Purge queue");
  await see(page.getByRole("dialog"), "That is not the queue's name");
  await page.getByLabel("Type the queue's name").fill(queue);
  await confirm(page, "Purge queue", "Purged 1 event.");

  await press(page, "Push a test event…");
  await page.getByLabel("Key", { exact: true }).fill("trial");
  await page.getByRole("textbox", { name: "Payload" }).fill("/wA=");
  await page.getByLabel("This is base64").check();
  await confirm(page, "Push", "Pushed event");
  const { events } = await server.call("Peek", { queue });
  assert.deepEqual([events.length, events[0].key, events[0].payload], [1, "trial", "/wA="]);

  const kinds = (await server.actions(queue)).map((entry) => entry.kind).join(" ");
  const dead = "redrive-dead-letters purge-dead-letters";
  assert.equal(kinds, `skip-key ${dead} purge-key pause-queue resume-queue purge-queue push-test-event`);
});

test("a dialog skips only the event that it names", async (t) => {
  const { server, page } = await setUp(t);
  await server.push(queue, { key: "acme" }, { key: "acme" });
  await visit(page, server.url, { queue, key: "acme" });
  await see(card(page, "Key"), "It is ready, but no worker is connected.");
  await press(page, "Skip…");
  await server.call("SkipKey", { queue, key: "acme" });
  await press(page, "Skip event");
  await see(page.getByRole("dialog"), "Nothing was skipped");
  assert.equal((await server.queue(queue)).pending, "1");
});

test("a payload that a text area would alter is edited in base64", async (t) => {
  const { server, page } = await setUp(t);
  await server.push(queue, { key: "acme", payload: "a\r\nb" });
  await server.hold(queue, "bad line");
  await visit(page, server.url, { queue, key: "acme" });
  await press(page, "Replace payload…");
  await confirm(page, "Replace and resume", "Replaced the payload");
  assert.equal((await server.call("Peek", { queue })).events[0].payload, base64("a\r\nb"));
});

test("settings, tenants, schedules and workers can be changed, and a bad value is explained", async (t) => {
  const { server, page } = await setUp(t);
  await server.push(queue, { key: "{acme}1" }, { key: "{acme}1", timer: { name: "remind", after: "86400s" } });
  await server.call("CreateSchedule", { queue, schedule: { name: "yearly", cron: "0 0 1 1 *", key: "report" } });

  await visit(page, server.url, { queue, tab: "settings" });
  await press(page.getByRole("listitem").filter({ hasText: "lease_timeout" }), "Change…");
  await page.getByLabel("lease_timeout").fill("soon");
  await press(page, "Save");
  await see(page.getByRole("dialog").getByRole("alert"), "lease_timeout");
  await page.getByLabel("lease_timeout").fill("45s");
  await confirm(page, "Save", "Set lease_timeout to 45s.");
  await press(page, "Add a setting…");
  await page.getByLabel("Name").fill("event_ttl.ping");
  await page.getByLabel("Value").fill("1h");
  await press(page, "Save");
  await see(page, "Change what is kept?");
  assert.equal((await server.queue(queue)).settings?.["event_ttl.ping"], undefined);
  await confirm(page, "Change it", "Set event_ttl.ping to 1h.");
  const { settings } = await server.queue(queue);
  assert.deepEqual([settings?.lease_timeout, settings?.["event_ttl.ping"]], ["45s", "1h"]);

  await follow(page, "Tenants");
  await press(card(page, "Tenants"), "Change…");
  await page.getByLabel("weight").fill("3");
  await confirm(page, "Save", "Changed acme.");
  assert.deepEqual((await server.call("GetTenant", { queue, tenant: "acme" })).tenant.overridden, ["weight"]);
  await press(page, "Pause");
  await see(page, "Paused acme.");
  server.run("work", queue, "--name", "mailer");
  await visit(page, server.url, { queue, key: "{acme}1" });
  await see(card(page, "Key"), "It is ready, but its tenant acme is paused.");
  await see(card(page, "Timers"), "remind");

  await follow(page, "Schedules");
  await press(page.getByRole("row", { name: "yearly" }), "Delete…");
  await confirm(page, "Delete", "Deleted yearly.");
  await see(page, "There are no schedules.");
  await follow(page, "Workers");
  await press(page.getByRole("row", { name: "mailer" }), "Drain…");
  await confirm(page, "Drain", "Draining mailer.");
  await see(page, "No worker is connected.");
});

test("plots, outbox targets, nodes and shards are shown", async (t) => {
  const { server, page } = await setUp(t);
  await server.call("CreateQueue", { queue: "mail", settings: { max_pending: "1" } });
  await server.call("CreateQueue", { queue, settings: { fan_out: "mail", shards: "2" } });
  await server.push(queue, { key: "a" }, { key: "a" }, { key: "a" });
  await visit(page, server.url, { queue });
  await see(card(page, "Outbox").getByRole("row", { name: "mail" }), "full");
  await follow(card(page, "Outbox"), "mail");
  await card(page, "Backlog").locator("polyline").waitFor({ state: "attached" });
  assert.equal(await card(page, "Backlog").locator("span").textContent(), "1");
  assert.equal(await page.locator("polyline").count(), 4);

  await visit(page, server.url, { tab: "cluster" });
  await see(card(page, "Nodes"), "leader");
  const { shards } = await server.call("ClusterService/ListShards", {});
  assert.equal(await card(page, "Shards").locator("tbody tr").count(), shards.length);
});

test("a key can be found and resumed by keyboard, and a redraw takes neither the focus nor typed text", async (t) => {
  const { server, page } = await setUp(t);
  await server.push(queue, { key: "a/b c" });
  await server.hold(queue, "no stock");
  const focused = () => page.evaluate(() => document.activeElement?.textContent);
  /** @param {string} label */
  async function tabTo(label) {
    for (let presses = 0; (await focused()) !== label; presses++) {
      assert.ok(presses < 30, `Tab does not reach ${label}`);
      await page.keyboard.press("Tab");
    }
  }
  await visit(page, server.url, { queue });
  await page.keyboard.type("/a/b c\n");
  await see(page, "Replace payload…");
  await tabTo("Purge…");
  await page.keyboard.press("Enter");
  await page.keyboard.press("Enter");
  await page.getByRole("dialog").waitFor({ state: "detached" });
  assert.equal(await focused(), "Purge…");

  await page.keyboard.type("/");
  await page.keyboard.press("Control+a");
  await page.keyboard.type("half");
  await tabTo("Resume");
  await server.push(queue, { key: "a/b c", payload: "later" });
  await see(card(page, "Lane"), "later");
  assert.equal(await page.getByRole("searchbox").inputValue(), "half");
  await page.keyboard.press("Enter");
  await see(page, "Resumed a/b c.");
  const { heldKeys, pending } = await server.queue(queue);
  assert.deepEqual([heldKeys, pending], [undefined, "2"]);
});

test("long lists come in pages, and a large queue's keys are visited only on request", async (t) => {
  const { server, page } = await setUp(t);
  const names = Array.from({ length: 60 }, (_, index) => `q${100 + index}`);
  await Promise.all(names.map((queue) => server.call("CreateQueue", { queue })));
  await visit(page, server.url);
  const shown = () => page.locator("tbody a").allTextContents();
  assert.deepEqual(await shown(), names.slice(0, 50));
  await follow(page, "Next page");
  await drawn(page);
  assert.deepEqual(await shown(), names.slice(50));
  await page.keyboard.type("/Q15\n");
  await drawn(page);
  assert.deepEqual(await shown(), names.slice(50));

  await server.push(queue, { key: "stuck" });
  await server.hold(queue, "no stock");
  await server.call("ProducerService/Push", {
    queue,
    events: Array.from({ length: 100_000 }, (_, it) => ({ key: `${it}` })),
  });
  let lists = 0;
  page.on("request", (request) => (lists += Number(request.url().endsWith("/ListKeys"))));
  await visit(page, server.url, { queue });
  await see(page, "Rank 100,001 keys");
  assert.equal(lists, 0);
  await follow(page, "Search 100,001 keys for them");
  await see(card(page, "Keys"), "stuck");
});

test("polls do not pile up behind a slow reply, and an outage is shown and ends by itself", async (t) => {
  const { server, page } = await setUp(t);
  await server.push(queue, { key: "acme" });
  await page.clock.install();
  await visit(page, server.url);
  /** @type {import("playwright-core").Route[]} */
  const waiting = [];
  await page.route("**/ListQueues", (route) => waiting.push(route));
  await page.clock.runFor(30_000);
  await eventually("a poll", () => waiting.length);
  await page.clock.runFor(25_000);
  assert.equal(waiting.length, 1);

  await waiting[0]?.abort();
  await see(page.getByRole("alert"), "The server does not answer. What is shown may be out of date.");
  await see(card(page, "Queues"), queue);
  await page.unroute("**/ListQueues");
  await page.clock.runFor(30_000);
  await page.getByText("The server does not answer.").waitFor({ state: "detached" });
});
