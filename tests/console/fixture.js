// Gives each test a server and a browser tab of its own, and the steps that tests share.

import assert from "node:assert/strict";
import { after } from "node:test";

import { launch, useSources } from "./browser.js";
import { Server, TIMEOUT } from "./server.js";

/** @import { Locator, Page } from "playwright-core" */

const browser = await launch();
after(() => browser.close());

/**
 * The test fails if the page throws an error, breaks its security policy, or sends a request to another server.
 * @param {import("node:test").TestContext} test
 * @param {{ tokens?: Record<string, string[]> } & import("playwright-core").BrowserContextOptions} [options]
 */
export async function setUp(test, { tokens, ...options } = {}) {
  const server = new Server();
  const context = await browser.newContext(options);
  /** @type {string[]} */
  const problems = [];
  test.after(async () => {
    await context.unrouteAll({ behavior: "ignoreErrors" });
    await context.close();
    await server.stop();
    assert.deepEqual(problems, []);
  });
  await server.start(tokens);
  context.setDefaultTimeout(TIMEOUT);
  if (process.env.CONSOLE_FROM_SOURCES) await useSources(context);

  const page = await context.newPage();
  page.on("pageerror", (error) => problems.push(error.message));
  page.on("console", (it) => /Content Security Policy|Trusted/.test(it.text()) && problems.push(it.text()));
  page.on("request", (request) => {
    const url = request.url();
    const hasToken = Object.values(server.tokens).some((token) => decodeURIComponent(url).includes(token));
    if (hasToken || ![server.url, server.metricsUrl].some((own) => url.startsWith(own))) problems.push(url);
  });
  return { server, page };
}

/**
 * Opens a view, and waits until it is drawn.
 * @param {Page} page
 * @param {string} url
 * @param {Record<string, string>} [place]
 */
export async function visit(page, url, place = {}) {
  await page.goto(`${url}#${new URLSearchParams(place)}`);
  await drawn(page);
}

/** @param {Page} page */
export async function drawn(page) {
  // The page hears of a new fragment in a task of its own.
  await page.evaluate(() => new Promise((resolve) => setTimeout(resolve)));
  await page.locator("main:not([aria-busy])").waitFor({ state: "attached" });
}

/**
 * @param {Page} page
 * @param {string | undefined} token
 */
export async function signIn(page, token = "") {
  await page.getByLabel("Token").fill(token);
  await press(page, "Sign in");
}

/**
 * @param {Page} page
 * @param {string} title
 */
export const card = (page, title) => page.getByRole("region", { name: title, exact: true });

/**
 * @param {Page | Locator} within
 * @param {string} name
 */
export const press = (within, name) => within.getByRole("button", { name, exact: true }).click();

/**
 * @param {Page | Locator} within
 * @param {string} name
 */
export const follow = (within, name) => within.getByRole("link", { name, exact: true }).first().click();

/**
 * Waits for a text.
 * @param {Page | Locator} within
 * @param {string | RegExp} text
 */
export const see = (within, text) => within.getByText(text).first().waitFor();

/**
 * Presses a dialog's button, and waits for the report of what was done.
 * @param {Page} page
 * @param {string} name
 * @param {string | RegExp} report
 */
export async function confirm(page, name, report) {
  await press(page.getByRole("dialog"), name);
  await see(page.getByRole("status"), report);
}
