// A queue's overview: its figures and plots, and the keys and targets that are most likely to need a look.

import { resumeHeldKeys } from "../actions/key.js";
import { pauseQueue, purgeQueue, pushTestEvent, resumeQueue } from "../actions/queue.js";
import { brief, count, duration, number, quoted, size, whole } from "../format.js";
import { SCAN_LIMIT } from "../paging.js";
import { keyLink, link, queueLink } from "../place.js";
import { plot } from "../plot.js";
import { mayChange } from "../session.js";
import { timeline } from "../timeline.js";
import { alarming, badge, card, choices, facts, failure, note, row, table, warning } from "../widgets.js";
import { recentHistory } from "./history.js";
import { keyTable, scanKeys } from "./keys.js";

const TOP_KEYS = 10;

/**
 * @param {Api.Queue} queue
 * @param {Place} place
 */
export async function queueView(queue, place) {
  const parts = [plots(queue.name, place), heldKeys(queue), topKeys(queue), recentHistory(queue.name)];
  const [plotted, held, top, history] = await Promise.all(parts);
  return [figures(queue), held, plotted, outbox(queue), top, history];
}

/** @param {Api.Queue} queue */
function figures(queue) {
  const { name } = queue;
  const tools = [queue.paused ? resumeQueue(name) : pauseQueue(name), pushTestEvent(name), purgeQueue(queue)];
  return card(
    "Queue",
    mayChange(name) && tools,
    queue.paused && warning("Deliveries are paused. Pushes are still accepted."),
    facts([
      ["Pending events", whole(queue.pending)],
      ["Stored", size(queue.bytes)],
      ["Keys", whole(queue.keys)],
      ["Ready keys", whole(queue.readyKeys)],
      ["Leased keys", whole(queue.leasedKeys)],
      ["Held keys", alarming(queue.heldKeys)],
      ["Dead letters", alarming(queue.dead)],
      ["Timers", whole(queue.timers)],
      ["Workers", whole(queue.workers)],
    ]),
  );
}

/**
 * @param {string} queue
 * @param {Place} place
 */
async function plots(queue, place) {
  const isDay = place.hours === "24";
  const points = await timeline(queue, isDay ? 24 : 1);
  return [
    choices("Time span", link({ queue }, "Last hour", !isDay), link({ queue, hours: "24" }, "Last day", isDay)),
    row(
      plot("Rate/s", points, ["pushed", "acked"], brief),
      plot("Backlog", points, ["pending"], brief),
      plot("Oldest event", points, ["age"], duration),
    ),
  ];
}

/** @param {Api.Queue} queue */
async function heldKeys(queue) {
  if (!queue.heldKeys) return null;
  const all = { queue: queue.name, tab: "keys", status: "held" };
  const tools = mayChange(queue.name) && resumeHeldKeys(queue);
  if (number(queue.keys) > SCAN_LIMIT) {
    const search = link(all, `Search ${count(queue.keys, "key")} for them`);
    return card("Held keys", tools, note("The history names the keys that were held lately. ", search, "."));
  }
  const request = { status: "KEY_STATUS_HELD", pageSize: TOP_KEYS };
  const list = await scanKeys(queue, request).then((page) => keyTable(queue.name, page.keys), failure);
  const more = number(queue.heldKeys) > TOP_KEYS && link(all, `All ${whole(queue.heldKeys)}`);
  return card("Held keys", [more, tools], list);
}

/** @param {Api.Queue} queue */
async function topKeys(queue) {
  /**
   * @param {string} title
   * @param {"depth" | "age"} sort
   */
  async function ranking(title, sort) {
    if (number(queue.keys) > SCAN_LIMIT) {
      const rank = link({ queue: queue.name, tab: "keys", sort }, `Rank ${count(queue.keys, "key")}`);
      return card(title, null, note(rank, ", which may take some seconds."));
    }
    const request = { order: `KEY_ORDER_${sort.toUpperCase()}`, pageSize: TOP_KEYS };
    const list = scanKeys(queue, request).then((page) => shortKeyTable(queue.name, page.keys), failure);
    return card(title, null, await list);
  }
  return !!queue.keys && row(await Promise.all([ranking("Deepest keys", "depth"), ranking("Oldest keys", "age")]));
}

/**
 * @param {string} queue
 * @param {Api.Key[]} [keys]
 */
function shortKeyTable(queue, keys) {
  return table(
    keys?.filter((it) => it.pending),
    (it) => it.key,
    [
      ["Key", (it) => keyLink(queue, it.key), "text"],
      ["Status", (it) => badge(it.status)],
      ["Pending", (it) => whole(it.pending), "number"],
      ["Age", (it) => duration(it.age), "number"],
    ],
    "Nothing is pending.",
  );
}

/** @param {Api.Queue} queue */
function outbox({ outbox, targets }) {
  if (!targets) return null;
  const list = table(
    targets,
    (it) => it.queue,
    [
      ["Target", (it) => queueLink(it.queue ?? ""), "text"],
      ["Events", (it) => whole(it.events), "number"],
      ["Size", (it) => size(it.bytes), "number"],
      ["Oldest", (it) => duration(it.oldestAge), "number"],
      ["Last error", (it) => it.lastError && quoted(it.lastError), "text"],
    ],
    "",
  );
  return card("Outbox", `${count(outbox, "event")} for other queues`, list);
}
