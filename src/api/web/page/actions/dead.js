// The buttons that redrive and purge dead letters.

import { change } from "../api.js";
import { ask, paragraph } from "../dialog.js";
import { button } from "../dom.js";
import { count, quoted } from "../format.js";

/** @typedef {{ id: string } | { key: string } | { all: true }} Selection */

/**
 * @param {string} queue
 * @param {Selection} selection
 */
function describe(queue, selection) {
  if ("id" in selection) return `dead letter ${selection.id}`;
  return ["every dead letter of ", "key" in selection ? ["key ", quoted(selection.key)] : ["queue ", quoted(queue)]];
}

/**
 * @param {string} queue
 * @param {Selection} selection
 */
export function redrive(queue, selection) {
  const open = () =>
    ask({
      title: "Redrive?",
      content: paragraph("This puts ", describe(queue, selection), " back, behind the later events of its key."),
      confirm: "Redrive",
      async action() {
        const { redriven } = await change("RedriveDeadLetters", { queue, selection });
        return `Redrove ${count(redriven, "dead letter")}.`;
      },
    });
  return button("id" in selection ? "Redrive…" : "Redrive all…", open);
}

/**
 * @param {string} queue
 * @param {Selection} selection
 */
export function purgeDead(queue, selection) {
  const open = () =>
    ask({
      title: "Purge?",
      content: paragraph("This deletes ", describe(queue, selection), ". It cannot be undone."),
      confirm: "Purge",
      destroys: true,
      async action() {
        const { purged } = await change("PurgeDeadLetters", { queue, selection });
        return `Purged ${count(purged, "dead letter")}.`;
      },
    });
  return button("id" in selection ? "Purge…" : "Purge all…", open, "danger");
}
