// An event from `send` until it has an outcome, and the groups in which flushes and handlers wait for events.

import { AsyncLocalStorage } from "node:async_hooks";
import { KeylaneError } from "../errors.js";
import type { Event } from "../generated/keylane/v1/producer.js";

export interface Receipt {
  /** Increases within a key. 0 if the id is unknown, as with `acks: "none"`. */
  id: number;
  /** The event had been stored before under its `dedupId`. */
  duplicate: boolean;
}

/** Resolves when the event is stored. You may drop it, since `flush` or `close` also reports its failure. */
export interface Confirmation extends Pick<Promise<Receipt>, "then" | "catch" | "finally"> {
  /** Resolves when the producer's buffer has room for more. It does not mean that the event is stored. */
  readonly buffered: Promise<void>;
}

/** Counts events until they have outcomes. */
export class SendGroup {
  pending = 0;
  /** Someone waits for the group, so it takes no more events. */
  isSealed = false;
  #onDone?: () => void;

  settle(): void {
    if (!--this.pending) this.#onDone?.();
  }

  done(): Promise<void> {
    this.isSealed = true;
    return this.pending ? new Promise((resolve) => (this.#onDone = resolve)) : Promise.resolve();
  }
}

/** The events that one call of a handler has sent, with any producer. Its ack waits for them. */
export class HandlerSends extends SendGroup {
  static readonly current = new AsyncLocalStorage<HandlerSends>();
  /** The failures that the handler had not read when it returned. */
  unread?: Set<Entry>;

  onFailed(entry: Entry, hasReader: boolean): void {
    // A handler that has returned no longer reads, even if it left a promise waiting, as `Promise.race` does.
    if (!hasReader || this.isSealed) (this.unread ??= new Set()).add(entry);
  }

  onRead(entry: Entry): void {
    if (!this.isSealed) this.unread?.delete(entry);
  }

  /** The handler has learned from a flush that its sends with this producer may have failed. */
  onFlushFailed(producer: Owner): void {
    for (const entry of this.unread ?? []) if (entry.owner === producer) this.onRead(entry);
  }
}

/** What an entry needs of its producer. */
export interface Owner {
  waitForRoom(entry: Entry): Promise<void>;
  onSettled(entry: Entry, hasReader: boolean): void;
  onRead(entry: Entry): void;
}

/** It makes a promise only when it is read, because most confirmations never are. */
export class Entry implements Confirmation {
  outcome?: Receipt | KeylaneError;
  /** An earlier event of its key failed while this one was in a batch. If it comes back, it fails with this. */
  earlierFailure?: KeylaneError;
  readonly handler?: HandlerSends;
  #promise?: Promise<Receipt>;
  #notify?: () => void;

  constructor(
    readonly event: Event,
    readonly size: number,
    readonly deadline: number,
    readonly owner: Owner,
    private readonly group: SendGroup,
  ) {
    group.pending++;
    const handler = HandlerSends.current.getStore();
    if (handler && !handler.isSealed) (this.handler = handler).pending++;
  }

  get buffered(): Promise<void> {
    return this.owner.waitForRoom(this);
  }

  /** Only the first outcome counts. */
  settle(outcome: Receipt | KeylaneError): void {
    if (this.outcome) return;
    this.outcome = outcome;
    const hasFailed = outcome instanceof KeylaneError;
    const hasReader = this.#promise !== undefined;
    if (hasFailed) this.handler?.onFailed(this, hasReader);
    this.#notify?.();
    this.owner.onSettled(this, hasReader);
    this.group.settle();
    this.handler?.settle();
  }

  get then(): Confirmation["then"] {
    return (onStored, onFailed) => this.#read().then(onStored, onFailed);
  }

  get catch(): Confirmation["catch"] {
    return (onFailed) => this.#read().catch(onFailed);
  }

  finally(onSettled?: (() => void) | null): Promise<Receipt> {
    return this.#read().finally(onSettled);
  }

  #read(): Promise<Receipt> {
    this.handler?.onRead(this);
    this.owner.onRead(this);
    return (this.#promise ??= new Promise((resolve, reject) => {
      this.#notify = () => (this.outcome instanceof KeylaneError ? reject(this.outcome) : resolve(this.outcome!));
      if (this.outcome) this.#notify();
    }));
  }
}
