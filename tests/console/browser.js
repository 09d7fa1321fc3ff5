// Starts Chromium.

import { execFileSync } from "node:child_process";

import { chromium } from "playwright-core";

/** @typedef {import("playwright-core").Page} Page */

export function launch() {
  const found = () => execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  return chromium.launch({
    executablePath: process.env.CHROMIUM ?? found(),
    // Playwright turns off the background traffic. These keep whatever is left on this machine.
    args: [
      "--disable-gpu",
      "--disable-quic",
      "--no-proxy-server",
      "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ],
  });
}

/**
 * Serves the page's files from the sources, with the server's headers, so that a change to them needs no build.
 * @param {import("playwright-core").BrowserContext} context
 */
export async function useSources(context) {
  await context.route(/\/page\/[\w/-]+\.(js|css)$|:\d+\/$/, async (route) => {
    const name = new URL(route.request().url()).pathname.replace(/^\/(page\/)?/, "") || "index.html";
    const response = await route.fetch();
    const isOurs = response.ok() && "content-security-policy" in response.headers();
    await route.fulfill({
      response,
      path: isOurs ? `${import.meta.dirname}/../../src/api/web/page/${name}` : undefined,
    });
  });
}
