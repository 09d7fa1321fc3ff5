// One key: why it waits, what can be done about it, and its lane, state, timers and history.

import { purgeKey, replacePayload, resumeKey, skipEvent, unbanKey } from "../actions/key.js";
import { pushTestEvent, resumeQueue } from "../actions/queue.js";
import { read } from "../api.js";
import { cached } from "../cache.js";
import { button, element } from "../dom.js";
import { explain } from "../explain.js";
import { duration, enumName, quoted, size, time, visible, whole } from "../format.js";
import { pageOf, pager } from "../paging.js";
import { preview, showEvent, wholePayload } from "../payload.js";
import { link } from "../place.js";
import { mayChange, showsPayloads } from "../session.js";
import { badge, card, facts, failure, note, table } from "../widgets.js";
import { recentHistory } from "./history.js";
import { timerTable } from "./timers.js";

/** Each of these may have a megabyte. */
const EVENTS_PER_PAGE = 10;
const TIMERS_SHOWN = 10;

/**
 * @param {Api.Queue} queue
 * @param {Place} place
 */
export async function keyView(queue, place) {
  const { key } = await read("GetKey", { queue: queue.name, key: place.key });
  const parts = [lane(queue.name, key, place), timers(queue, key), recentHistory(queue.name, key.key)];
  const [events, waiting, history] = await Promise.all(parts);
  return [summary(queue, key), events, key.state && card("State", null, wholePayload(key.state)), waiting, history];
}

/**
 * @param {Api.Queue} queue
 * @param {Api.Key} key
 */
function summary(queue, key) {
  const tenant = link({ queue: queue.name, tab: "tenants", tenant: key.tenant }, quoted(key.tenant));
  return card(
    "Key",
    mayChange(queue.name) && actions(queue.name, key),
    element("p", { class: "sentence" }, badge(key.status), " ", explain(queue, key)),
    key.lastFailure && element("pre", { class: "reason", title: "Last failure" }, visible(key.lastFailure, "\n\t")),
    facts([
      ["Pending events", whole(key.pending)],
      ["Stored", size(key.bytes)],
      ["Due for", duration(key.age)],
      ["Worker", key.worker ? quoted(key.worker) : "none"],
      ["Tenant", tenant],
      !!queue.dead && ["Dead letters", link({ queue: queue.name, tab: "dead", key: key.key }, "Show")],
    ]),
  );
}

/**
 * @param {string} queue
 * @param {Api.Key} key
 */
function actions(queue, key) {
  const status = enumName(key.status);
  return [
    ["held", "backoff"].includes(status) && resumeKey(queue, key),
    (status === "paused" || key.limit === "LIMIT_QUEUE_THROTTLED") && resumeQueue(queue),
    status === "held" && replacePayload(queue, key),
    key.banned && unbanKey(queue, key),
    pushTestEvent(queue, key.key),
    key.firstId && skipEvent(queue, key),
    purgeKey(queue, key),
  ];
}

/**
 * @param {string} queue
 * @param {Api.Key} key
 * @param {Place} place
 */
async function lane(queue, key, place) {
  if (!key.pending) return null;
  if (!showsPayloads()) return card("Lane", null, note("Events are shown only on the server's --listen port."));
  const peek = () => read("Peek", { queue, key: key.key, ...pageOf(place, EVENTS_PER_PAGE) });
  const version = `${key.firstId} ${key.failures} ${key.bytes}`;
  const list = cached("lane", peek, { version }).then((page) => [eventTable(page.events), pager(place, page)], failure);
  return card("Lane", null, await list);
}

/** @param {Api.StoredEvent[]} [events] */
function eventTable(events) {
  return table(
    events,
    (it) => it.id,
    [
      ["Event", (it) => it.id],
      ["Pushed", (it) => time(it.pushTime)],
      ["Type", (it) => it.type && quoted(it.type)],
      ["Attempt", (it) => whole(it.attempt), "number"],
      ["Payload", (it) => preview(it.payload), "text"],
      ["Actions", (it) => button("View", () => showEvent(it)), "actions"],
    ],
    "These events have been finished.",
  );
}

/**
 * @param {Api.Queue} queue
 * @param {Api.Key} key
 */
async function timers({ name: queue, timers }, { key }) {
  if (!timers) return null;
  const page = await read("ListTimers", { queue, key, pageSize: TIMERS_SHOWN });
  const more = page.nextPageToken && link({ queue, tab: "timers", key }, "All timers");
  return page.timers && card("Timers", more, timerTable(queue, page.timers));
}
