// The parts that views are made of.

import { element } from "./dom.js";
import { enumName, messageOf, number, whole } from "./format.js";

/**
 * @param {string} title
 * @param {Content} tools Buttons or links, beside the title.
 * @param {Content[]} content
 */
export function card(title, tools, ...content) {
  const head = element("div", { class: "head" }, element("h2", {}, title), tools && toolbar(tools));
  return element("section", { "aria-label": title, "data-id": title }, head, content);
}

/** @param {Content[]} cards */
export const row = (...cards) => element("div", { class: "row" }, cards);

/** @param {Content[]} tools */
export const toolbar = (...tools) => element("div", { class: "tools" }, tools);

/**
 * Links of which one is current.
 * @param {string} label
 * @param {Content[]} links
 */
export const choices = (label, ...links) => element("nav", { class: "choices", "aria-label": label }, links);

/** @param {Content[]} content */
export const note = (...content) => element("p", { class: "faint" }, content);

/** @param {Content[]} content */
export const warning = (...content) => element("p", { class: "warning" }, content);

/**
 * Stands in for a part of a view that could not be read, so that the rest is still shown.
 * @param {unknown} error
 */
export const failure = (error) => warning(messageOf(error));

/** @param {string} [value] A count that should be zero. */
export const alarming = (value) => element("span", { class: number(value) > 0 && "bad" }, whole(value));

const BAD = new Set(["held", "suspect", "gone", "silent", "incomplete", "banned", "no leader"]);
const GOOD = new Set(["ready", "leased", "in-flight", "active", "leader", "in sync", "settled"]);
const PLAIN = new Set(["empty", "voter"]);

/** @param {string} status An enum's value, or a plain word. */
export function badge(status) {
  const name = enumName(status);
  const tone = BAD.has(name) ? "bad" : GOOD.has(name) ? "good" : PLAIN.has(name) ? "faint" : "waiting";
  return element("span", { class: `badge ${tone}` }, name);
}

/** @param {([string, Content] | false)[]} pairs */
export function facts(pairs) {
  const items = pairs.map((it) => it && element("div", {}, element("dt", {}, it[0]), element("dd", {}, it[1])));
  return element("dl", {}, items);
}

/**
 * A heading, what makes an item's cell, and the cell's class.
 * @template Item
 * @typedef {[string, (item: Item) => Content, ("number" | "text" | "actions")?]} Column
 */

/**
 * @template Item
 * @param {Item[] | undefined} items
 * @param {(item: Item) => string | undefined} idOf
 * @param {(Column<Item> | false)[]} columns
 * @param {string} ifEmpty
 */
export function table(items, idOf, columns, ifEmpty) {
  if (!items?.length) return note(ifEmpty);
  const shown = columns.filter((column) => column !== false);
  const head = shown.map(([heading, , kind]) => element("th", { class: kind }, element("span", {}, heading)));
  const rows = items.map((item) => {
    const cells = shown.map(([heading, cell, kind]) =>
      element("td", { class: kind, "data-label": heading }, cell(item)),
    );
    return element("tr", { "data-id": idOf(item) }, cells);
  });
  return element("table", {}, element("thead", {}, element("tr", {}, head)), element("tbody", {}, rows));
}
