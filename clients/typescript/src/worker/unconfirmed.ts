// The reports and renewals that a worker has sent on one stream, until they are confirmed. Each shard confirms on its
// own, so that a slow shard does not delay the leases of the others.

import type { LeasedEvent, WorkResponse } from "../generated/keylane/v1/worker.js";
import { sendWindow } from "../stream.js";
import type { Lease } from "./lease.js";

/** The part of one request that concerns one lease. */
export interface Update {
  lease: Lease;
  sequence: number;
  sentAt: number;
  /** The size of a report, or 0 for a renewal. */
  size: number;
  /** The last event that a report acks. */
  through?: LeasedEvent;
}

export class Unconfirmed {
  /** The number of the last request that was sent. */
  sequence = 0;
  helloSentAt = -Infinity;
  #confirmed = 0;
  #updates: Update[] = [];
  /** For each shard, when the last request that it has confirmed was sent. A lease's shard is its token modulo this. */
  #lastConfirmed: (number | undefined)[] = [undefined];
  #unconfirmedBytes = 0;
  #confirmedBytes = 0;

  get isEmpty(): boolean {
    return this.#confirmed >= this.sequence;
  }

  get hasRoom(): boolean {
    return this.#unconfirmedBytes < sendWindow(this.#confirmedBytes);
  }

  get oldestSentAt(): number {
    return this.#updates[0]?.sentAt ?? Infinity;
  }

  /** The time from which a new lease with this token counts. */
  lastConfirmed(token: number): number {
    return this.#lastConfirmed[token % this.#lastConfirmed.length] ?? this.helloSentAt;
  }

  add(update: Update): void {
    this.#updates.push(update);
    this.#unconfirmedBytes += update.size;
  }

  /** Removes the updates that the response confirms, and passes each to `onConfirmed`. */
  confirm({ confirmed, confirmedByShard }: WorkResponse, onConfirmed: (update: Update) => void): void {
    if (!confirmed && !confirmedByShard.length) return;
    const shards = confirmedByShard.length || this.#lastConfirmed.length;
    if (shards !== this.#lastConfirmed.length) this.#lastConfirmed = Array.from({ length: shards });
    this.#confirmed = Math.max(this.#confirmed, confirmed);
    this.#updates = this.#updates.filter((update) => {
      const shard = update.lease.token % shards;
      if (update.sequence > Math.max(this.#confirmed, confirmedByShard[shard] ?? 0)) return true;
      this.#lastConfirmed[shard] = update.sentAt;
      this.#unconfirmedBytes -= update.size;
      this.#confirmedBytes += update.size;
      onConfirmed(update);
      return false;
    });
  }
}
