// A client's servers: their addresses and credentials, which of them to try first, and connections to them.

import { isIP } from "node:net";
import { checkServerIdentity } from "node:tls";
import * as grpc from "@grpc/grpc-js";
import { fromStatus, isNetworkFailure, KeylaneError } from "./errors.js";
import { checkNames, checkRange, MIB } from "./limits.js";

export interface ClientOptions {
  /** The access token. */
  token?: string;
  /** Turns on TLS. `ca`, `cert` and `key` are PEM data. `domain` is the certificate's name, if it is not the host. */
  tls?: { ca?: string | Buffer; cert?: string | Buffer; key?: string | Buffer; domain?: string };
  /** The time allowed for an admin call, and for opening a stream. The default is 30,000. */
  timeoutMs?: number;
  /** Where warnings go. The default is `console`. */
  logger?: { warn(message: string): void };
}

export interface Connection {
  address: string;
  grpc: grpc.Client;
}

/** An address that takes longer than this to connect probably drops packets, so the client tries another. */
export const CONNECT_TIMEOUT_MS = 3000;
const AVOID_MS = 10_000;
const CHANNEL_OPTIONS: grpc.ChannelOptions = {
  "grpc.keepalive_time_ms": 5000,
  "grpc.keepalive_timeout_ms": 10_000,
  // Each stream gets its own TCP connection, so backpressure on a push never delays an ack.
  "grpc.use_local_subchannel_pool": 1,
  // A channel that has failed tries once more after this delay, even if it was closed, and nothing ever closes that
  // connection. So the try must come while the server is still down.
  "grpc.initial_reconnect_backoff_ms": 1,
  "grpc.enable_retries": 0,
  "grpc.enable_http_proxy": 0,
  "grpc.service_config_disable_resolution": 1,
  "grpc-node.flow_control_window": 4 * MIB,
};

export const asBuffer = (bytes: Uint8Array): Buffer => Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);

/** An exponential delay, with jitter so that clients do not all retry together. */
export const backoff = (failures: number): number => Math.min(10 * 2 ** failures, 1000) * (0.5 + Math.random() / 2);

/** Waits two turns of the event loop, because a channel that is closed as its first call starts comes back to life. */
export function closeConnection(connection?: Connection): void {
  setImmediate(() => setImmediate(() => connection?.grpc.close()));
}

export class Servers {
  readonly metadata = new grpc.Metadata();
  readonly timeoutMs: number;
  readonly warn: (message: string) => void;
  /** By address, with the one that failed last at the end. */
  readonly #servers = new Map<string, { connect: () => grpc.Client; avoidUntil: number }>();

  constructor(addresses: string, options: ClientOptions) {
    checkNames("the client's options", options, ["token", "tls", "timeoutMs", "logger"]);
    const { token, tls, timeoutMs = 30_000, logger = console } = options;
    this.timeoutMs = checkRange("timeoutMs", timeoutMs, 1, 2 ** 31 - 1);
    this.warn = (message) => logger.warn(`keylane: ${message}`);
    if (token !== undefined) {
      if (!/^[ -~]+$/.test(token.trim())) throw new KeylaneError("CONFIG", "the token must be one line of plain text");
      this.metadata.set("authorization", `Bearer ${token.trim()}`);
    }
    for (const listed of addresses.split(",")) {
      const [, scheme, address, host, port] =
        /^(https?:\/\/)?(([\w.-]+|\[[\da-f:.]+\]):(\d+))\/?$/i.exec(listed.trim()) ?? [];
      if (!address || !host || !(Number(port) > 0 && Number(port) < 65536)) {
        throw new KeylaneError(
          "CONFIG",
          `${JSON.stringify(listed)} is not an address: write HOST:PORT, as in 127.0.0.1:7420`,
        );
      }
      const security = tls ?? (scheme?.toLowerCase() === "https://" ? {} : undefined);
      const name = security?.domain ?? host.replace(/[[\]]/g, "");
      const credentials = security ? tlsCredentials(security, name) : grpc.credentials.createInsecure();
      // gRPC always sends a server name in the TLS handshake, and that must not be an IP address.
      const channel = { ...CHANNEL_OPTIONS, "grpc.ssl_target_name_override": isIP(name) ? "keylane.invalid" : name };
      this.#servers.set(address, {
        connect: () => new grpc.Client(`dns:${address}`, credentials, channel),
        avoidUntil: 0,
      });
    }
  }

  get count(): number {
    return this.#servers.size;
  }

  /** Whether this is one of the client's addresses, and has not been unreachable lately. */
  isReachable(address: string): boolean {
    return (this.#servers.get(address)?.avoidUntil ?? Infinity) <= performance.now();
  }

  /** Returns a new connection, by default to the preferred server. It does no I/O until it is used. */
  connect(address = [...this.#servers.keys()][0]!): Connection {
    return { address, grpc: this.#servers.get(address)!.connect() };
  }

  /** Closes a connection after an outage, and prefers the other servers. Calls that still use it go on. */
  markFailed(connection: Connection, error: KeylaneError): void {
    const { address } = connection;
    const server = this.#servers.get(address)!;
    if (isNetworkFailure(error)) server.avoidUntil = performance.now() + AVOID_MS;
    this.#servers.delete(address);
    this.#servers.set(address, server);
    closeConnection(connection);
  }

  /** Makes one unary call. `method` is `SERVICE/METHOD`. */
  call<T>(
    to: Connection,
    method: string,
    request: Uint8Array,
    decode: (bytes: Buffer) => T,
    timeoutMs: number,
    signal?: AbortSignal,
  ): Promise<T> {
    return new Promise((resolve, reject) => {
      const options = { deadline: Date.now() + timeoutMs };
      const call = to.grpc.makeUnaryRequest(
        `/${method}`,
        asBuffer,
        decode,
        request,
        this.metadata,
        options,
        (error, response) => {
          clearTimeout(timer);
          signal?.removeEventListener("abort", cancel);
          if (error) reject(fromStatus(error, to.address));
          else resolve(response!);
        },
      );
      const cancel = (): void => call.cancel();
      const timer = setTimeout(() => {
        if (this.count > 1 && to.grpc.getChannel().getConnectivityState(false) === grpc.connectivityState.CONNECTING)
          cancel();
      }, CONNECT_TIMEOUT_MS);
      signal?.addEventListener("abort", cancel);
    });
  }
}

function tlsCredentials(tls: NonNullable<ClientOptions["tls"]>, name: string): grpc.ChannelCredentials {
  checkNames("tls", tls, ["ca", "cert", "key", "domain"]);
  const [ca, key, cert] = (["ca", "key", "cert"] as const).map((field) => {
    if (tls[field]?.includes("-----BEGIN ") ?? true) return tls[field] ? Buffer.from(tls[field]) : null;
    throw new KeylaneError("CONFIG", `tls.${field} must be the content of a PEM file: use readFileSync`);
  });
  if (!key !== !cert) throw new KeylaneError("CONFIG", "mutual TLS needs both tls.cert and tls.key");
  return grpc.credentials.createSsl(ca, key, cert, {
    checkServerIdentity: (_, peer) => checkServerIdentity(name, peer),
  });
}
