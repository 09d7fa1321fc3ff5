// The event that a handler is given.

import { KeylaneError } from "../errors.js";
import type { LeasedEvent } from "../generated/keylane/v1/worker.js";
import { checkTimerName, KIB, MIB, NAME_BYTES, serialize } from "../limits.js";
import { type SendOptions, toEvent } from "../producer/event.js";
import type { Call } from "./call.js";
import { Emits } from "./emits.js";
import { Failure } from "./failure.js";

// An ack that cancels this many timers still fits a request.
const MAX_CANCELS = (8 * MIB) / NAME_BYTES;

/** @internal What the consecutive events of one lease share in a call. */
export interface Run {
  call: Call;
  queue: string;
  key: string;
  token: number;
  /** The key's state before the first event, and then what each event has set, if anything. */
  states: (Buffer | undefined)[];
}

/** An event that is being handled, under its key's lease. */
export class Delivery {
  readonly key: string;
  /** The fencing token: higher than that of every earlier lease of the key. */
  readonly token: number;
  /** Increases within a key, with gaps. To make repeats harmless, skip ids that you have already applied. */
  readonly id: number;
  readonly payload: Buffer;
  readonly type: string;
  readonly headers: Record<string, string>;
  readonly dedupId: string;
  readonly pushTime: Date;
  /** The number of this attempt. The first is 1. */
  readonly attempt: number;
  /** Whether a handler may have seen this event before, even if that used no attempt. */
  readonly redelivered: boolean;
  readonly #run: Run;
  readonly #index: number;
  #cancels?: Set<string>;
  #emits?: Emits;
  #failure?: Failure;

  /** @internal */
  constructor(run: Run, index: number, event: LeasedEvent) {
    this.#run = run;
    this.#index = index;
    this.key = run.key;
    this.token = run.token;
    ({ id: this.id, payload: this.payload, type: this.type, headers: this.headers, dedupId: this.dedupId } = event);
    this.pushTime = event.pushTime!;
    this.attempt = event.attempt;
    this.redelivered = event.redelivered || event.attempt > 1;
  }

  text(): string {
    return this.payload.toString();
  }

  json(): unknown {
    return JSON.parse(this.text());
  }

  /** A copy of the key's state, or empty. In a batch, it includes what the key's earlier events have set. */
  get state(): Buffer {
    const { states } = this.#run;
    let index = Math.min(this.#index + 1, states.length - 1);
    while (!states[index]) index--;
    return Buffer.from(states[index]!);
  }

  /** @internal The state that this event has set, if any. */
  get stateToAck(): Buffer | undefined {
    return this.#run.states[this.#index + 1];
  }

  /** Replaces the key's state, atomically with the ack. It is serialized like a payload, and `""` clears it. */
  setState(value: unknown): void {
    this.#checkRunning("setState");
    this.#run.states[this.#index + 1] = serialize("the state", value, 16 * KIB);
  }

  /**
   * Fails only this event of a batch. The handler must then return normally. The key's earlier events are acked. Its
   * later events are delivered again, so skip them.
   */
  fail(reason: unknown): void {
    this.#checkRunning("fail");
    this.#failure ??= Failure.from(reason);
  }

  /** @internal */
  get failure(): Failure | undefined {
    return this.#failure;
  }

  /**
   * Cancels the key's timer of this name, atomically with the ack, and only with it. The ack follows the handler's
   * sends, so it also cancels a timer that this handler sends, or has emitted so far. The key's next event starts once
   * the ack is confirmed.
   */
  cancelTimer(name: string): void {
    this.#checkRunning("cancelTimer");
    checkTimerName(name);
    // An event without a key has no named timers.
    if (!this.key) return;
    if (this.#cancels?.size === MAX_CANCELS && !this.#cancels.has(name))
      throw new KeylaneError("INVALID", `one ack may cancel at most ${MAX_CANCELS} timers`);
    (this.#cancels ??= new Set()).add(name);
    // An ack cancels before it emits, so the server would keep such a timer.
    this.#emits?.dropTimers(this.#run.queue, this.key, name);
  }

  /** @internal The timers that the ack cancels, if there are any. */
  get cancelsToAck(): ReadonlySet<string> | undefined {
    return this.#cancels;
  }

  /**
   * Pushes an event to a queue, atomically with the ack, and only with it. The event reaches that queue exactly once,
   * and those from one key to one key arrive in order. The other arguments are those of `Producer.send`.
   *
   * Throws if the event is invalid, beyond 1,000 events or 4 MiB, and once the handler has ended.
   */
  emit(queue: string, key: string, value: unknown, options?: SendOptions): void {
    this.#checkRunning("emit");
    (this.#emits ??= new Emits()).add(queue, toEvent(key, value, options));
  }

  /** @internal The events that the ack emits, if there are any. */
  get emitsToAck(): Emits | undefined {
    return this.#emits?.events.length ? this.#emits : undefined;
  }

  #checkRunning(method: string): void {
    if (this.#run.call.hasEnded)
      throw new KeylaneError(
        "CLOSED",
        `\`${method}\` was called after its handler ended: await the code that calls it`,
      );
  }

  /**
   * Aborts when the lease is lost or the worker is cancelled. Stop then: the handler's result no longer counts. The
   * events of a batch share one signal.
   */
  get signal(): AbortSignal {
    return this.#run.call.signal;
  }
}
