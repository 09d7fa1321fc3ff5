// Turns the server's values into text.

import { element } from "./dom.js";

/** Characters that would hide or reorder the text around them. */
const HIDDEN = /[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu;

/**
 * Users' text, with its hidden characters spelled out.
 * @param {string} text
 * @param {string} [kept] Control characters to leave as they are.
 */
export function visible(text, kept = "") {
  return text.replace(HIDDEN, (it) => (kept.includes(it) ? it : `\\u{${it.charCodeAt(0).toString(16)}}`));
}

/** Users' text, set apart from the sentence around it. */
export const quoted = (text = "") => element("bdi", {}, visible(text));

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const BRIEF = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

/** @param {string | number} [value] */
export const number = (value = 0) => Number(value);

/** @param {string | number} [value] */
export const whole = (value) => WHOLE.format(number(value));

/** "1.23K" */
export const brief = (value = 0) => BRIEF.format(value);

/**
 * "1 event", "2 events"
 * @param {string | number | undefined} value
 * @param {string} noun
 */
export const count = (value, noun) => `${whole(value)} ${noun}${number(value) === 1 ? "" : "s"}`;

/** Reads a `Duration`, such as "1.5s". */
export const seconds = (text = "0s") => parseFloat(text);

/** @type {[number, string][]} */
const TIME_UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
  [1, "s"],
];

/** @param {string | number} [value] A `Duration`, or seconds. */
export function duration(value) {
  const length = typeof value === "number" ? value : seconds(value);
  if (length > 0 && length < 1) return `${Math.round(length * 1000)}ms`;
  const [size, unit] = TIME_UNITS.find(([size]) => length >= size) ?? [1, "s"];
  return `${+(length / size).toFixed(1)}${unit}`;
}

/** @param {string | number} [value] */
export function size(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, number(value))) / 10));
  return `${+(number(value) / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/**
 * A `Timestamp` in the browser's time zone.
 * @param {string} [stamp]
 */
export const time = (stamp) => stamp && element("time", { title: stamp }, TIME.format(new Date(stamp)));

/**
 * `KEY_STATUS_NO_WORKER` becomes `no-worker`.
 * @param {string | number} name A newer node's value arrives as a number.
 */
export function enumName(name) {
  const bare = String(name).replace(/^(KEY_STATUS|WORKER_STATUS|ROLE|LIMIT)_/, "");
  return bare.toLowerCase().replaceAll("_", "-");
}

/** @param {unknown} error */
export const messageOf = (error) => visible(error instanceof Error ? error.message : String(error));
