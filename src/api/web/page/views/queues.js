// The list of queues.

import { read } from "../api.js";
import { cached } from "../cache.js";
import { element } from "../dom.js";
import { brief, duration, whole } from "../format.js";
import { PAGE_SIZE, pageOf, pager } from "../paging.js";
import { link, queueLink } from "../place.js";
import { session } from "../session.js";
import { latestPoint, measure } from "../timeline.js";
import { alarming, badge, card, choices, note, table } from "../widgets.js";

const SEARCH_PAGE_SIZE = 200;

/** @param {Place} place */
export async function queuesView(place) {
  const isSearch = !!(place.name || place.status);
  const page = await (isSearch ? cached("queues", () => search(place)) : read("ListQueues", pageOf(place)));
  const filter = (/** @type {string} */ status, /** @type {string} */ label) =>
    link({ name: place.name, status }, label, status === (place.status ?? ""));
  if (!isSearch) measure(page.queues ?? []);
  return [
    card(
      "Queues",
      choices("Filter", filter("", "All"), filter("attention", "Need attention")),
      table(
        page.queues,
        (it) => it.name,
        [
          [
            "Queue",
            (it) => [
              queueLink(it.name),
              it.paused && badge("paused"),
              it.growth && badge("growing"),
              !!it.unavailableShards && badge("incomplete"),
            ],
            "text",
          ],
          // A search's results are kept for a while, so no rate can be measured from them.
          !isSearch && ["Pushed/s", (it) => rate(it, "pushed"), "number"],
          !isSearch && ["Acked/s", (it) => rate(it, "acked"), "number"],
          ["Pending", (it) => whole(it.pending), "number"],
          ["Oldest", (it) => duration(it.oldestAge), "number"],
          ["Ready keys", (it) => whole(it.readyKeys), "number"],
          ["Leased keys", (it) => whole(it.leasedKeys), "number"],
          ["Held keys", (it) => alarming(it.heldKeys), "number"],
          ["Dead letters", (it) => alarming(it.dead), "number"],
          ["Workers", (it) => whole(it.workers), "number"],
        ],
        isSearch ? "No queue matches." : "There are no queues yet. The first push creates one.",
      ),
      pager(place, page),
    ),
    session()?.readOnlyPort &&
      note(
        "This port only reads. To see payloads and make changes, open the server's ",
        element("code", {}, "--listen"),
        " address, which has port 7420 by default.",
      ),
  ];
}

/**
 * The server has no filter for queues, so this reads pages until it has enough matches.
 * @param {Place} place
 */
async function search({ name = "", status, page: start }) {
  const queues = [];
  let nextPageToken = start;
  do {
    const page = await read("ListQueues", { pageSize: SEARCH_PAGE_SIZE, pageToken: nextPageToken });
    const named = (page.queues ?? []).filter((queue) => queue.name.toLowerCase().includes(name.trim().toLowerCase()));
    queues.push(...(status ? named.filter(needsAttention) : named));
    nextPageToken = page.nextPageToken;
  } while (nextPageToken && queues.length < PAGE_SIZE);
  return { queues, nextPageToken };
}

/** @param {Api.Queue} queue */
function needsAttention({ heldKeys, dead, paused, unavailableShards, targets }) {
  return heldKeys || dead || paused || unavailableShards || targets?.some((target) => target.lastError);
}

/**
 * @param {Api.Queue} queue
 * @param {"pushed" | "acked"} field
 */
function rate(queue, field) {
  const point = latestPoint(queue.name);
  return point ? brief(point[field]) : "…";
}
