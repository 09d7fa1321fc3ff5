// Calls the server. On the `--listen` port that is the HTTP API, and on the `--http` port its read-only counterpart.

import { session, token } from "./session.js";

const TIMEOUT = 60_000;

/**
 * The RPCs that are not in `AdminService`.
 * @type {Record<string, string>}
 */
const SERVICES = {
  GetCluster: "ClusterService",
  ListShards: "ClusterService",
  LocateQueue: "ClusterService",
  ListHistory: "HistoryService",
  ListMinutes: "HistoryService",
  PushTestEvent: "ConsoleService",
};

export class CallError extends Error {
  /**
   * @param {string} message
   * @param {number} [status] The HTTP status, if there was a reply.
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

let reads = new AbortController();

/** Abandons the reads that are in progress. */
export function cancelReads() {
  reads.abort();
  reads = new AbortController();
}

/** @returns {Promise<Api.Session>} */
export function readSession() {
  return send("page/session", undefined, reads.signal);
}

/**
 * @template {keyof Api.Reads} Method
 * @param {Method} method
 * @param {object} request
 * @returns {Promise<Api.Reads[Method]>}
 */
export function read(method, request) {
  if (!session()?.readOnlyPort) return send(pathOf(method), request, reads.signal);
  const query = new URLSearchParams({ request: JSON.stringify(request) });
  return send(`page/read/${method}?${query}`, undefined, reads.signal);
}

/**
 * Sends a change once. It is not cancelled when the view changes, and never retried.
 * @param {string} method
 * @param {object} request
 * @returns {Promise<Api.Outcome>}
 */
export async function change(method, request) {
  try {
    return await send(pathOf(method), request);
  } catch (error) {
    if (!(error instanceof CallError) || (error.status && error.status < 500)) throw error;
    throw new CallError(`${error.message} (The change may have been made. Check before you repeat it.)`, error.status);
  }
}

/** @param {string} method */
function pathOf(method) {
  return `keylane.v1.${SERVICES[method] ?? "AdminService"}/${method}`;
}

/**
 * @template Reply
 * @param {string} path
 * @param {object} [body] Makes the request a POST.
 * @param {AbortSignal} [cancelled]
 * @returns {Promise<Reply>}
 */
async function send(path, body, cancelled) {
  const headers = new Headers(body && { "content-type": "application/json" });
  if (token()) headers.set("authorization", `Bearer ${token()}`);
  const timeout = AbortSignal.timeout(TIMEOUT);
  const signal = cancelled ? AbortSignal.any([cancelled, timeout]) : timeout;
  // Not a relative address: `fetch` refuses one on a page that was opened with a password in its own.
  const url = new URL(path, location.origin + location.pathname);
  let response, text;
  try {
    response = await fetch(url, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
    text = await response.text();
  } catch {
    cancelled?.throwIfAborted();
    throw new CallError("The server does not answer.");
  }
  if (response.ok) return JSON.parse(text);
  const isJson = response.headers.get("content-type") === "application/json";
  const message = isJson ? JSON.parse(text).message : text.trim().slice(0, 500);
  throw new CallError(message || `The server answered with status ${response.status}.`, response.status);
}
