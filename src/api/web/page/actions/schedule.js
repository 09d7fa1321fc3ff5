// The button that deletes a schedule.

import { change } from "../api.js";
import { ask, paragraph } from "../dialog.js";
import { button } from "../dom.js";
import { quoted } from "../format.js";

/**
 * @param {string} queue
 * @param {string} name
 */
export function deleteSchedule(queue, name) {
  const open = () =>
    ask({
      title: "Delete this schedule?",
      content: paragraph(quoted(name), " pushes no more events. Those that it has pushed are still delivered."),
      confirm: "Delete",
      destroys: true,
      action: () => change("DeleteSchedule", { queue, name }).then(() => ["Deleted ", quoted(name), "."]),
    });
  return button("Delete…", open, "danger");
}
