// The producer's side of `PushStream` for one shard: batches, resends, refusals and timeouts. It guarantees that:
//
// - A key's events are stored once each, in the order in which they were added.
// - When an event fails, the events of its key that wait behind it fail too.
// - A batch that timed out is never stored after a newer one.

import { randomBytes } from "node:crypto";
import { fromRefusal, isNetworkFailure, isOutage, KeylaneError, withUnknownFate } from "../errors.js";
import { Acks, PushStreamRequest, PushStreamResponse, type ShardChoice } from "../generated/keylane/v1/producer.js";
import { KIB, MIB } from "../limits.js";
import type { Servers } from "../servers.js";
import { sendWindow, Stream } from "../stream.js";
import type { Entry } from "./confirmation.js";

const POLL_INTERVAL_MS = 50;
// An idle stream is closed after this long, so that it does not keep the process alive.
const IDLE_MS = 1000;
// A batch that was just sent gets this long for its response, even past its deadline.
const RESPONSE_GRACE_MS = 5000;
// A refused key is retried at least this often, since an operator may lift a ban early.
const MAX_RETRY_DELAY_MS = 5000;
// How many events of a refused key go into its first retry. The number doubles with each batch.
const FIRST_RETRY_SIZE = 16;
// The shards divide this number of batches in flight. Beyond it only full ones are sent, as each costs a disk sync.
const PARTIAL_BATCHES = 4;
// An event fails after this many streams were cut while they carried only that event, if it is larger than what every
// proxy is assumed to pass.
const MAX_CUTS = 5;
const ASSUMED_BYTES = 32 * KIB;

/** A batch without entries is a fence: it closes the number of an abandoned batch, which may still be in the network. */
interface Batch {
  number: NonNullable<PushStreamRequest["batch"]>;
  entries: Entry[];
  encoded: Uint8Array;
  /** When the delivery timeout of its newest event expires. */
  deadline: number;
  /** When it was sent on the current stream. */
  sentAt?: number;
  /** How many times it was sent and may have been stored. */
  tries: number;
  /** How many streams broke while they carried only this batch. */
  cuts: number;
}

interface RefusedKey {
  /** The events that came back from batches. They go before those in `queued`. */
  returned: Entry[];
  queued: Entry[];
  /** The last batch that may hold events of this key. Nothing is retried until that is answered. */
  barrier: number;
  retryAt: number;
  retrySize: number;
  cause?: KeylaneError;
}

/** What a send queue needs of its producer. */
export interface Sender {
  readonly servers: Servers;
  readonly queue: string;
  readonly acks: Acks;
  readonly deliveryTimeoutMs: number;
  /** Whether to make no new batches, because the events are about to move to other send queues. */
  readonly isRepartitioning: boolean;
  setShardCount(count: number): void;
  afterPoll(): void;
}

export class SendQueue extends Stream<PushStreamResponse> {
  // An event is in exactly one of these three.
  #waiting: Entry[] = [];
  batches: Batch[] = [];
  readonly refused = new Map<string, RefusedKey>();

  #producerId = randomBytes(16);
  // The numbers of the last batch that was made, and of the last that was answered.
  #sequence = 0;
  #seen = 0;
  // For the current stream: how many batches may be in flight, and how much has been answered.
  #credit = 0;
  #answeredBytes = 0;
  // The size of the largest batch that is known to get through.
  #provenBytes = ASSUMED_BYTES;
  #activeAt = 0;
  #expireAt = 0;
  #fullUntil = 0;
  #lastError?: KeylaneError;
  readonly #failedKeys = new Map<string, KeylaneError>();

  constructor(
    private readonly sender: Sender,
    private readonly choice: ShardChoice,
  ) {
    const decode = (bytes: Buffer): PushStreamResponse => PushStreamResponse.decode(bytes);
    super(sender.servers, sender.queue, "keylane.v1.ProducerService/PushStream", decode, choice.index);
  }

  get hasFences(): boolean {
    return this.batches[0]?.entries.length === 0;
  }

  add(entry: Entry): void {
    this.#waiting.push(entry);
    this.wake();
  }

  /** Closes the send queue. Batches that may be stored fail with `error`. Returns the other events, in key order. */
  shutDown(error: KeylaneError): Entry[] {
    this.#startOver(error);
    this.close();
    return this.#takeUnbatched();
  }

  protected needsStream(): boolean {
    return this.#waiting.length > 0 || this.refused.size > 0 || (this.batches.length > 0 && !this.hasFences);
  }

  protected override onShardCount(count: number): void {
    this.sender.setShardCount(count);
  }

  protected poll(now: number): number {
    if (now >= this.#expireAt) this.#expire(now);
    this.#send(now);
    this.sender.afterPoll();
    if (this.needsStream()) return (this.#activeAt = now) + POLL_INTERVAL_MS;
    if (now >= this.#activeAt + IDLE_MS) this.cancel();
    return this.call ? this.#activeAt + IDLE_MS : Infinity;
  }

  protected override cancel(): void {
    super.cancel();
    this.#credit = this.#answeredBytes = 0;
    for (const batch of this.batches) batch.sentAt = undefined;
  }

  protected override disconnect(error: KeylaneError): void {
    // gRPC drops unread responses when a stream fails. So a refusal proves only that the last batch was not stored,
    // unless the queue is gone with all that it held.
    const sent = this.batches.filter((batch) => batch.sentAt !== undefined);
    const isGone = error.code === "OUT_OF_SEQUENCE" || error.code === "QUEUE_NOT_FOUND";
    if (!isOutage(error)) for (const batch of isGone ? sent : sent.slice(-1)) batch.tries--;
    if (isNetworkFailure(error) && sent.length === 1 && this.#mayNotPass(sent[0])) sent[0].cuts++;
    super.disconnect(error);
  }

  protected onDisconnect(error: KeylaneError): void {
    this.#lastError = error;
    const [first] = this.batches;
    if (first && first.cuts >= MAX_CUTS) {
      const message =
        `an event of ${first.encoded.length} bytes does not reach the server: ${first.cuts} streams in a row were cut ` +
        "while they carried it. If a proxy limits the size of requests, raise its limit (in nginx, " +
        `client_max_body_size). The last error: ${error.message}`;
      this.#startOver(new KeylaneError("INVALID", message));
    } else if (error.code === "OUT_OF_SEQUENCE" || (error.code === "INVALID" && this.hasFences)) {
      // The server would refuse the abandoned batches too, so they need no fences.
      this.#startOver(error);
      this.batches = [];
    } else if (!error.isRetryable) {
      this.#startOver(error);
      for (const entry of this.#takeUnbatched()) entry.settle(error);
    }
  }

  protected onResponse({ sequence, credit, firstId, idStep, exceptions }: PushStreamResponse, now: number): void {
    this.#credit = Math.min(credit || this.#credit, 64);
    if (!sequence) return;
    const batch = this.batches[0];
    if (batch?.number.sequence !== sequence)
      return this.disconnect(new KeylaneError("UNAVAILABLE", "an answer came out of turn"));
    this.batches.shift();
    this.#answeredBytes += batch.encoded.length;
    this.#provenBytes = Math.max(this.#provenBytes, batch.encoded.length);
    this.#lastError = undefined;
    if (batch.entries.length) this.#seen = sequence;
    const results = new Map(exceptions.map(({ position, result }) => [position, result]));
    batch.entries.forEach((entry, position) => {
      const result = results.get(position);
      if (result?.error) this.#refuse(entry, fromRefusal(result.error), now);
      else if (result) entry.settle({ id: result.id, duplicate: result.duplicate });
      else entry.settle({ id: firstId && firstId + position * (idStep || 1), duplicate: false });
    });
    this.#failFollowers();
  }

  #send(now: number): void {
    // A stream's first batch goes alone, so that a refusal of the whole stream leaves no batch in doubt.
    let room = this.#answeredBytes && sendWindow(this.#answeredBytes);
    for (let index = 0; index < this.#credit && (room > 0 || !index); index++) {
      const batch = this.batches[index] ?? this.#nextBatch(now);
      if (!batch) return;
      room -= batch.encoded.length;
      if (batch.sentAt !== undefined) continue;
      batch.sentAt = now;
      batch.tries++;
      this.call?.write(batch.encoded);
    }
  }

  /** Makes a batch, if one is due: first retries, then new events. */
  #nextBatch(now: number): Batch | undefined {
    if (this.hasFences || now < this.#fullUntil || this.sender.isRepartitioning) return;
    // Batches behind one that never gets through would be left in doubt with it.
    if (this.#mayNotPass(this.batches.at(-1))) return;
    const entries: Entry[] = [];
    let room = Math.min(MIB, sendWindow(this.#answeredBytes));
    if (this.batches.length >= PARTIAL_BATCHES / this.choice.count) {
      let size = 0;
      if (!this.#waiting.some((entry) => (size += entry.size) >= room)) return;
    }
    const take = (entry: Entry): boolean => {
      if (entry.size > room && entries.length) return false;
      room -= entry.size;
      entries.push(entry);
      return true;
    };
    for (const [key, refused] of this.refused) {
      if (refused.barrier > this.#seen || refused.retryAt > now) continue;
      const queued = inOrder(refused);
      if (removeWhile(queued, (entry, index) => index < refused.retrySize && take(entry)).length) {
        refused.barrier = this.#sequence + 1;
        refused.retrySize *= 2;
      }
      if (!queued.length) this.refused.delete(key);
    }
    removeWhile(
      this.#waiting,
      (entry) => Boolean(this.refused.get(entry.event.key)?.queued.push(entry)) || take(entry),
    );
    if (!entries.length) return;
    this.batches.push(
      this.#encode({ producerId: this.#producerId, sequence: ++this.#sequence, seen: this.#seen }, entries),
    );
    return this.batches.at(-1);
  }

  /** Whether the batch is one event that is larger than any request that got through. */
  #mayNotPass(batch?: Batch): batch is Batch {
    return batch?.entries.length === 1 && batch.encoded.length > this.#provenBytes;
  }

  #encode(number: Batch["number"], entries: Entry[]): Batch {
    const encoded = PushStreamRequest.encode({
      queue: this.queue,
      events: entries.map((entry) => entry.event),
      acks: entries.length ? this.sender.acks : Acks.QUORUM,
      batch: number,
      shard: this.choice.count > 1 ? this.choice : undefined,
    }).finish();
    return {
      number,
      entries,
      encoded,
      deadline: Math.max(...entries.map((entry) => entry.deadline)),
      tries: 0,
      cuts: 0,
    };
  }

  /** Marks the key as refused, and either keeps the event for a retry or fails it. */
  #refuse(entry: Entry, error: KeylaneError, now: number): void {
    if (entry.outcome) return;
    const { key } = entry.event;
    const refused = this.refused.get(key) ?? {
      returned: [],
      queued: [],
      barrier: this.#sequence,
      retryAt: 0,
      retrySize: 0,
    };
    this.refused.set(key, refused);
    refused.retrySize = FIRST_RETRY_SIZE;
    const delay = error.retryAfterMs ?? 0;
    if (entry.earlierFailure) entry.settle(entry.earlierFailure);
    else if (error.code === "BEHIND_REFUSED") refused.returned.push(entry);
    else if (!error.isRetryable || now + delay >= entry.deadline) this.#fail(entry, error);
    else {
      refused.returned.push(entry);
      [refused.retryAt, refused.cause] = [now + Math.min(delay, MAX_RETRY_DELAY_MS), error];
      if (error.code === "QUEUE_FULL") [this.#fullUntil, this.#lastError] = [refused.retryAt, error];
    }
  }

  /** Fails the events whose delivery timeout has passed. */
  #expire(now: number): void {
    const { deliveryTimeoutMs } = this.sender;
    this.#expireAt = now + deliveryTimeoutMs / 100;
    const timeout = (cause = this.#lastError): KeylaneError => {
      // A refusal, such as a full queue, tells the user more than a timeout does.
      if (cause && !isOutage(cause)) return cause;
      const why = cause?.message ?? "the server is too slow, or does not answer";
      return new KeylaneError("TIMED_OUT", `the event was not confirmed in ${deliveryTimeoutMs} ms: ${why}`);
    };
    const isLate = (it: Batch): boolean => it.deadline <= now && (it.sentAt ?? -Infinity) + RESPONSE_GRACE_MS <= now;
    const late = this.hasFences ? [] : this.batches.filter(isLate);
    for (const batch of late) if (batch.tries) this.#abandon(batch, timeout());
    // A batch that may be stored is safe to resend only under its own number, so the numbering must outlast it.
    if (late.length && this.batches.every((batch) => !batch.tries || batch.entries[0]?.outcome))
      this.#startOver(timeout());
    const expire = (entries: Entry[], cause?: KeylaneError): void => {
      const expired = removeWhile(entries, (entry) => entry.deadline <= now);
      if (!expired.length) return;
      const error = timeout(cause);
      for (const entry of expired) this.#fail(entry, error);
    };
    for (const [key, refused] of this.refused) {
      if (refused.barrier > this.#seen) continue;
      expire(inOrder(refused), refused.cause);
      if (!refused.queued.length) this.refused.delete(key);
    }
    expire(this.#waiting);
    this.#failFollowers();
  }

  #abandon(batch: Batch, cause: KeylaneError): void {
    const error = withUnknownFate(cause);
    for (const entry of batch.entries) if (!entry.outcome) this.#fail(entry, error);
  }

  /** Takes a new producer id. Batches that may be stored fail and are fenced, and the others' events wait again. */
  #startOver(error: KeylaneError): void {
    this.cancel();
    if (this.hasFences) return;
    const inDoubt = this.batches.filter((batch) => batch.tries);
    const unsent: Entry[] = [];
    for (const batch of inDoubt) this.#abandon(batch, error);
    for (const entry of this.batches.flatMap((batch) => (batch.tries ? [] : batch.entries))) {
      if (entry.earlierFailure) entry.settle(entry.earlierFailure);
      else (this.refused.get(entry.event.key)?.returned ?? unsent).push(entry);
    }
    this.#waiting = unsent.concat(this.#waiting);
    this.batches = inDoubt.map((batch) => this.#encode(batch.number, []));
    [this.#producerId, this.#sequence, this.#seen] = [randomBytes(16), 0, 0];
    for (const refused of this.refused.values()) refused.barrier = 0;
    this.#failFollowers();
  }

  #takeUnbatched(): Entry[] {
    const entries = [...this.refused.values()].flatMap(inOrder).concat(this.#waiting.splice(0));
    this.refused.clear();
    return entries;
  }

  #fail(entry: Entry, error: KeylaneError): void {
    entry.settle(error);
    if (entry.event.key) this.#failedKeys.set(entry.event.key, error);
  }

  /** Fails the later events of each key that has just had a failure, so that none overtakes the failed one. */
  #failFollowers(): void {
    if (!this.#failedKeys.size) return;
    const errors = new Map<string, KeylaneError>();
    for (const [key, cause] of this.#failedKeys) {
      const error = new KeylaneError("BEHIND_REFUSED", `an earlier event of its key failed: ${cause.message}`);
      errors.set(key, error);
      const refused = this.refused.get(key);
      if (refused) for (const entry of inOrder(refused).splice(0)) entry.settle(error);
    }
    this.#failedKeys.clear();
    for (const entry of this.batches.flatMap((batch) => batch.entries))
      entry.earlierFailure ??= errors.get(entry.event.key);
    for (const entry of this.#waiting) if (errors.has(entry.event.key)) entry.settle(errors.get(entry.event.key)!);
    this.#waiting = this.#waiting.filter((entry) => !entry.outcome);
  }
}

/** Returns all of a refused key's events. Take some only after its barrier has been answered. */
function inOrder(refused: RefusedKey): Entry[] {
  if (refused.returned.length) refused.queued = refused.returned.splice(0).concat(refused.queued);
  return refused.queued;
}

/** Removes entries from the front for as long as `accept` takes them. Returns them. */
function removeWhile(entries: Entry[], accept: (entry: Entry, index: number) => boolean): Entry[] {
  const count = entries.findIndex((entry, index) => !accept(entry, index));
  return entries.splice(0, count < 0 ? entries.length : count);
}
