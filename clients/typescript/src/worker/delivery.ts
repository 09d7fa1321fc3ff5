// The event that a handler is given, and the error with which it chooses the event's fate.

import { KeylaneError } from "../errors.js";
import { DelayScope, type LeasedEvent } from "../generated/keylane/v1/worker.js";
import { checkTimerName, KIB, MIB, NAME_BYTES, serialize, toDelay } from "../limits.js";
import { type SendOptions, toEvent } from "../producer/event.js";
import { Emits } from "./emits.js";

/** What waits when an event is postponed: its key, every key of its tenant, or every key of the queue. */
export type PostponeScope = "key" | "tenant" | "queue";

const SCOPES = { key: DelayScope.UNSPECIFIED, tenant: DelayScope.TENANT, queue: DelayScope.QUEUE };
// An ack that cancels this many timers still fits a request.
const MAX_CANCELS = (8 * MIB) / NAME_BYTES;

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
  readonly #queue: string;
  #state: Buffer;
  #cancels?: Set<string>;
  #emits?: Emits;
  #hasEnded = false;
  // Made on first use, because it costs more than the rest of an event.
  #controller?: AbortController;
  #abortReason?: Error;

  /** @internal */
  constructor(queue: string, key: string, token: number, state: Buffer, event: LeasedEvent) {
    this.#queue = queue;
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
    this.#emits?.dropTimers(this.#queue, this.key, name);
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

  /** @internal The handler has ended, so nothing more can join the ack. */
  end(): void {
    this.#hasEnded = true;
  }

  #checkRunning(method: string): void {
    if (this.#hasEnded)
      throw new KeylaneError(
        "CLOSED",
        `\`${method}\` was called after its handler ended: await the code that calls it`,
      );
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
  /** @internal */
  scope: DelayScope = DelayScope.UNSPECIFIED;

  /** The event uses an attempt, and comes again after `retryInMs` or the queue's backoff. */
  constructor(reason: string, { retryInMs }: { retryInMs?: number } = {}) {
    super(reason);
    if (retryInMs !== undefined) this.delay = toDelay(retryInMs);
  }

  /** The event comes again after this long, and uses no attempt. With a wider `scope`, other keys wait as well. */
  static postpone(delayMs: number, { scope = "key" }: { scope?: PostponeScope } = {}): Failure {
    if (!Object.hasOwn(SCOPES, scope))
      throw new KeylaneError("INVALID", `the scope must be one of ${Object.keys(SCOPES).join(", ")}`);
    return Object.assign(new Failure("postponed", { retryInMs: delayMs }), {
      action: "postpone",
      scope: SCOPES[scope],
    });
  }

  /** The event is not retried. The queue's `on_exhausted` applies at once. */
  static giveUp(reason: string): Failure {
    return Object.assign(new Failure(reason), { action: "give up" });
  }
}
