// The worker: it runs handlers on the inbox's events, and stops when it is told to.

import { hostname } from "node:os";
import { inspect } from "node:util";
import { Hello } from "../generated/keylane/v1/worker.js";
import { checkQueue, checkRange, checkText, NAME_BYTES } from "../limits.js";
import { HandlerSends } from "../producer/confirmation.js";
import { abortable } from "../producer/producer.js";
import type { Servers } from "../servers.js";
import { TIME_SLICE_MS } from "../stream.js";
import { inSpan } from "../tracing.js";
import { type Delivery, Failure } from "./delivery.js";
import { Inbox } from "./inbox.js";
import type { Lease } from "./lease.js";

export interface WorkerOptions {
  /** How many handlers run at once. The default is 16. */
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

/** Handles a queue's events, each key's in order and one at a time. */
export class Worker {
  readonly #servers: Servers;
  readonly #hello: Hello;

  /** @internal */
  constructor(servers: Servers, queue: string, options: WorkerOptions) {
    const { name = `${hostname()}-${process.pid}`, maxInbox = 20_000, minPriority = 0 } = options;
    checkQueue(queue);
    checkText("the worker's name", name, NAME_BYTES);
    checkRange("maxInbox", maxInbox, 1, 100_000);
    checkRange("minPriority", minPriority, 0, 9);
    const concurrency = checkRange("concurrency", options.concurrency ?? Math.min(16, maxInbox), 1, maxInbox);
    this.#servers = servers;
    this.#hello = Hello.create({ queue, worker: name, concurrency, maxInbox, minPriority });
  }

  /** Resolves once the worker has stopped and its acks are durable. Rejects if the server refuses it for good. */
  async run(handler: Handler, { signal, cancelSignal }: RunOptions = {}): Promise<void> {
    if (typeof handler !== "function") throw new TypeError("the handler must be a function");
    if (signal?.aborted || cancelSignal?.aborted) return;
    const { inbox, stopped } = new HandlerPool(this.#servers, this.#hello, handler);
    const drain = (): void => inbox.drain();
    const cancel = (): void => inbox.cancelHandlers();
    let interrupts = 0;
    const interrupt = (): void => {
      if (!interrupts++) return drain();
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

/** Keeps up to `concurrency` handlers busy, and lets the event loop do I/O between time slices. */
class HandlerPool {
  inbox!: Inbox;
  readonly stopped: Promise<void>;
  #active = 0;
  #sliceEndsAt = 0;

  constructor(
    private readonly servers: Servers,
    private readonly hello: Hello,
    private readonly handler: Handler,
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
    let lease: Lease | undefined;
    while (this.#active < this.hello.concurrency && (lease = this.#take(performance.now()))) void this.#work(lease);
  }

  #take(now: number): Lease | undefined {
    if (now < this.#sliceEndsAt) return this.inbox.take(now);
    this.inbox.wake();
    return undefined;
  }

  /** Handles events until none is ready or the time slice is over. */
  async #work(lease: Lease | undefined): Promise<void> {
    this.#active++;
    while (lease) {
      const event = lease.running!;
      const sends = new HandlerSends();
      let failure: Failure | undefined;
      try {
        await HandlerSends.current.run(sends, this.#call, event);
      } catch (error) {
        failure = this.#failureOf(event, error);
      }
      event.end();
      sends.isSealed = true;
      const now = performance.now();
      if (sends.pending || sends.unread) void this.#finishAfterSends(lease, sends, failure);
      else this.inbox.finish(lease, failure, now);
      lease = this.#take(now);
    }
    this.#active--;
  }

  readonly #call = (event: Delivery): unknown => {
    const { handler, hello } = this;
    return event.headers.traceparent ? inSpan(hello.queue, event.headers, () => handler(event)) : handler(event);
  };

  /** The key waits until the handler's sends have outcomes, but the handler's place is free. */
  async #finishAfterSends(lease: Lease, sends: HandlerSends, failure?: Failure): Promise<void> {
    const event = lease.running!;
    // After an abort, the inbox hands the event back.
    await abortable(sends.done(), event.signal).catch(() => undefined);
    const [unread] = sends.unread ?? [];
    if (unread)
      failure ??= this.#failureOf(
        event,
        new Error(`a send of the handler failed: ${(unread.outcome as Error).message}`),
      );
    // The failures are reported now, so the process need not report them when it exits.
    for (const entry of sends.unread ?? []) void entry.catch(() => undefined);
    this.inbox.finish(lease, failure, performance.now());
  }

  #failureOf(event: Delivery, error: unknown): Failure {
    if (error instanceof Failure) return error;
    const where = `event ${event.id} of key ${JSON.stringify(event.key)}`;
    if (!event.isAborted) this.servers.warn(`the handler of ${this.hello.queue} failed at ${where}: ${inspect(error)}`);
    return new Failure(error instanceof Error ? `${error.name}: ${error.message}` : inspect(error));
  }
}
