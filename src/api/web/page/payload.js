// Shows and edits payloads and key state. The server sends and takes them in base64.

import { show } from "./dialog.js";
import { element } from "./dom.js";
import { size, time, visible } from "./format.js";
import { facts, note } from "./widgets.js";

const PREVIEW_CHARACTERS = 120;

/** @param {string} base64 */
const byteCount = (base64) => Math.floor((base64.replace(/=+$/, "").length * 3) / 4);

/**
 * Returns undefined if the bytes are not UTF-8.
 * @param {string} base64
 * @param {boolean} [isPrefix] The bytes may end within a character.
 */
function decode(base64, isPrefix = false) {
  const bytes = Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0));
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes, { stream: isPrefix });
  } catch {
    return undefined;
  }
}

/** @param {string} text */
function encode(text) {
  return btoa(Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join(""));
}

/** The start of a payload, on one line. */
export function preview(base64 = "") {
  const start = base64.slice(0, (PREVIEW_CHARACTERS / 3) * 4);
  const isCut = start.length < base64.length;
  const text = decode(start, isCut);
  if (!text) return element("span", { class: "faint" }, base64 ? `${size(byteCount(base64))}, not text` : "empty");
  return element("code", {}, visible(text.replace(/\s*\n\s*/g, " ")), isCut && "…");
}

/** A whole payload: as it is if it is text, and otherwise in base64. */
export function wholePayload(base64 = "") {
  const text = decode(base64);
  const form = text === undefined ? ", not text, shown in base64" : "";
  return [
    element("pre", { tabindex: 0 }, text === undefined ? base64 : visible(text, "\n\t")),
    note(size(byteCount(base64)), form),
  ];
}

/** @param {Api.StoredEvent} event */
export function showEvent({ id, key, type, pushTime, dedupId, headers = {}, payload }) {
  const lines = Object.entries(headers).map(([name, value]) => visible(`${name}: ${value}`));
  show(`Event ${id}`, [
    facts([
      ["Key", visible(key ?? "(no key)")],
      ["Pushed", time(pushTime)],
      !!type && ["Type", visible(type)],
      !!dedupId && ["Dedup id", visible(dedupId)],
    ]),
    lines.length > 0 && [element("h3", {}, "Headers"), element("pre", {}, lines.join("\n"))],
    element("h3", {}, "Payload"),
    wholePayload(payload),
  ]);
}

/** A dialog's fields for a payload. `payloadFrom` reads them. */
export function payloadFields(base64 = "") {
  const text = decode(base64);
  // A text area would drop carriage returns, and hide other control characters.
  const isPlain = text !== undefined && visible(text, "\n\t") === text;
  const area = element("textarea", { name: "payload", rows: 8, spellcheck: "false" }, isPlain ? text : base64);
  const box = element("input", { type: "checkbox", name: "base64", checked: !isPlain });
  return [
    element("label", {}, element("span", {}, "Payload"), area),
    element("label", { class: "check" }, box, "This is base64"),
  ];
}

/** @param {Record<string, string>} values */
export function payloadFrom({ payload = "", base64 }) {
  return base64 ? payload.replace(/\s/g, "") : encode(payload);
}
