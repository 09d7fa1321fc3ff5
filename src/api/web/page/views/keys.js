// The list of a queue's keys.

import { resumeHeldKeys } from "../actions/key.js";
import { read } from "../api.js";
import { cached } from "../cache.js";
import { count, duration, number, quoted, whole } from "../format.js";
import { SCAN_LIMIT, pageOf, pager } from "../paging.js";
import { keyLink, link } from "../place.js";
import { mayChange } from "../session.js";
import { badge, card, choices, note, table } from "../widgets.js";

const FILTERS = { "": "All", held: "Held", backoff: "Backoff", leased: "Leased", limited: "Limited" };
const ORDERS = { "": "Unsorted", depth: "Deepest", age: "Oldest" };

/**
 * @param {Api.Queue} queue
 * @param {Place} place
 */
export async function keysView(queue, place) {
  const { status = "", sort = "" } = place;
  const constant = (/** @type {string} */ name) => name.toUpperCase().replaceAll("-", "_") || "UNSPECIFIED";
  const request = { status: `KEY_STATUS_${constant(status)}`, order: `KEY_ORDER_${constant(sort)}`, ...pageOf(place) };
  const page = await scanKeys(queue, request);
  const here = { queue: queue.name, tab: "keys", status, sort };
  const filters = Object.entries(FILTERS).map(([it, label]) => link({ ...here, status: it }, label, it === status));
  const orders = Object.entries(ORDERS).map(([it, label]) => link({ ...here, sort: it }, label, it === sort));
  const resume = status === "held" && queue.heldKeys && mayChange(queue.name) && resumeHeldKeys(queue);
  return card(
    "Keys",
    [choices("Status", filters), choices("Order", orders), resume],
    number(queue.keys) > SCAN_LIMIT &&
      note(`A filter or an order may visit all ${count(queue.keys, "key")}, so such a list is refreshed seldom.`),
    keyTable(queue.name, page.keys),
    pager(place, page),
  );
}

/**
 * Lists keys. The request may make the server visit all of them, so its result is kept.
 * @param {Api.Queue} queue
 * @param {object} request
 */
export function scanKeys(queue, request) {
  // In a small queue, the list follows the count of held keys at once.
  const version = number(queue.keys) > SCAN_LIMIT ? "" : queue.heldKeys;
  return cached(JSON.stringify(request), () => read("ListKeys", { queue: queue.name, ...request }), { version });
}

/**
 * @param {string} queue
 * @param {Api.Key[]} [keys]
 */
export function keyTable(queue, keys) {
  return table(
    keys,
    (it) => it.key,
    [
      ["Key", (it) => keyLink(queue, it.key), "text"],
      ["Status", (it) => [badge(it.status), it.banned && badge("banned")]],
      ["Pending", (it) => whole(it.pending), "number"],
      ["Age", (it) => duration(it.age), "number"],
      ["Worker", (it) => it.worker && quoted(it.worker), "text"],
      ["Last failure", (it) => it.lastFailure && quoted(it.lastFailure), "text"],
    ],
    "There are no such keys.",
  );
}
