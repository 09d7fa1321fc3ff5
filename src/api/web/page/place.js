// The address's fragment, which says what is shown. It can select a view, but never start an action.

import { element } from "./dom.js";
import { quoted } from "./format.js";

/** @returns {Place} */
export const currentPlace = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** @param {Place} place */
export function fragment(place) {
  return `#${new URLSearchParams(Object.entries(place).filter(([, value]) => value))}`;
}

/** @param {Place} place */
export function go(place) {
  location.hash = fragment(place);
}

/**
 * @param {Place} place
 * @param {Content} content
 * @param {boolean} [isCurrent]
 */
export function link(place, content, isCurrent) {
  return element("a", { href: fragment(place), "aria-current": isCurrent && "true" }, content);
}

/** @param {string} queue */
export const queueLink = (queue) => link({ queue }, quoted(queue));

/**
 * @param {string} queue
 * @param {string} [key]
 */
export const keyLink = (queue, key) => (key ? link({ queue, key }, quoted(key)) : "(no key)");
