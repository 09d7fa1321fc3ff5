// What has happened to a queue, or to one key.

import { read } from "../api.js";
import { quoted, time } from "../format.js";
import { pageOf, pager } from "../paging.js";
import { keyLink, link } from "../place.js";
import { card, failure, table } from "../widgets.js";

const RECENT_ENTRIES = 10;

/**
 * @param {Api.Queue} queue
 * @param {Place} place
 */
export async function historyView({ name: queue }, place) {
  const { key } = place;
  const page = await read("ListHistory", { queue, key, ...pageOf(place) });
  return card(key ? "History of this key" : "History", null, entryTable(queue, key, page.entries), pager(place, page));
}

/**
 * @param {string} queue
 * @param {string} [key]
 */
export async function recentHistory(queue, key) {
  const page = read("ListHistory", { queue, key, pageSize: RECENT_ENTRIES });
  const list = await page.then(({ entries }) => entryTable(queue, key, entries), failure);
  return card("History", link({ queue, tab: "history", key }, "Whole history"), list);
}

/**
 * @param {string} queue
 * @param {string | undefined} key
 * @param {Api.HistoryEntry[]} [entries]
 */
function entryTable(queue, key, entries) {
  return table(
    entries,
    (it) => it.time,
    [
      ["Time", (it) => time(it.time)],
      ["What", (it) => it.kind],
      !key && ["Key", (it) => it.key !== undefined && keyLink(queue, it.key), "text"],
      ["Worker", (it) => it.worker && quoted(it.worker), "text"],
      ["Detail", (it) => it.detail && quoted(it.detail), "text"],
      ["By", (it) => it.actor && quoted(it.actor), "text"],
    ],
    "Nothing has been recorded.",
  );
}
