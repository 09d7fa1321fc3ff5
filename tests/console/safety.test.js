// What the console must never let happen.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";

import { card, press, see, setUp, signIn, visit } from "./fixture.js";
import { base64 } from "./server.js";

/** @import { Server } from "./server.js" */

const queue = "orders";
const TABS = ["keys", "dead", "workers", "tenants", "timers", "schedules", "history", "settings"];

/**
 * Gives every view of the queue something to show, with `text` wherever a user can put text.
 * @param {Server} server
 * @param {string} text
 * @returns {Promise<{ key: string, places: Record<string, string>[] }>} The held key, and the queue's views.
 */
async function fill(server, text) {
  const key = `{${text}}${text}`;
  const event = { key, payload: `payload ${text}`, type: text, headers: { note: `header ${text}` }, dedupId: text };
  await server.push(queue, event);
  await server.hold(queue, `reason ${text}`, text);
  await server.push(queue, { ...event, dedupId: "", deadReason: `reason ${text}` });
  await server.push(queue, { key, timer: { name: text, after: "86400s" } });
  const schedule = { name: text, cron: "0 0 1 1 *", key, payload: base64(event.payload) };
  await server.call("CreateSchedule", { queue, schedule });
  await server.call("UpdateQueue", { queue, settings: { "tag.note": text, affinity_idle: "1h" } });
  await server.call("BanKey", { queue, key });
  return { key, places: [{ queue }, { queue, key }, ...TABS.map((tab) => ({ queue, tab }))] };
}

/**
 * All that an action could change.
 * @param {Server} server
 */
async function snapshot(server) {
  const { settings, paused, pending, dead, heldKeys, timers, schedules } = await server.queue(queue);
  const [events, actions] = [await server.call("Peek", { queue }), await server.actions(queue)];
  return { settings, paused, pending, dead, heldKeys, timers, schedules, events, actions };
}

test("a read-only token is offered no action, and the server refuses each one that a page sends anyway", async (t) => {
  const { server, page } = await setUp(t, { tokens: { viewer: ["--read", "*"] } });
  const { places } = await fill(server, "acme");
  const before = await snapshot(server);
  await visit(page, server.url);
  await signIn(page, server.tokens.viewer);
  await see(page, "read-only");
  const actions = page.locator("main button").filter({ hasNotText: "View" });
  for (const place of places) {
    await visit(page, server.url, place);
    assert.equal(await actions.count(), 0, JSON.stringify(place));
  }

  // Now the page believes that the token may do everything.
  await page.route("**/page/session", (route) => route.fulfill({ json: { readOnlyPort: false, admin: ["*"] } }));
  await page.reload();
  const refused = new Set();
  for (const place of places) {
    await visit(page, server.url, place);
    // All the buttons among the settings make the same call.
    for (const action of (await actions.all()).slice(0, place.tab === "settings" ? 1 : undefined)) {
      const reply = page.waitForResponse((it) => !/\/(Get|List|Locate|Peek|page\/)\w*/.test(it.url()));
      const asks = (await action.textContent())?.endsWith("…");
      await action.click();
      if (asks) {
        await page.getByRole("dialog").waitFor();
        for (const input of await page.locator("dialog input[required]").all()) await input.fill(queue);
        await page.locator("dialog button.primary").click();
      }
      assert.equal((await reply).status(), 403);
      await see(page.locator(asks ? "dialog" : "#notice"), 'token "viewer" lacks the admin right');
      refused.add((await reply).url().split("/").at(-1));
      if (asks) await press(page, "Cancel");
    }
  }
  assert.deepEqual([...refused].sort(), [
    ...["DeleteSchedule", "DrainWorker", "EvictWorker", "PauseQueue", "PauseTenant", "PurgeDeadLetters", "PurgeKey"],
    ...["PurgeQueue", "PushTestEvent", "RedriveDeadLetters", "ReplaceEvent", "ResumeKey", "SkipKey", "UnbanKey"],
    ...["UpdateQueue", "UpdateTenant"],
  ]);
  assert.deepEqual(await snapshot(server), before);
});

test("only a token that may read gets in, sees only its queues, and is forgotten at sign-out", async (t) => {
  const { server, page } = await setUp(t, { tokens: { shop: ["--push", "*"], other: ["--read", "other"] } });
  for (const name of [queue, "other"]) await server.push(name, { key: "acme" });
  await visit(page, server.url);
  await signIn(page, "mistyped");
  await see(page.getByRole("alert"), "does not know that token");
  await signIn(page, server.tokens.shop);
  await see(page.getByRole("alert"), "lacks the read right");
  await signIn(page, server.tokens.other);
  await card(page, "Queues").waitFor();
  assert.deepEqual(await page.locator("tbody a").allTextContents(), ["other"]);
  await visit(page, server.url, { queue, key: "acme" });
  await see(page.getByRole("alert"), 'lacks the read right on queue "orders"');
  await press(page, "Sign out");
  await page.getByLabel("Token").waitFor();
  assert.equal(await page.evaluate(() => sessionStorage.length + localStorage.length + document.cookie.length), 0);
});

test("the metrics port shows every view after a login, with no action and no payload", async (t) => {
  const { server, page } = await setUp(t, { tokens: {} });
  const { places } = await fill(server, "acme");
  await page.context().setHTTPCredentials({ username: "anybody", password: server.tokens.root ?? "" });
  for (const place of places) {
    await visit(page, server.metricsUrl, place);
    await see(page.locator("main"), "acme");
    assert.equal(await page.locator("main button, .warning").count(), 0);
    assert.doesNotMatch(await page.content(), /payload acme|header acme/);
  }
  await visit(page, server.metricsUrl, { tab: "cluster" });
  await see(card(page, "Nodes"), "leader");
});

for (const tokens of [undefined, {}]) {
  test(`a page of another origin changes nothing on a server ${tokens ? "with" : "without"} tokens`, async (t) => {
    const { server, page } = await setUp(t, { tokens });
    await fill(server, "acme");
    const before = await snapshot(server);
    await visit(page, server.url, { queue });
    if (tokens) await signIn(page, server.tokens.root);
    await see(page, "Purge…");

    const site = createServer((_, response) => response.setHeader("content-type", "text/html").end("<body>"));
    await once(site.listen(0, "127.0.0.1"), "listening");
    t.after(() => site.close());
    const other = await page.context().newPage();
    await other.goto(`http://127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (site.address()).port}/`);
    const calls = {
      "keylane.v1.AdminService/PurgeQueue": JSON.stringify({ queue }),
      "v1/queues/orders/events?key=forged": "forged",
      "?Action=PurgeQueue&QueueUrl=/000000000000/orders": "",
    };
    await other.evaluate(
      async ({ url, calls }) => {
        /** @param {string} src */
        async function frame(src) {
          const frame = Object.assign(document.createElement("iframe"), { src, name: `${window.length}` });
          await new Promise((resolve) => document.body.append(Object.assign(frame, { onload: resolve })));
          return frame;
        }
        for (const [path, body] of Object.entries(calls)) {
          const request = { method: "POST", body, headers: { "content-type": "application/json" } };
          for (const mode of /** @type {const} */ (["cors", "no-cors"])) {
            await fetch(url + path, { ...request, mode, credentials: "include" }).catch(() => {});
          }
          const target = await frame(url + path);
          const form = Object.assign(document.createElement("form"), { method: "post", action: url + path });
          document.body.append(Object.assign(form, { target: target.name }));
          await new Promise((resolve) => ((target.onload = resolve), form.submit()));
        }
        await frame(`${url}#queue=orders`);
      },
      { url: server.url, calls },
    );
    assert.deepEqual(await snapshot(server), before);
    for (const frame of other.frames()) assert.equal(await frame.locator("#view").count(), 0);
  });
}

test("markup in keys, payloads, reasons and names stays text, and every view fits a phone", async (t) => {
  const { server, page } = await setUp(t, { viewport: { width: 360, height: 740 }, colorScheme: "dark" });
  const markup = `"><img src=x onerror=alert(1)></textarea><i>${"w".repeat(50)}`;
  const { key, places } = await fill(server, `${markup}\u202e`);
  /** @param {import("playwright-core").Locator} within */
  async function check(within) {
    await see(within, `${markup}\\u{202e}`);
    assert.equal(await page.locator("img, i").count(), 0);
    assert.ok(!(await within.textContent())?.includes("\u202e"), "a character that reverses text is shown as it is");
    const overflowing = await page
      .locator("html, section, dialog")
      .evaluateAll((all) => all.filter((it) => it.scrollWidth > it.clientWidth).map((it) => it.ariaLabel));
    assert.deepEqual(overflowing, [], page.url());
  }
  for (const place of places) {
    await visit(page, server.url, place);
    await check(page.locator("main"));
  }
  await visit(page, server.url, { queue, key });
  await see(card(page, "Key"), `reason ${markup}`);
  await see(card(page, "Lane"), `payload ${markup}`);
  for (const name of ["View", "Skip…", "Purge…", "Replace payload…"]) {
    await press(page, name);
    await check(page.getByRole("dialog"));
    await page.keyboard.press("Escape");
  }
  await press(page, "Resume");
  await check(page.getByRole("status"));

  // The server's errors quote their input.
  await visit(page, server.url, { queue: "<i>" });
  await see(page.getByRole("alert"), "<i>");
  assert.equal(await page.locator("i").count(), 0);
});
