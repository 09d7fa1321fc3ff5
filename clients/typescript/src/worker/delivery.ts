// The event that a handler is given, and the error with which it chooses the event's fate.

import type { LeasedEvent } from "../generated/keylane/v1/worker.js";
import { KIB, serialize, toDelay } from "../limits.js";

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
  #state: Buffer;
  // Made on first use, because it costs more than the rest of an event.
  #controller?: AbortController;
  #abortReason?: Error;

  /** @internal */
  constructor(key: string, token: number, state: Buffer, event: LeasedEvent) {
    this.key = key;
    this.token = token;
    this.#state = state;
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

  /** A copy of the key's state. It is empty if the key has none. */
  get state(): Buffer {
    return Buffer.from(this.#state);
  }

  /** @internal The state that the ack carries. Unless `setState` was called, this is the lease's own buffer. */
  get stateToAck(): Buffer {
    return this.#state;
  }

  /** Replaces the key's state, atomically with the ack. It is serialized like a payload, and `""` clears it. */
  setState(value: unknown): void {
    this.#state = serialize("the state", value, 16 * KIB);
  }

  /** Aborts when the lease is lost or the worker is cancelled. Stop then: the handler's result no longer counts. */
  get signal(): AbortSignal {
    this.#controller ??= new AbortController();
    if (this.#abortReason) this.#controller.abort(this.#abortReason);
    return this.#controller.signal;
  }

  /** @internal Whether the lease is lost or the worker is cancelled, even if the handler never read `signal`. */
  get isAborted(): boolean {
    return this.#abortReason !== undefined;
  }

  /** @internal */
  abort(reason: Error): void {
    this.#abortReason ??= reason;
    this.#controller?.abort(reason);
  }
}

/** Throw this to choose what becomes of an event. Any other error acts as a plain `Failure`, and is also logged. */
export class Failure extends Error {
  override readonly name = "Failure";
  /** @internal */
  action: "retry" | "postpone" | "give up" = "retry";
  /** @internal */
  readonly delay?: ReturnType<typeof toDelay>;

  /** The event uses an attempt, and comes again after `retryInMs` or the queue's backoff. */
  constructor(reason: string, { retryInMs }: { retryInMs?: number } = {}) {
    super(reason);
    if (retryInMs !== undefined) this.delay = toDelay(retryInMs);
  }

  /** The event comes again after this long, and uses no attempt. */
  static postpone(delayMs: number): Failure {
    return Object.assign(new Failure("postponed", { retryInMs: delayMs }), { action: "postpone" });
  }

  /** The event is not retried. The queue's `on_exhausted` applies at once. */
  static giveUp(reason: string): Failure {
    return Object.assign(new Failure(reason), { action: "give up" });
  }
}
