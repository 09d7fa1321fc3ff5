// A queue's timers and schedules.

import { deleteSchedule } from "../actions/schedule.js";
import { read } from "../api.js";
import { element } from "../dom.js";
import { quoted, size, time } from "../format.js";
import { pageOf, pager } from "../paging.js";
import { preview } from "../payload.js";
import { keyLink } from "../place.js";
import { mayChange, showsPayloads } from "../session.js";
import { card, table } from "../widgets.js";

/**
 * @param {Api.Queue} queue
 * @param {Place} place
 */
export async function timersView({ name: queue }, place) {
  const page = await read("ListTimers", { queue, key: place.key, ...pageOf(place) });
  return card(place.key ? "Timers of this key" : "Timers", null, timerTable(queue, page.timers), pager(place, page));
}

/**
 * @param {string} queue
 * @param {Api.Timer[]} [timers]
 */
export function timerTable(queue, timers) {
  return table(
    timers,
    (it) => it.id,
    [
      ["Key", (it) => keyLink(queue, it.key), "text"],
      ["Name", (it) => it.name && quoted(it.name), "text"],
      ["Due", (it) => time(it.dueTime)],
      ["Size", (it) => size(it.bytes), "number"],
    ],
    "There are no timers.",
  );
}

/**
 * @param {Api.Queue} queue
 * @param {Place} place
 */
export async function schedulesView({ name: queue }, place) {
  const page = await read("ListSchedules", { queue, ...pageOf(place) });
  const list = table(
    page.schedules,
    (it) => it.name,
    [
      ["Schedule", (it) => quoted(it.name), "text"],
      ["When", (it) => [element("code", {}, quoted(it.cron)), " ", quoted(it.timeZone ?? "UTC")]],
      ["Next", (it) => time(it.nextTime)],
      ["Key", (it) => keyLink(queue, it.key), "text"],
      showsPayloads() && ["Payload", (it) => preview(it.payload), "text"],
      mayChange(queue) && ["Actions", (it) => deleteSchedule(queue, it.name), "actions"],
    ],
    "There are no schedules.",
  );
  return card("Schedules", null, list, pager(place, page));
}
