// What producers and workers share: a gRPC stream that is opened again when it breaks, and a timer.

import type { ClientDuplexStream, StatusObject } from "@grpc/grpc-js";
import { fromStatus, isNetworkFailure, isOutage, KeylaneError } from "./errors.js";
import { LocateQueueRequest, LocateQueueResponse } from "./generated/keylane/v1/cluster.js";
import { KIB } from "./limits.js";
import { asBuffer, backoff, closeConnection, CONNECT_TIMEOUT_MS, type Connection, type Servers } from "./servers.js";

/** The longest that sends or handlers run in a row before the event loop gets a turn for I/O. */
export const TIME_SLICE_MS = 2;
// While leases are about to expire: the longest backoff, and the timeout for a first response.
const URGENT_BACKOFF_MS = 250;
const URGENT_TIMEOUT_MS = 1000;
// A stream that stays open this long resets the backoff.
const HEALTHY_AFTER_MS = 5000;

/**
 * How many bytes may be unconfirmed on a stream that has had `confirmed` bytes. Some proxies reset a stream at 1 MiB.
 * If every stream began by sending more than that, nothing would ever be confirmed.
 */
export const sendWindow = (confirmed: number): number => Math.max(256 * KIB, confirmed / 2);

export abstract class Stream<Response> {
  protected call?: ClientDuplexStream<Uint8Array, Response>;
  /** When the current stream got its first response. */
  protected answeredAt = Infinity;
  #connection?: Connection;
  #isOpening = false;
  #isWoken = false;
  #timer?: NodeJS.Timeout;
  #answerBy = Infinity;
  #retryAt = 0;
  // How many streams in a row have failed, and how many of them timed out.
  #failures = 0;
  #timeouts = 0;
  #warnedOf?: string;

  /** The stream goes to the leader of `shard`, or of any shard if that is undefined. */
  constructor(
    protected readonly servers: Servers,
    protected readonly queue: string,
    private readonly method: string,
    private readonly decode: (bytes: Buffer) => Response,
    private readonly shard?: number,
  ) {}

  /** Sends what is due, and returns the latest time for the next poll. */
  protected abstract poll(now: number): number;
  protected abstract needsStream(): boolean;
  protected abstract onResponse(response: Response, now: number): void;
  protected abstract onDisconnect(error: KeylaneError): void;
  protected onShardCount?(count: number): void;
  /** Whether a broken stream must be replaced quickly. */
  protected isUrgent?(): boolean;

  /** Polls in this turn of the event loop, or in the next. */
  wake = (): void => {
    if (!this.#isWoken) setImmediate(() => this.#tick());
    this.#isWoken = true;
  };

  /** Ends the stream as failed, and decides when and where to open the next. */
  protected disconnect(error: KeylaneError): void {
    const now = performance.now();
    if (now - this.answeredAt > HEALTHY_AFTER_MS) [this.#failures, this.#warnedOf] = [0, undefined];
    // Proxies routinely end streams that work, which deserves no warning.
    const isRoutine =
      (isOutage(error) && !this.#failures && this.answeredAt <= now) || error.code === "OUT_OF_SEQUENCE";
    const saidGoodbye = this.call?.writableEnded;
    this.cancel();
    if (isOutage(error) && this.#connection && !saidGoodbye) {
      this.servers.markFailed(this.#connection, error);
      this.#connection = undefined;
    }
    this.onDisconnect(error);
    if (!isRoutine && this.needsStream() && this.#warnedOf !== error.code) {
      this.#warnedOf = error.code;
      this.servers.warn(
        `the ${this.method.endsWith("Work") ? "worker" : "producer"} of ${this.queue} keeps trying: ${error.message}`,
      );
    }
    if (error.code === "TIMED_OUT") this.#timeouts++;
    const delay = Math.max(
      backoff(Math.floor(this.#failures / this.servers.count)),
      Math.min(error.retryAfterMs ?? 0, 1000),
    );
    this.#retryAt =
      now + (this.isUrgent?.() ? Math.min(delay, this.#failures ? URGENT_BACKOFF_MS : backoff(0)) : delay);
    this.#failures++;
    this.wake();
  }

  /** Ends the stream without a call of `onDisconnect`. */
  protected cancel(): void {
    const { call } = this;
    [this.call, this.answeredAt, this.#answerBy] = [undefined, Infinity, Infinity];
    call?.cancel();
  }

  /** Ends the stream and its connection. `needsStream` must be false from now on. */
  protected close(): void {
    this.cancel();
    closeConnection(this.#connection);
    this.#connection = undefined;
    this.wake();
  }

  #tick(): void {
    this.#isWoken = false;
    const now = performance.now();
    if (now >= this.#answerBy)
      this.disconnect(new KeylaneError("TIMED_OUT", `${this.#connection?.address} did not answer`));
    let pollAt = Math.min(this.poll(now), this.#answerBy);
    if (!this.call && !this.#isOpening && this.needsStream()) {
      if (now >= this.#retryAt) void this.#open();
      else pollAt = Math.min(pollAt, this.#retryAt);
    }
    clearTimeout(this.#timer);
    if (pollAt < Infinity) this.#timer = setTimeout(this.wake, Math.max(pollAt - performance.now(), 1));
  }

  async #open(): Promise<void> {
    const { servers } = this;
    const isUrgent = this.isUrgent?.();
    // The timeout grows once every address has timed out, since all of them may be far away or busy.
    const rounds = 1 + Math.floor(this.#timeouts / servers.count);
    const timeoutMs = Math.min(servers.timeoutMs, (isUrgent ? URGENT_TIMEOUT_MS : CONNECT_TIMEOUT_MS) * rounds);
    const connection = (this.#connection ??= servers.connect());
    if (!isUrgent && (this.shard !== undefined || servers.count > 1)) {
      this.#isOpening = true;
      const error = await this.#connectToLeader(connection, timeoutMs).catch((error: unknown) => error as KeylaneError);
      this.#isOpening = false;
      if (!this.#connection || !this.needsStream()) return;
      // Any other error is left for the stream to report, if it matters.
      if (error && isNetworkFailure(error)) return this.disconnect(error);
    }
    const { address, grpc } = this.#connection;
    const call = (this.call = grpc.makeBidiStreamRequest(`/${this.method}`, asBuffer, this.decode, servers.metadata));
    this.#answerBy = performance.now() + timeoutMs;
    call.on("error", () => undefined); // The status says the same.
    call.on("status", (status: StatusObject) => {
      if (call === this.call) this.disconnect(fromStatus(status, address));
    });
    call.on("data", (response: Response) => {
      if (call !== this.call) return;
      const now = performance.now();
      // The first response only greets the client. The second shows that the stream works.
      if (this.answeredAt <= now) [this.#failures, this.#warnedOf] = [0, undefined];
      else [this.answeredAt, this.#answerBy, this.#timeouts] = [now, Infinity, 0];
      this.onResponse(response, now);
      this.wake();
    });
    this.wake();
  }

  /** Any node forwards a stream to the shard's leader, but connecting to the leader saves that hop. */
  async #connectToLeader(connection: Connection, timeoutMs: number): Promise<undefined> {
    const request = LocateQueueRequest.encode({ queue: this.queue }).finish();
    const decode = (bytes: Buffer): string[] => LocateQueueResponse.decode(bytes).leaders;
    const leaders = await this.servers.call(
      connection,
      "keylane.v1.ClusterService/LocateQueue",
      request,
      decode,
      timeoutMs,
    );
    this.onShardCount?.(leaders.length);
    const leader = leaders[this.shard ?? Math.floor(Math.random() * leaders.length)] ?? "";
    if (!this.#connection || leader === connection.address || !this.servers.isReachable(leader)) return;
    closeConnection(connection);
    this.#connection = this.servers.connect(leader);
  }
}
