// The events that a handler emits, and the limits that keep their ack valid.

import { KeylaneError } from "../errors.js";
import type { Event } from "../generated/keylane/v1/producer.js";
import type { Emit } from "../generated/keylane/v1/worker.js";
import { checkQueue, MIB } from "../limits.js";
import { checkEvent, EVENT_OVERHEAD } from "../producer/event.js";

const MAX_EMITS = 1000;
const MAX_EMIT_BYTES = 4 * MIB;

export class Emits {
  events: Emit[] = [];
  #bytes = 0;

  /** What the events count for in memory and in a request. */
  get size(): number {
    return this.#bytes + EVENT_OVERHEAD * this.events.length;
  }

  /** Throws, and adds nothing, if the event is invalid or one handler call may not emit so much. */
  add(queue: string, event: Event): void {
    checkQueue(queue);
    const bytes = this.#bytes + queue.length + checkEvent(event);
    if (this.events.length === MAX_EMITS || bytes > MAX_EMIT_BYTES) {
      const limits = `${MAX_EMITS} events and ${MAX_EMIT_BYTES} bytes`;
      throw new KeylaneError("INVALID", `a handler may emit at most ${limits} for one event: use a producer for more`);
    }
    this.events.push({ queue, event });
    this.#bytes = bytes;
  }

  /** Removes the timers of this name that go to this queue and key. */
  dropTimers(queue: string, key: string, name: string): void {
    this.events = this.events.filter(({ queue: target, event }) => {
      const matches = target === queue && event!.key === key && event!.timer?.name === name;
      if (matches) this.#bytes -= queue.length + checkEvent(event!);
      return !matches;
    });
  }

  /** Adds those of a later handler call. */
  append(later: Emits): void {
    this.events.push(...later.events);
    this.#bytes += later.#bytes;
  }
}
