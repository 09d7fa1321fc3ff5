// Who the visitor is, and what they may do. The token is kept for this tab only, and is sent only in a header.

const TOKEN = "keylane-token";

/** @type {Api.Session | undefined} */
let current;

/** Undefined until the server has accepted the visitor. */
export const session = () => current;

/** @param {Api.Session} accepted */
export function startSession(accepted) {
  current = accepted;
}

export const token = () => sessionStorage.getItem(TOKEN);

/** @param {string} secret */
export function setToken(secret) {
  sessionStorage.setItem(TOKEN, secret);
}

export function endSession() {
  sessionStorage.removeItem(TOKEN);
  current = undefined;
}

/**
 * Decides which buttons are offered. The server checks the right again.
 * @param {string} queue
 */
export function mayChange(queue) {
  const patterns = current?.admin ?? [];
  return patterns.some((it) => (it.endsWith("*") ? queue.startsWith(it.slice(0, -1)) : queue === it));
}

export const isServerAdmin = () => current?.admin.includes("*") ?? false;

/** The `--http` port returns no payload, header or key state. */
export const showsPayloads = () => current?.readOnlyPort === false;
