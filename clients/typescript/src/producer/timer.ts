// The timer of an event, and its checks.

import { KeylaneError } from "../errors.js";
import type * as pb from "../generated/keylane/v1/producer.js";
import { checkNames, checkText, LONGEST_DELAY_MS, NAME_BYTES, toDelay } from "../limits.js";

/**
 * When an event joins its key's lane: after `afterMs`, or at the time `at`. A time in the past means now. A timer with
 * a `name` replaces its key's timer of that name, and can be cancelled.
 */
export type Timer = { name?: string } & ({ afterMs: number; at?: undefined } | { at: Date; afterMs?: undefined });

// A day less than the server allows, because the server's clock may be behind this one.
const FURTHEST_TIMER_MS = LONGEST_DELAY_MS - 24 * 3600 * 1000;

/** Returns the timer as the protocol has it. Throws if the server would refuse it for this event. */
export function toTimer(timer: Timer, { key, delay }: pb.Event): pb.Timer {
  checkNames("a timer", timer, ["name", "afterMs", "at"]);
  const { name = "", afterMs, at } = timer;
  if (delay) throw new KeylaneError("INVALID", "an event cannot have both a timer and a delay: drop one");
  if (checkText("the timer's name", name, NAME_BYTES) && !key)
    throw new KeylaneError("INVALID", "a timer with a name needs a key: give the event one");
  if ((afterMs === undefined) === (at === undefined))
    throw new KeylaneError("INVALID", "a timer needs exactly one of `afterMs` and `at`");
  if (afterMs !== undefined) return { name, after: toDelay(afterMs, "the timer's `afterMs`") };
  if (!(at instanceof Date)) throw new TypeError(`the timer's \`at\` must be a Date, not ${typeof at}`);
  // An invalid date fails this comparison too.
  if (!(at.getTime() <= Date.now() + FURTHEST_TIMER_MS))
    throw new KeylaneError("INVALID", `the timer's \`at\` is ${at.toUTCString()}, and may be at most ten years ahead`);
  // A copy, since the event is encoded later. Every time in the past means now, so none need be negative.
  return { name, at: new Date(Math.max(at.getTime(), 0)) };
}
