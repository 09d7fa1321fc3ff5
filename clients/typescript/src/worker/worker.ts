// The worker: it runs handlers on the inbox's events, and stops when it is told to.

import { hostname } from "node:os";
import { inspect, types } from "node:util";
import { Hello } from "../generated/keylane/v1/worker.js";
import { checkNames, checkQueue, checkRange, checkText, NAME_BYTES } from "../limits.js";
import { HandlerSends } from "../producer/confirmation.js";
import { abortable } from "../producer/producer.js";
import type { Servers } from "../servers.js";
import { TIME_SLICE_MS } from "../stream.js";
import { inSpan, isTraced } from "../tracing.js";
import type { Delivery } from "./delivery.js";
import { Failure } from "./failure.js";
import { type Batch, Inbox } from "./inbox.js";

export interface WorkerOptions {
  /** How many handlers run at once. The default is 16, or 1 for `runBatches`. */
  concurrency?: number;
  /** The name that operators see. The default is `HOST-PID`. */
  name?: string;
  /** The most events that the worker holds. The default is 20,000. */
  maxInbox?: number;
  /** Take only keys that have an event of at least this priority. */
  minPriority?: number;
}

/** Without either signal, the first SIGTERM or SIGINT drains the worker, and the second cancels it. */
export interface RunOptions {
  /** Drains the worker: running handlers finish, and the other events go to other workers. */
  signal?: AbortSignal;
  /** Cancels the worker: it drains, and also aborts each running event's `signal`. */
  cancelSignal?: AbortSignal;
}

/** Returning acks the event, and throwing fails it. The worker awaits a promise. */
export type Handler = (event: Delivery) => unknown;

/**
 * Returning acks the events, except those that `event.fail` has failed. After a throw none is acked, and the batches get
 * a quarter as large with each attempt, until the bad event is alone. Only then can it run out of attempts.
 */
export type BatchHandler = (events: Delivery[]) => unknown;

/** Handles a queue's events, each key's in order and in one handler at a time. */
export class Worker {
  readonly #servers: Servers;
  /** Its concurrency is 0 if the user has not chosen one. */
  readonly #hello: Hello;

  /** @internal */
  constructor(servers: Servers, queue: string, options: WorkerOptions) {
    checkNames("the worker's options", options, ["concurrency", "name", "maxInbox", "minPriority"]);
    const { concurrency, name = `${hostname()}-${process.pid}`, maxInbox = 20_000, minPriority = 0 } = options;
    checkQueue(queue);
    checkText("the worker's name", name, NAME_BYTES);
    checkRange("maxInbox", maxInbox, 1, 100_000);
    checkRange("minPriority", minPriority, 0, 9);
    checkRange("concurrency", concurrency ?? 1, 1, maxInbox);
    this.#servers = servers;
    this.#hello = Hello.create({ queue, worker: name, concurrency, maxInbox, minPriority });
  }

  /** Resolves once the worker has stopped and its acks are durable. Rejects if the server refuses it for good. */
  async run(handler: Handler, options?: RunOptions): Promise<void> {
    checkHandler(handler);
    return this.#run(1, 1, 16, (events) => handler(events[0]!), options);
  }

  /** Like `run`, but the handler gets up to `maxEvents` consecutive events of one key. */
  async runPerKey(maxEvents: number, handler: BatchHandler, options?: RunOptions): Promise<void> {
    checkHandler(handler);
    return this.#run(maxEvents, 1, 16, (events) => handler([...events]), options);
  }

  /** Like `run`, but the handler gets up to `maxEvents` events of any keys, each key's in order. */
  async runBatches(maxEvents: number, handler: BatchHandler, options?: RunOptions): Promise<void> {
    checkHandler(handler);
    return this.#run(maxEvents, maxEvents, 1, (events) => handler([...events]), options);
  }

  async #run(
    events: number,
    keys: number,
    defaultConcurrency: number,
    handler: BatchHandler,
    options: RunOptions = {},
  ): Promise<void> {
    const { queue, maxInbox } = this.#hello;
    checkRange("maxEvents", events, 1, maxInbox);
    checkNames("the options of run", options, ["signal", "cancelSignal"]);
    const { signal, cancelSignal } = options;
    if (signal?.aborted || cancelSignal?.aborted) return;
    const maxCalls = this.#hello.concurrency || defaultConcurrency;
    const concurrency = Math.min(maxCalls * keys, maxInbox);
    const hello = { ...this.#hello, concurrency, batch: events > 1 ? { events, keys } : undefined };
    const { inbox, stopped } = new HandlerPool(this.#servers, hello, maxCalls, handler);
    const drain = (): void => inbox.drain();
    const cancel = (): void => inbox.cancelHandlers();
    let interrupts = 0;
    const interrupt = (): void => {
      if (!interrupts++) {
        if (inbox.isBusy)
          this.#servers.warn(`the worker of ${queue} waits for its handlers: signal again to cancel them`);
        return drain();
      }
      cancel();
      // A third one ends the process, in case a handler ignores its signal.
      process.off("SIGTERM", interrupt).off("SIGINT", interrupt);
    };
    if (!signal && !cancelSignal) process.on("SIGTERM", interrupt).on("SIGINT", interrupt);
    signal?.addEventListener("abort", drain);
    cancelSignal?.addEventListener("abort", cancel);
    try {
      await stopped;
    } finally {
      process.off("SIGTERM", interrupt).off("SIGINT", interrupt);
      signal?.removeEventListener("abort", drain);
      cancelSignal?.removeEventListener("abort", cancel);
    }
  }
}

function checkHandler(handler: unknown): void {
  // Calling a generator function runs none of its code, so every event would be acked unhandled.
  if (typeof handler !== "function" || types.isGeneratorFunction(handler))
    throw new TypeError("the handler must be a plain or async function");
}

/** Keeps up to `maxCalls` handlers busy, and lets the event loop do I/O between time slices. */
class HandlerPool {
  inbox!: Inbox;
  readonly stopped: Promise<void>;
  #active = 0;
  #sliceEndsAt = 0;

  constructor(
    private readonly servers: Servers,
    private readonly hello: Hello,
    private readonly maxCalls: number,
    private readonly handler: BatchHandler,
  ) {
    this.stopped = new Promise((resolve, reject) => {
      this.inbox = new Inbox(
        servers,
        hello,
        () => this.#start(),
        (error) => (error ? reject(error) : resolve()),
      );
      this.inbox.wake();
    });
  }

  #start(): void {
    this.#sliceEndsAt = performance.now() + TIME_SLICE_MS;
    let batch: Batch | undefined;
    while (this.#active < this.maxCalls && (batch = this.#take(performance.now()))) void this.#work(batch);
  }

  #take(now: number): Batch | undefined {
    if (now < this.#sliceEndsAt) return this.inbox.take(now);
    this.inbox.wake();
    return undefined;
  }

  /** Handles events until none is ready or the time slice is over. */
  async #work(batch: Batch | undefined): Promise<void> {
    this.#active++;
    while (batch) {
      const sends = new HandlerSends();
      let failure: Failure | undefined;
      try {
        const result = await HandlerSends.current.run(sends, this.#call, batch.events);
        // The handler meant to throw it, and an ack would lose the event.
        if (result instanceof Error) throw result;
      } catch (error) {
        failure = this.#failureOf(batch, error);
      }
      batch.call.hasEnded = sends.isSealed = true;
      const now = performance.now();
      if (sends.pending || sends.unread) void this.#finishAfterSends(batch, sends, failure);
      else this.inbox.finish(batch, failure, now);
      batch = this.#take(now);
    }
    this.#active--;
  }

  readonly #call = (events: Delivery[]): unknown => {
    const { handler, hello } = this;
    return events.some(isTraced) ? inSpan(hello.queue, events, () => handler(events)) : handler(events);
  };

  /** The keys wait until the handler's sends have outcomes, but the handler's place is free. */
  async #finishAfterSends(batch: Batch, sends: HandlerSends, failure?: Failure): Promise<void> {
    // After an abort, the inbox hands the events back.
    await abortable(sends.done(), batch.call.signal).catch(() => undefined);
    const [unread] = sends.unread ?? [];
    if (unread)
      failure ??= this.#failureOf(
        batch,
        new Error(`a send of the handler failed: ${(unread.outcome as Error).message}`),
      );
    // The failures are reported now, so the process need not report them when it exits.
    for (const entry of sends.unread ?? []) void entry.catch(() => undefined);
    this.inbox.finish(batch, failure, performance.now());
  }

  #failureOf({ call, events }: Batch, error: unknown): Failure {
    if (!(error instanceof Failure || call.isAborted)) {
      const { id, key, attempt } = events[0]!;
      const others = events.length > 1 ? ` and ${events.length - 1} more` : "";
      const where = `event ${id} of key ${JSON.stringify(key)} (attempt ${attempt})${others}`;
      this.servers.warn(`the handler of ${this.hello.queue} failed at ${where}: ${inspect(error)}`);
    }
    return Failure.from(error);
  }
}
