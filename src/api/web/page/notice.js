// Says what an action has done.

import { byId, element } from "./dom.js";
import { messageOf } from "./format.js";

const SHOWN_FOR = 8000;

/** @type {ReturnType<typeof setTimeout> | undefined} */
let timer;

/** @param {Content} content */
export function announce(content) {
  clearTimeout(timer);
  byId("notice").replaceChildren(element("span", {}, content));
  timer = setTimeout(clearNotice, SHOWN_FOR);
}

/**
 * A failure stays until the next action or view.
 * @param {unknown} error
 */
export function announceFailure(error) {
  // The page has abandoned a read, because the view changed.
  if (error instanceof DOMException && error.name === "AbortError") return;
  clearTimeout(timer);
  byId("notice").replaceChildren(element("span", { class: "failed" }, messageOf(error)));
}

export function clearNotice() {
  byId("notice").replaceChildren();
}
