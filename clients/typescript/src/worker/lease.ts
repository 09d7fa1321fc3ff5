// A lease as the worker holds it: its events, its key's state, and what to report about them.

import type { HeldLease, LeasedEvent, Nack, Release, WorkRequest } from "../generated/keylane/v1/worker.js";
import type { Delivery } from "./delivery.js";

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
  /** The first of `events`, while a handler has it. */
  running?: Delivery;
  /** The events that have succeeded, and whose ack is not confirmed. */
  acked: LeasedEvent[] = [];
  /** All of `acked` went out on a stream that broke before the drain, so losing them is an ordinary redelivery. */
  acksPredateDrain = false;
  hasNewState = false;
  /**
   * The timers that the last of `acked` cancels. No event starts until that ack is confirmed, since a timer that its
   * handler sent could overtake the ack, and be cancelled by it. So the ack also stays the last, and the server ignores
   * a repeat of it.
   */
  cancels?: ReadonlySet<string>;
  /** An event that a handler has seen, and that will not be acked. */
  handedBack?: LeasedEvent;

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
  ) {}

  get needsRenewals(): boolean {
    return this.events.length > 0 && !this.isRevoked;
  }

  /** Records that the first event has succeeded, with the state that it leaves and the timers that it cancels. */
  ack({ stateToAck: state, cancelsToAck }: Delivery): void {
    this.acked.push(this.events.shift()!);
    this.acksPredateDrain = false;
    this.hasNewState ||= state !== this.state;
    this.state = state;
    this.cancels = cancelsToAck && new Set(cancelsToAck);
  }

  confirmAcks(through?: LeasedEvent): void {
    if (through) this.acked.splice(0, this.acked.indexOf(through) + 1);
    this.hasNewState &&= this.acked.length > 0;
    if (!this.acked.length) this.cancels = undefined;
  }

  /** Drops the unconfirmed acks and nack, which the server may or may not have applied. */
  revoke(): void {
    this.isRevoked = true;
    this.handedBack ??= this.acked[0];
    this.acked = [];
    this.cancels = undefined;
    if (this.ending && "id" in this.ending) this.ending = undefined;
  }

  /** Drops the events that have not started. Returns whether the next stream needs the lease at all. */
  resetForNewStream(): boolean {
    this.events.length = this.running ? 1 : 0;
    this.lastId = (this.events[0] ?? this.acked.at(-1))?.id ?? this.lastId;
    // The server takes back unstarted events by itself.
    if (!this.handedBack) this.ending = undefined;
    this.awaitsRenewal = false;
    this.reportedIn = 0;
    return Boolean(this.running ?? this.acked[0] ?? this.handedBack);
  }

  /** Describes the lease for the hello of a new stream. */
  asHeld(): HeldLease {
    const seen = this.isRevoked ? [] : this.acked.concat(this.handedBack ?? this.events);
    return { key: this.key, token: this.token, ids: seen.map((event) => event.id), attempt: seen[0]?.attempt ?? 0 };
  }

  /** Adds its ack and its ending to `request`. Returns an estimate of their size. */
  report(request: WorkRequest): number {
    const { key, token, ending } = this;
    const throughId = this.acked.at(-1)?.id;
    const state = this.hasNewState ? this.state : undefined;
    const cancelTimers = this.cancels ? [...this.cancels] : [];
    if (throughId) request.acks.push({ key, token, throughId, state, cancelTimers });
    if (ending && "id" in ending) request.nacks.push(ending);
    else if (ending) request.releases.push(ending);
    this.reportedIn = request.sequence;
    let size = 64 + 4 * key.length + (state?.length ?? 0);
    for (const name of cancelTimers) size += 3 + Buffer.byteLength(name);
    return size + (ending && "id" in ending ? 2 * ending.reason.length : 0);
  }
}
