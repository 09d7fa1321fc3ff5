// The buttons that take work away from a worker.

import { change } from "../api.js";
import { ask, paragraph } from "../dialog.js";
import { button } from "../dom.js";
import { quoted } from "../format.js";

/**
 * @param {string} queue
 * @param {string} worker
 */
export function drainWorker(queue, worker) {
  const open = () =>
    ask({
      title: "Drain this worker?",
      content: paragraph("Every worker named ", quoted(worker), " finishes what it has started, and then leaves."),
      confirm: "Drain",
      action: () => change("DrainWorker", { queue, worker }).then(() => ["Draining ", quoted(worker), "."]),
    });
  return button("Drain…", open);
}

/**
 * @param {string} queue
 * @param {string} worker
 */
export function evictWorker(queue, worker) {
  const open = () =>
    ask({
      title: "Evict this worker?",
      content: paragraph("Every worker named ", quoted(worker), " is disconnected. Its events are delivered again."),
      confirm: "Evict",
      destroys: true,
      action: () => change("EvictWorker", { queue, worker }).then(() => ["Evicted ", quoted(worker), "."]),
    });
  return button("Evict…", open, "danger");
}
