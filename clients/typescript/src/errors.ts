// The client's one error type, and its conversion from the server's statuses and refusals.

import { status, type StatusObject } from "@grpc/grpc-js";
import type { Duration } from "./generated/google/protobuf/duration.js";
import type * as pb from "./generated/keylane/v1/error.js";
import { ErrorInfo, RetryInfo, Status } from "./generated/status.js";

/** The server's error codes, and those of the client. Later versions may add codes. */
export type ErrorCode =
  Exclude<keyof typeof pb.ErrorCode, "UNSPECIFIED" | "UNRECOGNIZED"> | "CONFIG" | "TIMED_OUT" | "CLOSED" | "OTHER";

const TRANSIENT: ErrorCode[] = ["UNAVAILABLE", "TIMED_OUT", "QUEUE_FULL", "KEY_FULL", "SERVER_FULL", "EVICTED"];

// For a status that gRPC or a proxy made. Any other status may have interrupted a call, so it counts as an outage.
const CODES: Partial<Record<status, ErrorCode>> = {
  [status.INVALID_ARGUMENT]: "INVALID",
  [status.OUT_OF_RANGE]: "INVALID",
  [status.UNAUTHENTICATED]: "UNAUTHENTICATED",
  [status.PERMISSION_DENIED]: "FORBIDDEN",
  [status.DEADLINE_EXCEEDED]: "TIMED_OUT",
  [status.UNIMPLEMENTED]: "OTHER",
};

const REMEDIES: Partial<Record<status, string>> = {
  [status.UNAVAILABLE]: ": check that Keylane runs there, and that the TLS settings match",
  [status.UNIMPLEMENTED]:
    ": check that this is Keylane's API port, 7420 by default, and that the server is recent enough",
};

/** A failure of a call or of an event. */
export class KeylaneError extends Error {
  override readonly name = "KeylaneError";

  constructor(
    readonly code: ErrorCode,
    message: string,
    /** How long the server asks you to wait before a retry. */
    readonly retryAfterMs?: number,
    /** If true, the event or change may have been stored despite the error. If false, it was not stored. */
    readonly fateUnknown = false,
  ) {
    super(message);
  }

  /** Whether the same call may succeed later. Check `fateUnknown` before you repeat it. */
  get isRetryable(): boolean {
    return this.retryAfterMs !== undefined || TRANSIENT.includes(this.code);
  }
}

/** Whether the call went unanswered, as opposed to being refused. */
export const isOutage = (error: KeylaneError): boolean => error.code === "UNAVAILABLE" || error.code === "TIMED_OUT";

/** Whether an outage came from the network or a proxy. The server's own have a retry delay. */
export const isNetworkFailure = (error: KeylaneError): boolean => isOutage(error) && error.retryAfterMs === undefined;

export const withUnknownFate = (error: KeylaneError): KeylaneError =>
  new KeylaneError(error.code, `${error.message} (it may or may not have been stored)`, error.retryAfterMs, true);

export const toMs = (duration: Duration): number => duration.seconds * 1e3 + duration.nanos / 1e6;

export function fromRefusal({ code, message, retryAfter }: pb.Error): KeylaneError {
  const name = code === "UNRECOGNIZED" ? "OTHER" : (code.replace("ERROR_CODE_", "") as ErrorCode);
  return new KeylaneError(name, message || `the server refused the event: ${name}`, retryAfter && toMs(retryAfter));
}

export function fromStatus({ code, details, metadata }: StatusObject, address: string): KeylaneError {
  try {
    const parts = Status.decode(metadata.get("grpc-status-details-bin")[0] as Buffer).details;
    const part = (type: string): Buffer => parts.find((it) => it.typeUrl.endsWith(type))?.value ?? Buffer.alloc(0);
    const { domain, reason } = ErrorInfo.decode(part("/google.rpc.ErrorInfo"));
    const { retryDelay } = RetryInfo.decode(part("/google.rpc.RetryInfo"));
    if (domain === "keylane") return new KeylaneError(reason as ErrorCode, details, retryDelay && toMs(retryDelay));
  } catch {
    // The details are missing or malformed, so the status is not Keylane's.
  }
  const message = `the call to ${address} ended with ${status[code]} (${details})${REMEDIES[code] ?? ""}`;
  return new KeylaneError(CODES[code] ?? "UNAVAILABLE", message);
}
