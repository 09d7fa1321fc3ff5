// An event that is sent or emitted, and its checks.

import type { Event } from "../generated/keylane/v1/producer.js";
import { checkNames, checkRange, checkSize, checkText, KIB, MIB, NAME_BYTES, serialize, toDelay } from "../limits.js";
import { injectContext } from "../tracing.js";
import { type Timer, toTimer } from "./timer.js";

/** What an event counts for in a buffer, beyond its fields. */
export const EVENT_OVERHEAD = 400;

export interface SendOptions {
  type?: string;
  headers?: Record<string, string>;
  /** An event with the same key and `dedupId` as a recent one is stored only once. */
  dedupId?: string;
  /** The event is not delivered before this has passed, and its key's later events wait behind it. */
  delayMs?: number;
  /** The event waits outside its lane, and blocks nothing. It cannot be combined with `delayMs`. */
  timer?: Timer;
}

const OPTIONS = ["type", "headers", "dedupId", "delayMs", "timer"];

/** Returns an event that shares nothing with the arguments, and has the current trace context. */
export function toEvent(key: string, value: unknown, options: SendOptions = {}): Event {
  checkNames("an event's options", options, OPTIONS);
  const { type = "", headers, dedupId = "", delayMs, timer } = options;
  const event: Event = {
    key,
    payload: serialize("the payload", value, MIB),
    type,
    headers: { ...headers },
    dedupId,
    delay: delayMs === undefined || delayMs === 0 ? undefined : toDelay(delayMs),
    position: undefined,
    deadReason: "",
    timer: undefined,
  };
  if (timer) event.timer = toTimer(timer, event);
  injectContext(event.headers);
  return event;
}

/** Returns the size of the event's fields. Throws if one exceeds its limit. */
export function checkEvent({ key, payload, type, dedupId, headers, timer }: Event): number {
  const names = Object.keys(headers);
  checkRange("the number of headers", names.length, 0, 64, "INVALID");
  let size = 0;
  for (const name of names)
    size += checkText("a header's name", name, MIB) + checkText("a header's value", headers[name]!, MIB);
  checkSize("the headers' total size", size, 16 * KIB);
  size += checkText("the key", key, KIB) + checkText("the type", type, NAME_BYTES);
  if (timer) size += Buffer.byteLength(timer.name);
  return size + checkText("the dedupId", dedupId, NAME_BYTES) + payload.length;
}
