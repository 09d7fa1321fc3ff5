// The error with which a handler chooses what happens to its event.

import { inspect } from "node:util";
import { KeylaneError } from "../errors.js";
import { DelayScope } from "../generated/keylane/v1/worker.js";
import { toDelay } from "../limits.js";

/** What waits when an event is postponed: its key, every key of its tenant, or every key of the queue. */
export type PostponeScope = "key" | "tenant" | "queue";

const SCOPES = { key: DelayScope.UNSPECIFIED, tenant: DelayScope.TENANT, queue: DelayScope.QUEUE };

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

  /** @internal Converts whatever a handler has thrown, or passed to `fail`. */
  static from(error: unknown): Failure {
    if (error instanceof Failure) return error;
    if (error instanceof Error) return new Failure(`${error.name}: ${error.message}`);
    return new Failure(typeof error === "string" ? error : inspect(error));
  }

  /** The event is not retried. The queue's `on_exhausted` applies at once. */
  static giveUp(reason: string): Failure {
    return Object.assign(new Failure(reason), { action: "give up" });
  }
}
