// How fast the console is with many queues and keys, and what an open page costs the server's other clients.
//
//     node benches/console.mjs target/release/keylane [QUEUES] [KEYS]
//
// It needs Chromium, and the packages that tests/console/check installs.

import { setTimeout } from "node:timers/promises";

import { launch } from "../tests/console/browser.js";
import { Server } from "../tests/console/server.js";

/** @import { Page } from "../tests/console/browser.js" */

const [binary, queues = "1000", keys = "10000000"] = process.argv.slice(2);
const BATCH = 50_000;
const ROUNDS = 5;
const WATCHED_FOR = 20_000;
const queue = "large";

/** @type {[string, Record<string, string>][]} */
const VIEWS = [
  ["list of queues", {}],
  ["search of all queues", { status: "attention" }],
  ["overview of the large queue", { queue }],
  ["page of its keys", { queue, tab: "keys" }],
  ["one key", { queue, key: "stuck" }],
  ["its tenants", { queue, tab: "tenants" }],
  ["its history", { queue, tab: "history" }],
  ["on request: its held keys", { queue, tab: "keys", status: "held" }],
  ["on request: its deepest keys", { queue, tab: "keys", sort: "depth" }],
];

/** @param {Server} server */
async function fill(server) {
  for (let number = 1; number < Number(queues); number++) await server.push(`queue-${number}`, { key: "a" });
  await server.push(queue, { key: "stuck", payload: "hello" });
  await server.hold(queue, "no stock");
  for (let start = 1; start < Number(keys); start += BATCH) {
    const length = Math.min(BATCH, Number(keys) - start);
    const events = Array.from({ length }, (_, index) => ({ key: `customer-${start + index}` }));
    await server.call("ProducerService/Push", { queue, events });
  }
  console.log(`${queues} queues, of which one has ${(await server.queue(queue)).keys} keys`);
}

/**
 * Milliseconds from a change of the address until its view has been painted.
 * @param {Page} page
 * @param {Record<string, string>} place
 */
function timeToDraw(page, place) {
  return page.evaluate(
    async (fragment) => {
      const [main, start] = [/** @type {Element} */ (document.querySelector("main")), performance.now()];
      location.hash = fragment;
      await new Promise((resolve) => addEventListener("hashchange", resolve, { once: true }));
      do await new Promise(requestAnimationFrame);
      while (main.ariaBusy);
      await new Promise(requestAnimationFrame);
      const fault = document.querySelector("#fault:not(:empty), .warning");
      if (fault) throw new Error(fault.textContent);
      return performance.now() - start;
    },
    `#${new URLSearchParams(place)}`,
  );
}

/**
 * Leaves the page open, while another client looks up a key again and again.
 * @param {Server} server
 * @param {Page} page
 */
async function watch(server, page) {
  let requests = 0;
  const count = () => requests++;
  page.on("request", count);
  const waits = [];
  for (const end = Date.now() + WATCHED_FOR; Date.now() < end; await setTimeout(10)) {
    const start = performance.now();
    await server.call("GetKey", { queue, key: "stuck" });
    waits.push(performance.now() - start);
  }
  page.off("request", count);
  const rate = (requests * 1000) / WATCHED_FOR;
  return `${rate.toFixed(1)} calls a second; 99% of another client's lookups within ${quantile(waits, 0.99)} ms`;
}

/**
 * @param {number[]} values
 * @param {number} share
 */
function quantile(values, share) {
  return values.toSorted((a, b) => a - b)[Math.round(share * (values.length - 1))]?.toFixed(0);
}

const [server, browser] = [new Server(binary), await launch()];
try {
  await fill(await server.start());
  const page = await browser.newPage();
  console.log(`no page open: ${await watch(server, page)}`);
  await page.goto(`${server.url}#tab=cluster`);
  for (const [name, place] of VIEWS) {
    const times = [];
    for (let round = 0; round < ROUNDS; round++) {
      if (round > 0) await timeToDraw(page, { tab: "cluster" });
      times.push(await timeToDraw(page, place));
    }
    const drawn = `drawn in ${quantile(times, 0.5)} ms, at most ${quantile(times, 1)}`;
    console.log(`${name}: ${drawn}; left open, ${await watch(server, page)}`);
  }
} finally {
  await browser.close();
  await server.stop();
}
