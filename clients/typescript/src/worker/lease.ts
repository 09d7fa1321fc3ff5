// A lease as the worker holds it: its events, its key's state, and what to report about them.

import type { HeldLease, LeasedEvent, Nack, Release, WorkRequest } from "../generated/keylane/v1/worker.js";
import { KIB } from "../limits.js";
import type { Call } from "./call.js";
import { Delivery } from "./delivery.js";
import type { Emits } from "./emits.js";

/** A request is filled to about this size, and acks that emit are merged up to it. */
export const REQUEST_BYTES = 256 * KIB;

/** What an ack finishes, and what it changes. */
interface PendingAck {
  through: LeasedEvent;
  state?: Buffer;
  cancels?: ReadonlySet<string>;
  emits?: Emits;
}

/**
 * An ack that emits events or cancels timers. The server ignores an ack that finishes no new event, so once this one has
 * been sent, it is repeated only as it was. As part of a later ack, its effects could happen twice.
 */
interface EffectAck extends PendingAck {
  wasSent: boolean;
}

/** The unconfirmed emits of all of a worker's leases. */
export interface EmitBuffer {
  size: number;
}

export class Lease {
  /** The server started or renewed the lease no earlier than this. Its deadlines count from here. */
  validFrom = -Infinity;
  /** When a renewal was last due. That renewal may not be confirmed. */
  renewedAt = -Infinity;
  /** It is too old to start until a renewal is confirmed. */
  awaitsRenewal = false;
  /** Until this time, a handler that finishes one of its events goes on with the next. */
  turnEndsAt = 0;
  keepRunning = false;

  /** The events that have not succeeded yet, and the id that the next extension must follow. */
  events: LeasedEvent[] = [];
  lastId = 0;
  /** The first of `events`, while a handler has them. */
  running?: { call: Call; events: Delivery[] };
  /** The events that have succeeded, and whose ack is not confirmed. */
  acked: LeasedEvent[] = [];
  /** All of `acked` went out on a stream that broke before the drain, so losing them is an ordinary redelivery. */
  acksPredateDrain = false;
  hasNewState = false;
  /**
   * One of `acked` cancels a timer. No event starts until they are confirmed, since a timer that its handler sent could
   * overtake that ack, and be cancelled by it.
   */
  hasUnconfirmedCancels = false;
  /** The unconfirmed acks with effects, oldest first, and how many of them the current stream has carried. */
  readonly #effectAcks: EffectAck[] = [];
  #effectAcksOnStream = 0;
  /** The events that a handler has seen, and that will not be acked. */
  handedBack?: LeasedEvent[];

  /** The server wants it back, so no more of its events may start. */
  isRecalled = false;
  /** It is lost, so its handler's result does not count. */
  isRevoked = false;
  /** Once this is set, the lease takes no more events. */
  ending?: Nack | Release;
  /** The number of the last request that reported on it. */
  reportedIn = 0;

  constructor(
    readonly key: string,
    readonly token: number,
    readonly ttl: number,
    /** The key's state after the last event that succeeded. */
    public state: Buffer,
    private readonly emitBuffer: EmitBuffer,
  ) {}

  get needsRenewals(): boolean {
    return this.events.length > 0 && !this.isRevoked;
  }

  /** Whether the last request had no room for some of its acks. */
  get hasUnreportedEffects(): boolean {
    return this.#effectAcksOnStream < this.#effectAcks.length;
  }

  /** Gives up to `limit` of its events to a call, and returns them. */
  start(call: Call, queue: string, limit: number): Delivery[] {
    const run = { call, queue, key: this.key, token: this.token, states: [this.state] };
    const events = [new Delivery(run, 0, this.events[0]!)];
    const count = Math.min(limit, this.events.length);
    for (let index = 1; index < count; index++) events.push(new Delivery(run, index, this.events[index]!));
    this.running = { call, events };
    return events;
  }

  /** Records that the first event has succeeded, with its state, the timers that it cancels and what it emits. */
  ack({ stateToAck: state, cancelsToAck: cancels, emitsToAck: emits }: Delivery): void {
    this.acked.push(this.events.shift()!);
    this.acksPredateDrain = false;
    if (state) [this.state, this.hasNewState] = [state, true];
    if (cancels) this.hasUnconfirmedCancels = true;
    else if (!emits) return;
    this.emitBuffer.size += emits?.size ?? 0;
    const last = this.#effectAcks.at(-1);
    // An ack cancels before it emits, so a merged one would miss a timer that an earlier event has emitted.
    if (last?.emits && !last.wasSent && emits && !cancels && last.emits.size + emits.size <= REQUEST_BYTES) {
      last.emits.append(emits);
      Object.assign(last, this.#latestAck());
    } else this.#effectAcks.push({ ...this.#latestAck(), cancels, emits, wasSent: false });
  }

  confirmAcks(through?: LeasedEvent): void {
    if (through) this.acked.splice(0, this.acked.indexOf(through) + 1);
    this.hasNewState &&= this.acked.length > 0;
    this.hasUnconfirmedCancels &&= this.acked.length > 0;
    this.#dropFinishedEffects();
  }

  /** Drops the unconfirmed acks and nack, which the server may or may not have applied. */
  revoke(): void {
    this.isRevoked = true;
    if (this.acked.length) this.handedBack ??= this.acked;
    this.acked = [];
    this.hasUnconfirmedCancels = false;
    this.#dropFinishedEffects();
    if (this.ending && "id" in this.ending) this.ending = undefined;
  }

  /** Drops the events that have not started. Returns whether the next stream needs the lease at all. */
  resetForNewStream(): boolean {
    this.events.length = this.running?.events.length ?? 0;
    this.lastId = (this.events.at(-1) ?? this.acked.at(-1))?.id ?? this.lastId;
    // The server takes back unstarted events by itself.
    if (!this.handedBack) this.ending = undefined;
    this.awaitsRenewal = false;
    this.reportedIn = this.#effectAcksOnStream = 0;
    return Boolean(this.running ?? this.acked[0] ?? this.handedBack);
  }

  /** Describes the lease for the hello of a new stream. */
  asHeld(): HeldLease {
    const seen = this.isRevoked ? [] : this.acked.concat(this.handedBack ?? this.events);
    return { key: this.key, token: this.token, ids: seen.map((event) => event.id), attempt: seen[0]?.attempt ?? 0 };
  }

  /**
   * Adds its acks and its ending to `request`. It stops early if its effects exceed `room`. Returns an estimate of the
   * size, and the last event that the request acks.
   */
  report(request: WorkRequest, room: number): { size: number; through?: LeasedEvent } {
    const { key, ending } = this;
    this.reportedIn = request.sequence;
    let size = 64 + 2 * key.length;
    while (this.hasUnreportedEffects) {
      const ack = this.#effectAcks[this.#effectAcksOnStream++]!;
      ack.wasSent = true;
      size += this.#addAck(request, ack);
      // A later ack or a nack would finish the events of the acks that are left, without their effects.
      if (size >= room && this.hasUnreportedEffects) return { size, through: ack.through };
    }
    const through = this.acked.at(-1);
    if (through !== this.#effectAcks.at(-1)?.through) size += this.#addAck(request, this.#latestAck());
    if (ending && "id" in ending) request.nacks.push(ending);
    else if (ending) request.releases.push(ending);
    return { size: size + (ending && "id" in ending ? 2 * ending.reason.length : 0), through };
  }

  #latestAck(): PendingAck {
    return { through: this.acked.at(-1)!, state: this.hasNewState ? this.state : undefined };
  }

  /** Returns an estimate of the ack's size. */
  #addAck(request: WorkRequest, { through, state, cancels, emits }: PendingAck): number {
    const { key, token } = this;
    const cancelTimers = cancels ? [...cancels] : [];
    request.acks.push({ key, token, throughId: through.id, state, cancelTimers, emit: emits?.events ?? [] });
    let size = 2 * key.length + (state?.length ?? 0) + (emits?.size ?? 0);
    for (const name of cancelTimers) size += 3 + Buffer.byteLength(name);
    return size;
  }

  /** Drops the acks whose events have left `acked`. Ids cannot tell which: by priority, they do not rise in a lease. */
  #dropFinishedEffects(): void {
    while (this.#effectAcks[0] && !this.acked.includes(this.#effectAcks[0].through)) {
      this.emitBuffer.size -= this.#effectAcks.shift()!.emits?.size ?? 0;
      this.#effectAcksOnStream = Math.max(this.#effectAcksOnStream - 1, 0);
    }
  }
}
