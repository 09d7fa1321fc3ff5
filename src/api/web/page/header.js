// The top of the page: where the visitor is, the search box, who they are, and the tabs.

import { button, element, form } from "./dom.js";
import { quoted } from "./format.js";
import { go, link } from "./place.js";
import { endSession, mayChange, session, token } from "./session.js";
import { toolbar } from "./widgets.js";

const SERVER_TABS = { "": "Queues", cluster: "Cluster" };
const QUEUE_TABS = {
  "": "Overview",
  keys: "Keys",
  dead: "Dead letters",
  workers: "Workers",
  tenants: "Tenants",
  timers: "Timers",
  schedules: "Schedules",
  history: "History",
  settings: "Settings",
};

/** @param {Place} place */
export function header(place) {
  const { queue, key } = place;
  if (!session()) return element("div", { class: "bar" }, element("h1", {}, "Keylane"));
  const trail = [
    link({}, "Keylane"),
    queue && [link({ queue }, quoted(queue)), key && link({ queue, key }, quoted(key))],
  ];
  const current = place.tab ?? (queue && key ? "keys" : "");
  const tabs = Object.entries(queue ? QUEUE_TABS : SERVER_TABS).map(([tab, label]) =>
    link({ queue, tab }, label, tab === current),
  );
  return [
    element("div", { class: "bar" }, element("h1", {}, trail), toolbar(search(place), visitor(place))),
    element("nav", { class: "tabs", "aria-label": "Views" }, tabs),
  ];
}

/** @param {Place} place */
function search({ queue, name }) {
  const label = queue ? "Find a key" : "Find a queue";
  const attributes = { id: "search", type: "search", name: "text", "aria-label": label, placeholder: label };
  const input = element("input", { ...attributes, value: name, required: !!queue, autocapitalize: "off" });
  /** @param {Record<string, string>} values */
  const find = ({ text }) => go(queue ? { queue, key: text } : { name: text });
  return form(`search ${queue}`, find, input, element("button", {}, "Find"));
}

/** @param {Place} place */
function visitor({ queue }) {
  const { name, admin = [] } = session() ?? {};
  const isReadOnly = queue ? !mayChange(queue) : admin.length === 0;
  return [
    isReadOnly && element("span", { class: "badge faint" }, "read-only"),
    name && element("span", { class: "faint" }, quoted(name)),
    token() && button("Sign out", signOut),
  ];
}

function signOut() {
  endSession();
  // Nothing that was read with the token stays in memory.
  location.reload();
}
