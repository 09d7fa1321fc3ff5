// A queue's figures over time: the server's record of each minute, and then what the page has measured itself.

import { read } from "./api.js";
import { cached } from "./cache.js";
import { number, seconds } from "./format.js";

const MINUTE = 60_000;
/** The page keeps its own measurements for this long. */
const LIVE = 5 * MINUTE;
const SHORTEST_SAMPLE = 1000;
const MINUTES_KEPT_FOR = 20_000;

/**
 * For each queue in view, its latest counters, and the points made from the differences between counters.
 * @type {Map<string, { totals: Point, points: Point[] }>}
 */
let measured = new Map();

/**
 * Adds the present figures of these queues to what has been measured, and forgets all other queues.
 * @param {Api.Queue[]} queues
 */
export function measure(queues) {
  measured = new Map(queues.map((queue) => [queue.name, withSample(queue)]));
}

/** @param {Api.Queue} queue */
function withSample({ name, counters, pending, oldestAge }) {
  const time = Date.now();
  const [pushed, acked] = [number(counters?.pushed), number(counters?.acked)];
  const totals = { time, pushed, acked, pending: number(pending), age: seconds(oldestAge) };
  const before = measured.get(name);
  if (!before || time - before.totals.time > MINUTE) return { totals, points: [] };
  const elapsed = time - before.totals.time;
  if (elapsed < SHORTEST_SAMPLE) return before;
  // The counters start again from zero when the leader changes.
  const rate = (/** @type {keyof Point} */ field) =>
    (Math.max(0, totals[field] - before.totals[field]) * 1000) / elapsed;
  const recent = before.points.filter((point) => point.time > time - LIVE);
  return { totals, points: [...recent, { ...totals, pushed: rate("pushed"), acked: rate("acked") }] };
}

/**
 * Undefined until the queue has been measured twice.
 * @param {string} queue
 */
export const latestPoint = (queue) => measured.get(queue)?.points.at(-1);

/**
 * @param {string} queue
 * @param {number} hours
 * @returns {Promise<Point[]>}
 */
export async function timeline(queue, hours) {
  // Without the history, the plots still show the live points.
  const load = () => readMinutes(queue, hours);
  const minutes = await cached("minutes", load, { atLeast: MINUTES_KEPT_FOR }).catch(() => []);
  const live = measured.get(queue)?.points ?? [];
  const end = live[0]?.time ?? Date.now();
  const points = minutes.flatMap((minute, index) => {
    // The server leaves out idle minutes. The latest one may only not have been read yet.
    const next = minutes[index + 1]?.time ?? end - 2 * MINUTES_KEPT_FOR;
    const idle = next - minute.time > 1.5 * MINUTE ? [minute.time + MINUTE, next - MINUTE] : [];
    return [minute, ...idle.map((time) => ({ time, pushed: 0, acked: 0, pending: 0, age: 0 }))];
  });
  return [...points.filter((point) => point.time < end), ...live].sort((a, b) => a.time - b.time);
}

/**
 * @param {string} queue
 * @param {number} hours
 * @returns {Promise<Point[]>} Oldest first.
 */
async function readMinutes(queue, hours) {
  const since = new Date(Date.now() - hours * 60 * MINUTE).toISOString();
  const minutes = [];
  for (let /** @type {string | undefined} */ pageToken = ""; pageToken !== undefined;) {
    /** @type {Api.Reads["ListMinutes"]} */
    const page = await read("ListMinutes", { queue, since, pageSize: 1000, pageToken });
    minutes.push(...(page.minutes ?? []));
    pageToken = page.nextPageToken;
  }
  return minutes.reverse().map((minute) => ({
    time: Date.parse(minute.time),
    pushed: number(minute.pushed) / 60,
    acked: number(minute.acked) / 60,
    pending: number(minute.pending),
    age: seconds(minute.oldestAge),
  }));
}
