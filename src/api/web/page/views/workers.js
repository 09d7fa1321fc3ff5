// A queue's workers.

import { drainWorker, evictWorker } from "../actions/worker.js";
import { read } from "../api.js";
import { element } from "../dom.js";
import { brief, duration, quoted, whole } from "../format.js";
import { pageOf, pager } from "../paging.js";
import { mayChange } from "../session.js";
import { badge, card, table } from "../widgets.js";

/**
 * @param {Api.Queue} queue
 * @param {Place} place
 */
export async function workersView({ name: queue }, place) {
  const page = await read("ListWorkers", { queue, ...pageOf(place) });
  const list = table(
    page.workers,
    (it) => it.name,
    [
      ["Worker", (it) => (it.name ? quoted(it.name) : "(no name)"), "text"],
      ["Status", (it) => badge(it.status)],
      ["Inbox", inbox],
      ["Concurrency", (it) => whole(it.concurrency), "number"],
      ["Leased keys", (it) => whole(it.leasedKeys), "number"],
      ["Assigned keys", (it) => whole(it.assignedKeys), "number"],
      ["Pace/s", (it) => brief(it.pace), "number"],
      ["Acked", (it) => whole(it.acked), "number"],
      ["Here for", (it) => duration(it.age), "number"],
      mayChange(queue) && [
        "Actions",
        ({ name }) => name && [drainWorker(queue, name), evictWorker(queue, name)],
        "actions",
      ],
    ],
    "No worker is connected.",
  );
  return card("Workers", null, list, pager(place, page));
}

/** @param {Api.Worker} worker */
function inbox({ inbox = 0, inboxCapacity = 0 }) {
  const meter = element("meter", { value: inbox, max: inboxCapacity || 1, "aria-hidden": "true" });
  return [meter, `${whole(inbox)} of ${whole(inboxCapacity)}`];
}
