// The producer: it checks events, limits its buffer, and gives each event to the send queue of its shard.

import { once, EventEmitter } from "node:events";
import { setImmediate as nextTurn } from "node:timers/promises";
import { crc32 } from "node:zlib";
import type { AdminCalls, CallOptions } from "../admin.js";
import { KeylaneError } from "../errors.js";
import { Acks, type Event } from "../generated/keylane/v1/producer.js";
import { checkNames, checkQueue, checkRange, checkText, checkTimerName, KIB, MIB } from "../limits.js";
import type { Servers } from "../servers.js";
import { TIME_SLICE_MS } from "../stream.js";
import { type Confirmation, Entry, HandlerSends, type Owner, SendGroup } from "./confirmation.js";
import { checkEvent, EVENT_OVERHEAD, type SendOptions, toEvent } from "./event.js";
import { type Sender, SendQueue } from "./send-queue.js";

export interface ProducerOptions {
  /** How durable an event must be before it is confirmed. The default is `"quorum"`. */
  acks?: "none" | "leader" | "quorum" | "all";
  /** The limit on unconfirmed events, at which `buffered` waits. The default is 32 MiB. */
  bufferBytes?: number;
  /** How long to retry through outages and refusals. The default is 120,000. */
  deliveryTimeoutMs?: number;
}

/** Sends events to one queue. A key's events are stored once each, in the order of the `send` calls. */
export interface Producer extends AsyncDisposable {
  /** Buffers an event. Bytes and strings are sent as they are, and other values as JSON. Throws if it is invalid. */
  send(key: string, value: unknown, options?: SendOptions): Confirmation;
  /**
   * Cancels a key's timer. Resolves to false if there is none, or a worker was sent its event.
   *
   * It first waits for every event sent so far, and leaves their failures to `flush`. The call is not repeated: if it
   * gets no answer, it rejects with `fateUnknown`.
   */
  cancelTimer(key: string, name: string, options?: CallOptions): Promise<boolean>;
  /** Waits for every event sent so far. Rejects with the first failure since the last flush, read or not. */
  flush(options?: CallOptions): Promise<void>;
  /** Flushes, and closes the connections. If `signal` aborts, the events that are left fail. */
  close(options?: CallOptions): Promise<void>;
}

const ACKS = { none: Acks.NONE, leader: Acks.LEADER, quorum: Acks.QUORUM, all: Acks.ALL };
const RESOLVED = Promise.resolve();

/** A report for each producer that has unconfirmed events, or failures that nobody has read. */
const exitReports = new Set<() => void>();
process.on("exit", () => exitReports.forEach((report) => report()));

export class BufferedProducer implements Producer, Owner, Sender {
  readonly acks: Acks;
  readonly deliveryTimeoutMs: number;
  readonly #bufferBytes: number;
  #usedBytes = 0;
  #sendQueues: SendQueue[];
  #shardCount = 1;
  #roundRobin = Math.floor(Math.random() * 64);
  #yieldAt = 0;
  #isClosed = false;
  // The events since the last flush began, and the end of those before it.
  #group = new SendGroup();
  #flushed = RESOLVED;
  /**
   * The first failure since the last flush. It counts even if its confirmation had a reader, because a reader that has
   * given up, as in a `Promise.race`, looks the same as one that still waits.
   */
  #firstFailure?: KeylaneError;
  // The failures since the last flush whose confirmations have never had a reader.
  #unread = new WeakSet<Entry>();
  #unreadCount = 0;
  readonly #events = new EventEmitter().setMaxListeners(0);

  constructor(
    readonly servers: Servers,
    private readonly calls: AdminCalls,
    readonly queue: string,
    options: ProducerOptions,
  ) {
    checkNames("the producer's options", options, ["acks", "bufferBytes", "deliveryTimeoutMs"]);
    const { acks = "quorum", bufferBytes = 32 * MIB, deliveryTimeoutMs = 120_000 } = options;
    checkQueue(queue);
    if (!Object.hasOwn(ACKS, acks))
      throw new KeylaneError("CONFIG", `acks must be one of ${Object.keys(ACKS).join(", ")}`);
    this.acks = ACKS[acks];
    this.#bufferBytes = checkRange("bufferBytes", bufferBytes, 2, 2 ** 40);
    // The server recognizes a resend for an hour.
    this.deliveryTimeoutMs = checkRange("deliveryTimeoutMs", deliveryTimeoutMs, 1, 1_800_000);
    this.#sendQueues = [new SendQueue(this, { index: 0, count: 1 })];
  }

  send(key: string, value: unknown, options?: SendOptions): Confirmation {
    this.#checkOpen();
    const event = toEvent(key, value, options);
    const size = EVENT_OVERHEAD + checkEvent(event);
    const entry = new Entry(event, size, performance.now() + this.deliveryTimeoutMs, this, this.#group);
    if (!this.#usedBytes) exitReports.add(this.#reportAtExit);
    this.#usedBytes += size;
    this.#sendQueueOf(event).add(entry);
    return entry;
  }

  async cancelTimer(key: string, name: string, { signal }: CallOptions = {}): Promise<boolean> {
    this.#checkOpen();
    if (!checkText("the key", key, KIB))
      throw new KeylaneError("INVALID", "the key is empty: only a key's timers can be cancelled");
    checkTimerName(name);
    await this.#waitForOutcomes(signal);
    return this.calls.cancelTimer({ queue: this.queue, key, name }, signal);
  }

  async flush({ signal }: CallOptions = {}): Promise<void> {
    await this.#waitForOutcomes(signal);
    const failure = this.#takeFailure();
    if (!failure) return;
    // If another handler sent the event, the failure must still fail that handler's call.
    HandlerSends.current.getStore()?.onFlushFailed(this);
    throw failure;
  }

  async close(options?: CallOptions): Promise<void> {
    this.#isClosed = true;
    try {
      await this.flush(options);
    } finally {
      const error = new KeylaneError("CLOSED", "the producer was closed");
      for (const entry of this.#sendQueues.flatMap((it) => it.shutDown(error))) entry.settle(error);
      this.#takeFailure();
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async waitForRoom(entry: Entry): Promise<void> {
    while (!entry.outcome && !this.#hasRoom(entry.event.key)) await once(this.#events, "poll");
    if (performance.now() < this.#yieldAt) return;
    await nextTurn();
    this.#yieldAt = performance.now() + TIME_SLICE_MS;
  }

  onSettled(entry: Entry, hasReader: boolean): void {
    this.#usedBytes -= entry.size;
    if (entry.outcome instanceof KeylaneError) {
      this.#firstFailure ??= entry.outcome;
      if (!hasReader) {
        this.#unread.add(entry);
        this.#unreadCount++;
      }
    }
    this.#updateExitReport();
  }

  onRead(entry: Entry): void {
    if (!this.#unread.delete(entry)) return;
    this.#unreadCount--;
    this.#updateExitReport();
  }

  get isRepartitioning(): boolean {
    // Fences may wait indefinitely. Until they are answered, the server splits the batches.
    return this.#shardCount !== this.#sendQueues.length && !this.#sendQueues.some((it) => it.hasFences);
  }

  setShardCount(count: number): void {
    this.#shardCount = count >= 1 && count <= 64 ? count : 1;
  }

  afterPoll(): void {
    this.#events.emit("poll");
    // Moving events while a batch is unanswered could reorder a key.
    if (!this.isRepartitioning || this.#sendQueues.some((it) => it.batches.length)) return;
    const error = new KeylaneError("OTHER", "the queue has another number of shards");
    const entries = this.#sendQueues.flatMap((it) => it.shutDown(error)).sort((a, b) => a.deadline - b.deadline);
    const count = this.#shardCount;
    this.#sendQueues = Array.from({ length: count }, (_, index) => new SendQueue(this, { index, count }));
    for (const entry of entries) this.#sendQueueOf(entry.event).add(entry);
  }

  #checkOpen(): void {
    if (this.#isClosed) throw new KeylaneError("CLOSED", "the producer is closed: make a new one");
  }

  /** Returns the first failure since the last call, and forgets all of them. */
  #takeFailure(): KeylaneError | undefined {
    const failure = this.#firstFailure;
    if (!failure) return;
    [this.#firstFailure, this.#unread, this.#unreadCount] = [undefined, new WeakSet(), 0];
    this.#updateExitReport();
    return failure;
  }

  /** Waits until every event sent so far has an outcome. It reads none of them. */
  #waitForOutcomes(signal?: AbortSignal): Promise<void> {
    const done = this.#group.done();
    this.#group = new SendGroup();
    return abortable((this.#flushed = this.#flushed.then(() => done)), signal);
  }

  /** Follows the rule in docs/shards.md. */
  #sendQueueOf({ key, dedupId }: Event): SendQueue {
    const count = this.#sendQueues.length;
    if (count === 1) return this.#sendQueues[0]!;
    const text = /^\{([^}]+)\}/.exec(key)?.[1] ?? (key || dedupId);
    return this.#sendQueues[(text ? crc32(text) : this.#roundRobin++) % count]!;
  }

  /** Half of the buffer is a reserve. While some key is refused, only the other keys may use it. */
  #hasRoom(key: string): boolean {
    if (this.#usedBytes < this.#bufferBytes / 2) return true;
    const refusals = this.#sendQueues.filter((it) => it.refused.size);
    return this.#usedBytes < this.#bufferBytes && refusals.length > 0 && !refusals.some((it) => it.refused.has(key));
  }

  #updateExitReport(): void {
    if (!this.#usedBytes && !this.#unreadCount) exitReports.delete(this.#reportAtExit);
  }

  readonly #reportAtExit = (): void => {
    this.servers.warn(
      this.#unreadCount
        ? `an event for ${this.queue} failed, and nobody read that. The first failure was: ${this.#firstFailure?.message}`
        : `the process exits with unconfirmed events for ${this.queue}: await the producer's close() first`,
    );
    process.exitCode ||= 1;
  };
}

/** Waits for `promise`, but rejects as soon as `signal` aborts. */
export function abortable(promise: Promise<void>, signal?: AbortSignal): Promise<void> {
  return new Promise((resolve, reject) => {
    const abort = (): void => reject(signal?.reason as Error);
    if (signal?.aborted) return abort();
    signal?.addEventListener("abort", abort);
    void promise.then(resolve).finally(() => signal?.removeEventListener("abort", abort));
  });
}
