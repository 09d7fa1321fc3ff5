// The server's limits. Checking them here makes a bad value fail at once, without failing the rest of its batch.

import { KeylaneError, type ErrorCode } from "./errors.js";
import type { Duration } from "./generated/google/protobuf/duration.js";

export const KIB = 1 << 10;
export const MIB = 1 << 20;
export const NAME_BYTES = 256;
export const LONGEST_DELAY_MS = 10 * 366 * 24 * 3600 * 1000;

/** Returns `value`. Throws if it is not a whole number in the range. */
export function checkRange(what: string, value: number, min: number, max: number, code: ErrorCode = "CONFIG"): number {
  if (Number.isInteger(value) && value >= min && value <= max) return value;
  throw new KeylaneError(code, `${what} is ${value}, and must be a whole number from ${min} to ${max}`);
}

/** Throws unless `options` is an object with only these properties. In JavaScript, a misspelt one would be ignored. */
export function checkNames(what: string, options: unknown, names: readonly string[]): void {
  if (typeof options !== "object" || !options)
    throw new TypeError(`${what} must be an object with ${names.join(", ")}`);
  for (const name in options)
    if (!names.includes(name)) throw new TypeError(`${what} cannot have ${name}: use ${names.join(", ")}`);
}

export function checkSize(what: string, size: number, limit: number): number {
  if (size > limit) throw new KeylaneError("INVALID", `${what} is ${size} bytes, and may be at most ${limit}`);
  return size;
}

/** Returns the size of `text` as UTF-8. */
export function checkText(what: string, text: string, limit: number): number {
  if (typeof text !== "string") throw new TypeError(`${what} must be a string, not ${typeof text}`);
  if (!text.isWellFormed()) throw new KeylaneError("INVALID", `${what} has a lone surrogate, which UTF-8 cannot carry`);
  return text ? checkSize(what, Buffer.byteLength(text), limit) : 0;
}

export function checkQueue(name: string): void {
  if (checkText("the queue's name", name, 128) && /^\w[\w.:-]*$/.test(name)) return;
  const rule = "use letters, digits and _, and after the first also - . :";
  throw new KeylaneError("INVALID", `${JSON.stringify(name)} is not a queue name: ${rule}`);
}

export function checkTimerName(name: string): void {
  if (checkText("the timer's name", name, NAME_BYTES)) return;
  throw new KeylaneError("INVALID", "the timer's name is empty: only named timers can be cancelled");
}

export function toDelay(ms: number, what = "the delay in milliseconds"): Duration {
  const whole = checkRange(what, Math.ceil(ms), 0, LONGEST_DELAY_MS, "INVALID");
  return { seconds: Math.floor(whole / 1000), nanos: (whole % 1000) * 1e6 };
}

/** Returns a copy of bytes, a string as UTF-8, and anything else as JSON. */
export function serialize(what: string, value: unknown, limit: number): Buffer {
  let bytes: Buffer;
  if (typeof value === "string") bytes = Buffer.from(value);
  else if (value instanceof Uint8Array) bytes = Buffer.from(value);
  else if (ArrayBuffer.isView(value))
    bytes = Buffer.from(new Uint8Array(value.buffer, value.byteOffset, value.byteLength));
  else if (value instanceof ArrayBuffer) bytes = Buffer.from(value.slice(0));
  else {
    const json = JSON.stringify(value) as string | undefined;
    if (json === undefined) throw new TypeError(`${what} must be bytes, a string or a JSON value, not ${typeof value}`);
    bytes = Buffer.from(json);
  }
  checkSize(what, bytes.length, limit);
  return bytes;
}
