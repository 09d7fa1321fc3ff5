// The worker's side of `Work`: it holds leases from their arrival until their last report is confirmed, gives their
// events to handlers, and carries them over to the next stream. docs/protocol.md describes the messages.

import { randomBytes } from "node:crypto";
import { KeylaneError, toMs } from "../errors.js";
import * as pb from "../generated/keylane/v1/worker.js";
import { KIB, MIB, toDelay } from "../limits.js";
import type { Servers } from "../servers.js";
import { Stream } from "../stream.js";
import { Call } from "./call.js";
import type { Delivery } from "./delivery.js";
import type { Failure } from "./failure.js";
import { type EmitBuffer, Lease, REQUEST_BYTES } from "./lease.js";
import { Unconfirmed, type Update } from "./unconfirmed.js";

// As fractions of the time for which a lease is certain: a renewal is due, no handler may start, a handler must stop.
const RENEW_AFTER = 0.2;
const START_BEFORE = 0.5;
const STOP_AFTER = 0.9;
// A stream counts as stuck when an update has been unconfirmed for this fraction of the grace.
const STUCK_AFTER = 0.4;
// Keys take turns after each event, or this often if handlers are faster. A turn needs only one ack.
const TURN_MS = 1;
// While handlers have more to do, acks are collected for this long and sent together.
const ACK_INTERVAL_MS = 2;
// While it has leases, the inbox polls this often. A much longer gap shows that the event loop was blocked.
const POLL_INTERVAL_MS = 100;
const MIN_PAUSE_MS = 350;
// How long a drained worker waits for the server to confirm its last acks.
const SHUTDOWN_TIMEOUT_MS = 10_000;
// A key is handed back for this long if one of our handlers still runs it under a lost lease.
const BUSY_KEY_DELAY = toDelay(250);
// No handler starts while the unconfirmed emits are this large.
const EMIT_BUFFER_BYTES = 32 * MIB;

/** The work for one call of a handler. */
export interface Batch {
  call: Call;
  leases: Lease[];
  events: Delivery[];
}

export class Inbox extends Stream<pb.WorkResponse> {
  /** By token. A lease stays here until its last report is confirmed, because until then the server may extend it. */
  readonly #leases = new Map<number, Lease>();
  // The leases that wait for a handler: `#next` from its end, and then `#later`. Some may no longer need one.
  #next: Lease[] = [];
  #later: Lease[] = [];
  /** By key. Events without a key may run at the same time, so those are listed by token. */
  readonly #running = new Map<string | number, Lease>();
  readonly #unreported = new Set<Lease>();
  readonly #unrenewed = new Set<Lease>();
  readonly #emitBuffer: EmitBuffer = { size: 0 };

  readonly #workerId = randomBytes(16);
  #streams = 0;
  #unconfirmed = new Unconfirmed();
  /** How long leases outlast a broken stream. */
  #grace = 0;
  #sentAt = -Infinity;
  #mustSend = false;
  /** An unreported ack cancels a timer, so acks are not collected any longer. */
  #hasUnsentCancels = false;
  #sentDrain = false;

  /** When some lease next needs a renewal or runs out. */
  #checkAt = Infinity;
  #polledAt = Infinity;
  #pause = { from: -Infinity, to: -Infinity };
  #isDraining = false;
  #giveUpAt = Infinity;
  /** There will be no more streams. */
  #hasGivenUp = false;
  #hasStopped = false;
  #error?: KeylaneError;

  constructor(
    servers: Servers,
    private readonly hello: pb.Hello,
    private readonly startHandlers: () => void,
    private readonly onStop: (error?: KeylaneError) => void,
  ) {
    super(servers, hello.queue, "keylane.v1.WorkerService/Work", (bytes) => pb.WorkResponse.decode(bytes));
  }

  /** Whether a handler has events. */
  get isBusy(): boolean {
    return this.#running.size > 0;
  }

  /** Returns the events for one call of a handler, each key's in order, if any may start. */
  take(now: number): Batch | undefined {
    if (this.#emitBuffer.size >= EMIT_BUFFER_BYTES) return;
    const first = this.#takeLease(now);
    if (!first) return;
    const call = new Call();
    let limit = this.#batchLimit(first);
    const batch = { call, leases: [first], events: this.#start(first, call, limit, now) };
    if ((this.hello.batch?.keys ?? 1) === 1) return batch;
    batch.events = [...batch.events];
    for (let lease; (lease = this.#takeLease(now));) {
      limit = Math.min(limit, this.#batchLimit(lease));
      if (batch.events.length >= limit) {
        this.#next.push(lease);
        break;
      }
      batch.leases.push(lease);
      for (const event of this.#start(lease, call, limit - batch.events.length, now)) batch.events.push(event);
    }
    return batch;
  }

  /** Each failed attempt divides the size of a lease's batch by four, so that a bad event soon fails alone. */
  #batchLimit(lease: Lease): number {
    const { batch } = this.hello;
    return batch ? Math.max(Math.floor(batch.events / 4 ** (lease.events[0]!.attempt - 1)), 1) : 1;
  }

  #start(lease: Lease, call: Call, limit: number, now: number): Delivery[] {
    if (now >= lease.turnEndsAt) lease.turnEndsAt = now + TURN_MS;
    this.#running.set(lease.key || lease.token, lease);
    return lease.start(call, this.queue, limit);
  }

  /** Returns the next lease whose events may start. */
  #takeLease(now: number): Lease | undefined {
    for (;;) {
      if (!this.#next.length) [this.#next, this.#later] = [this.#later.reverse(), this.#next];
      const lease = this.#next.pop();
      if (!lease) return;
      if (lease.running || lease.hasUnconfirmedCancels || !lease.events.length) continue;
      if (now >= lease.validFrom + this.#certainFor(lease) * START_BEFORE) lease.awaitsRenewal = true;
      else if (this.#running.has(lease.key)) this.#release(lease, BUSY_KEY_DELAY);
      else return lease;
    }
  }

  /** Records the result of a handler's call. */
  finish({ call, leases, events }: Batch, failure: Failure | undefined, now: number): void {
    for (const lease of leases) {
      const handled = lease.running!.events;
      lease.running = undefined;
      this.#running.delete(lease.key || lease.token);
      if (call.isAborted) this.#handBack(lease, handled.length);
      else if (failure) this.#handBack(lease, handled.length, failure, events.length > 1);
      else this.#ack(lease, handled, now);
    }
    this.wake();
  }

  /** Acks the events, up to the first that the handler has failed. */
  #ack(lease: Lease, handled: Delivery[], now: number): void {
    let left = handled.length;
    for (const event of handled) {
      if (event.failure) return this.#handBack(lease, left, event.failure);
      lease.ack(event);
      if (lease.hasUnconfirmedCancels) this.#hasUnsentCancels = true;
      left--;
    }
    this.#unreported.add(lease);
    this.#schedule(lease, now < lease.turnEndsAt);
  }

  /** Ends a lease whose first `count` events a handler has seen. If `shared`, another event may be the cause. */
  #handBack(lease: Lease, count: number, failure?: Failure, shared = false): void {
    lease.handedBack = lease.events.slice(0, count);
    if (!failure || failure.action === "postpone") return this.#release(lease, failure?.delay, failure?.scope);
    const { key, token } = lease;
    const { action, delay, message } = failure;
    const noRetry = action === "give up" && !shared;
    this.#end(lease, { key, token, id: lease.events[0]!.id, delay, reason: message.slice(0, KIB), noRetry, shared });
  }

  /** Starts no more events, and releases every lease that no handler has. */
  drain(): void {
    this.#isDraining = true;
    for (const lease of this.#leases.values()) this.#schedule(lease);
    this.wake();
  }

  /** Drains, and tells the running handlers to stop. */
  cancelHandlers(): void {
    this.drain();
    const reason = new KeylaneError("CLOSED", "the worker was cancelled");
    for (const lease of this.#running.values()) lease.running?.call.abort(reason);
  }

  protected needsStream(): boolean {
    if (!this.#isDraining) return true;
    const hasAcks = [...this.#leases.values()].some((lease) => lease.running ?? lease.acked.length);
    return !this.#hasGivenUp && this.#grace > 0 && (hasAcks || this.isUrgent());
  }

  protected override isUrgent(): boolean {
    const now = performance.now();
    return [...this.#leases.values()].some((lease) => !lease.isRevoked && now < this.#stopAt(lease));
  }

  protected onResponse(response: pb.WorkResponse, now: number): void {
    if (response.grace) [this.#grace, this.#checkAt] = [toMs(response.grace), now];
    for (const sent of response.leases) this.#accept(sent, now);
    // After an expiry, the server sends no more leases until it hears from the worker.
    this.#mustSend ||= response.lost.length > 0;
    const lost = response.lost.flatMap((token) => this.#leases.get(token) ?? []);
    this.#revoke(lost, "the server ended it: a handler_timeout, an expiry, or an operator");
    for (const lease of response.recalled.flatMap((token) => this.#leases.get(token) ?? [])) {
      lease.isRecalled = true;
      this.#schedule(lease);
    }
    this.#unconfirmed.confirm(response, (update) => this.#confirm(update));
    if (response.drain) this.drain();
  }

  protected onDisconnect(error: KeylaneError): void {
    const leasesAreGone = error.code === "EVICTED" || error.code === "QUEUE_NOT_FOUND";
    const isFatal = !error.isRetryable && !leasesAreGone;
    if (isFatal || leasesAreGone || !this.#grace) this.#revoke(this.#leases.values(), error.message);
    for (const lease of this.#leases.values()) {
      lease.acksPredateDrain ||= !this.#isDraining && !this.#unreported.has(lease);
      if (!lease.resetForNewStream()) this.#leases.delete(lease.token);
      if (lease.acked.length || lease.ending) this.#unreported.add(lease);
      else this.#unreported.delete(lease);
    }
    this.#unrenewed.clear();
    [this.#next, this.#later, this.#unconfirmed, this.#sentDrain] = [[], [], new Unconfirmed(), false];
    if (isFatal) [this.#error, this.#hasGivenUp, this.#isDraining] = [error, true, true];
  }

  protected poll(now: number): number {
    if (this.#hasStopped) return Infinity;
    if (now - this.#polledAt >= MIN_PAUSE_MS) this.#pause = { from: this.#polledAt, to: now };
    this.#polledAt = this.#leases.size ? now : Infinity;
    if (now >= this.#checkAt) this.#checkLeases(now);
    const stuckAt = Math.max(this.#unconfirmed.oldestSentAt, this.#pause.to) + STUCK_AFTER * (this.#grace || Infinity);
    if (now >= stuckAt) this.disconnect(new KeylaneError("TIMED_OUT", "the server has stopped answering"));
    const sendAt = this.#send(now);
    if (this.#isDraining && !this.#running.size) this.#shutDown(now);
    this.startHandlers();
    return Math.min(sendAt, this.#checkAt, stuckAt, this.#giveUpAt, this.#polledAt + POLL_INTERVAL_MS);
  }

  #shutDown(now: number): void {
    this.#giveUpAt = Math.min(this.#giveUpAt, now + SHUTDOWN_TIMEOUT_MS);
    if (now >= this.#giveUpAt || (!this.call && !this.needsStream())) {
      this.#revoke(this.#leases.values(), "the server did not answer in time");
      this.#hasGivenUp = this.#hasStopped = true;
      this.close();
      this.onStop(this.#error);
    } else if (this.#sentDrain && this.#unconfirmed.isEmpty && !this.#unreported.size && this.call?.writable) {
      this.call.end();
    }
  }

  /** Takes in a new lease, or an extension of a known one. */
  #accept({ key, token, ttl, state, events, followsId, keepRunning }: pb.Lease, now: number): void {
    let lease = this.#leases.get(token);
    if (!lease) this.#leases.set(token, (lease = new Lease(key, token, toMs(ttl!), state, this.#emitBuffer)));
    if (lease.ending || lease.isRevoked) return;
    const wasIdle = !lease.events.length;
    if (wasIdle) {
      lease.validFrom = Math.max(lease.validFrom, this.#grace ? this.#unconfirmed.lastConfirmed(token) : now);
      this.#checkAt = Math.min(this.#checkAt, lease.validFrom + this.#certainFor(lease) * RENEW_AFTER);
    }
    // An extension that does not follow the last event must not run.
    lease.isRecalled ||= followsId !== lease.lastId;
    lease.events = wasIdle ? events : lease.events.concat(events);
    lease.lastId = events.at(-1)?.id ?? lease.lastId;
    lease.keepRunning = keepRunning;
    if (wasIdle || keepRunning || lease.isRecalled) this.#schedule(lease);
  }

  /** Queues a lease for a handler, or releases it if its events may not start. */
  #schedule(lease: Lease, goesFirst = false): void {
    if (lease.running || !lease.events.length) return;
    if (this.#isDraining || lease.isRecalled) this.#release(lease);
    else (goesFirst || lease.keepRunning ? this.#next : this.#later).push(lease);
  }

  #release(lease: Lease, delay?: pb.Release["delay"], scope: pb.DelayScope = pb.DelayScope.UNSPECIFIED): void {
    this.#end(lease, { key: lease.key, token: lease.token, delay, scope, unstarted: !lease.handedBack });
  }

  #end(lease: Lease, ending: pb.Nack | pb.Release): void {
    [lease.ending, lease.events] = [ending, []];
    this.#unreported.add(lease);
    this.wake();
  }

  /** Tells the handlers of lost leases to stop. Each lease is released once no handler has it. */
  #revoke(leases: Iterable<Lease>, cause: string): void {
    const signalled: Lease[] = [];
    for (const lease of leases) {
      if (lease.isRevoked) continue;
      if (this.#isDraining && lease.acked.length && !lease.acksPredateDrain) {
        this.#error ??= new KeylaneError(
          "UNAVAILABLE",
          `the last acks were not confirmed, so their events may come again: ${cause}`,
        );
      }
      lease.revoke();
      if (lease.running) {
        this.#unreported.delete(lease);
        signalled.push(lease);
      } else if (!lease.ending) this.#release(lease);
    }
    if (!signalled[0]) return;
    const reason = new KeylaneError("EVICTED", `the lease was lost: ${cause}`);
    for (const lease of signalled) lease.running?.call.abort(reason);
    const keys = JSON.stringify(signalled[0].key) + (signalled.length > 1 ? ` and ${signalled.length - 1} more` : "");
    this.servers.warn(`the worker of ${this.queue} lost the lease of key ${keys} while a handler ran: ${cause}`);
  }

  #confirm({ lease, sequence, sentAt, size, through }: Update): void {
    if (size) {
      const wasWaiting = lease.hasUnconfirmedCancels;
      lease.confirmAcks(through);
      if (wasWaiting) this.#schedule(lease);
      const isLastReport = lease.reportedIn === sequence && !this.#unreported.has(lease);
      if (isLastReport && !lease.events.length) this.#leases.delete(lease.token);
    } else {
      lease.validFrom = Math.max(lease.validFrom, sentAt);
      if (lease.awaitsRenewal) this.#schedule(lease);
      lease.awaitsRenewal = false;
    }
  }

  /** For how long after `validFrom` the server gives the key to nobody else. */
  #certainFor(lease: Lease): number {
    return Math.min(lease.ttl, this.#grace || Infinity);
  }

  /** When the lease's handler must be told that the lease is lost. */
  #stopAt(lease: Lease): number {
    const certainFor = this.#certainFor(lease);
    const stopAt = lease.validFrom + certainFor * STOP_AFTER;
    // After a pause that outlasted the lease, it is too late to prevent an overlap. But the lease is probably still
    // valid, so allow time for one renewal. Otherwise a handler that blocks for that long would fail on every attempt.
    const wasOutlasted = this.#pause.from < stopAt && this.#pause.to >= lease.validFrom + certainFor;
    return wasOutlasted ? this.#pause.to + certainFor * RENEW_AFTER : stopAt;
  }

  /** Stops the handlers whose leases have run out, and notes the leases to renew. */
  #checkLeases(now: number): void {
    const expired: Lease[] = [];
    this.#checkAt = Infinity;
    for (const lease of this.#leases.values()) {
      if (!lease.needsRenewals) continue;
      const stopAt = this.#stopAt(lease);
      if (now < stopAt) this.#checkAt = Math.min(this.#checkAt, stopAt);
      else if (lease.running) expired.push(lease);
      // Renewing up to half an interval early lets many leases share one request.
      const interval = this.#certainFor(lease) * RENEW_AFTER;
      if (now >= Math.max(lease.validFrom, lease.renewedAt) + interval / 2) {
        lease.renewedAt = now;
        this.#unrenewed.add(lease);
      }
      this.#checkAt = Math.min(this.#checkAt, Math.max(lease.validFrom, lease.renewedAt) + interval);
    }
    const wasBlocked = expired.some((lease) => this.#pause.to > lease.validFrom);
    this.#revoke(
      expired,
      `its renewal was not confirmed in time${wasBlocked ? ", and the event loop was blocked" : ""}`,
    );
  }

  /** Sends one request if it is due, and the last one has been written. Otherwise returns when to try again. */
  #send(now: number): number {
    const { call } = this;
    const unconfirmed = this.#unconfirmed;
    if (!call?.writable || call.writableLength) return Infinity;
    if (unconfirmed.sequence && !this.#mustSend && !this.#unrenewed.size && this.#isDraining === this.#sentDrain) {
      if (!this.#unreported.size || !unconfirmed.hasRoom) return Infinity;
      const hasWork = this.#running.size || this.#next.length || this.#later.length;
      const dueAt = this.#sentAt + ACK_INTERVAL_MS;
      if (hasWork && !this.#hasUnsentCancels && now < dueAt) return dueAt;
    }
    const request = pb.WorkRequest.create({ sequence: ++unconfirmed.sequence });
    if (request.sequence === 1) request.hello = this.#resume(now);
    else this.#fill(request, now);
    [this.#mustSend, this.#sentAt] = [false, now];
    call.write(pb.WorkRequest.encode(request).finish(), this.wake);
    return Infinity;
  }

  #fill(request: pb.WorkRequest, sentAt: number): void {
    const { sequence } = request;
    request.drain = this.#sentDrain = this.#isDraining;
    let room = REQUEST_BYTES;
    for (const lease of this.#unrenewed) {
      if (room <= 0) break;
      this.#unrenewed.delete(lease);
      if (!lease.needsRenewals) continue;
      request.renewals.push({ key: lease.key, token: lease.token });
      this.#unconfirmed.add({ lease, sequence, sentAt, size: 0, through: undefined });
      room -= 32 + 2 * lease.key.length;
    }
    for (const lease of this.#unreported) {
      if (room <= 0 || !this.#unconfirmed.hasRoom) break;
      const { size, through } = lease.report(request, room);
      if (!lease.hasUnreportedEffects) this.#unreported.delete(lease);
      this.#unconfirmed.add({ lease, sequence, sentAt, size, through });
      room -= size;
    }
    this.#hasUnsentCancels &&= this.#unreported.size > 0;
  }

  /** Returns the hello, which names and renews the leases that the stream takes over. */
  #resume(sentAt: number): pb.Hello {
    this.#unconfirmed.helloSentAt = sentAt;
    const leases: pb.HeldLease[] = [];
    let room = 8 * MIB;
    for (const lease of new Set([...this.#running.values(), ...this.#leases.values()])) {
      const held = lease.asHeld();
      // The server takes back a lease that does not fit, and answers its reports with `lost`.
      if ((room -= 96 + 3 * held.key.length + 96 * held.ids.length) < 0) {
        if (lease.running) this.#revoke([lease], "the worker had too many leases to carry over to a new stream");
        continue;
      }
      leases.push(held);
      this.#unconfirmed.add({ lease, sequence: 1, sentAt, size: 0, through: undefined });
    }
    return { ...this.hello, resume: { workerId: this.#workerId, stream: ++this.#streams, leases } };
  }
}
