// A queue's settings, and the nodes that lead its shards.

import { changeSetting } from "../actions/queue.js";
import { read } from "../api.js";
import { element } from "../dom.js";
import { quoted } from "../format.js";
import { mayChange } from "../session.js";
import { card, facts } from "../widgets.js";

/** @param {Api.Queue} queue */
export async function settingsView({ name: queue, settings = {} }) {
  const { leaders = [] } = await read("LocateQueue", { queue });
  const items = Object.keys(settings)
    .sort()
    .map((name) =>
      element(
        "li",
        { "data-id": name },
        element("span", { class: "faint" }, quoted(name)),
        quoted(settings[name]),
        mayChange(queue) && changeSetting(queue, name, settings[name]),
      ),
    );
  return [
    card("Settings", mayChange(queue) && changeSetting(queue), element("ul", { class: "settings" }, items)),
    // A single server has no address.
    leaders.some(Boolean) &&
      card("Leaders of its shards", null, facts(leaders.map((it, index) => [`Shard ${index}`, quoted(it || "none")]))),
  ];
}
