// Redraws the view again and again. One redraw runs at a time, and none while the tab is hidden.

import { cancelReads } from "./api.js";
import { clearCache } from "./cache.js";

const INTERVAL = 2000;
/** A slow server gets a pause of this many times as long as the last redraw took, up to `LONGEST_PAUSE`. */
const PAUSE_FACTOR = 3;
const LONGEST_PAUSE = 30_000;

/**
 * Must draw nothing once `replaced` is aborted. Returns whether to go on polling.
 * @typedef {(replaced: AbortSignal) => Promise<boolean>} Redraw
 */

/** @type {Redraw} */
let redraw = async () => false;
let loop = new AbortController();

/** @param {Redraw} task */
export function startPolling(task) {
  redraw = task;
  refresh();
}

/** Abandons the redraw in progress, and starts one that reads everything anew. */
export function refresh() {
  loop.abort();
  cancelReads();
  clearCache();
  loop = new AbortController();
  poll(loop.signal);
}

/** @param {AbortSignal} replaced */
async function poll(replaced) {
  while (!replaced.aborted) {
    const start = performance.now();
    if (!(await redraw(replaced))) return;
    const pause = Math.min(LONGEST_PAUSE, Math.max(INTERVAL, PAUSE_FACTOR * (performance.now() - start)));
    await new Promise((resolve) => setTimeout(resolve, pause));
    if (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
  }
}
