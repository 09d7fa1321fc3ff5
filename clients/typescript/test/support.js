// Servers, a relay that breaks connections, and waits for conditions.

import { randomInt } from "node:crypto";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { Client } from "keylane";
import { TestServer } from "keylane/testing";

/** Returns the first truthy result of `check`. */
export async function eventually(check) {
  for (const deadline = Date.now() + 120_000; Date.now() < deadline; await sleep(25)) {
    const result = await check();
    if (result) return result;
  }
  throw new Error(`never true: ${check}`);
}

export const range = (count) => Array.from({ length: count }, (_, n) => n);

export async function collect(iterator) {
  const entries = [];
  for await (const entry of iterator) entries.push(entry);
  return entries;
}

/** A promise with an `open` method that resolves it. */
export function gate() {
  let open;
  return Object.assign(new Promise((resolve) => (open = resolve)), { open });
}

/** A free port on a loopback address of its own, so that nothing takes it while a server restarts. */
export async function freeAddress() {
  const host =
    process.platform === "linux" ? `127.${randomInt(1, 255)}.${randomInt(255)}.${randomInt(1, 255)}` : "127.0.0.1";
  const listener = createServer().listen(0, host);
  await once(listener, "listening");
  const { port } = listener.address();
  await once(listener.close(), "close");
  return `${host}:${port}`;
}

/** A client whose `warnings` are collected. */
export function quietClient(addresses, options) {
  const warnings = [];
  return Object.assign(new Client(addresses, { logger: { warn: (it) => warnings.push(it) }, ...options }), {
    warnings,
  });
}

export async function startServer(t, options) {
  const server = await TestServer.start({ address: await freeAddress(), ...options });
  t.after(() => server.close());
  return server;
}

/** A server with the queue `q`. */
export async function setUp(t, settings = {}) {
  const server = await startServer(t);
  const client = quietClient(server.address);
  const admin = client.admin();
  await admin.createQueue({ queue: "q", settings });
  const queue = async () => (await admin.getQueue({ queue: "q" })).queue;
  return {
    server,
    client,
    admin,
    queue,
    isEmpty: async () => (await queue()).pending === 0,
    stored: async (key) =>
      (await collect(admin.peek({ queue: "q", key, pageSize: 1000 }))).map((it) => String(it.payload)),
    async push(...events) {
      const producer = client.producer("q");
      for (const [key, value] of events) producer.send(key, value);
      await producer.close();
    },
  };
}

/** Runs a worker until `drain` or `cancel` is called, or the test ends. */
export function work(t, client, handler, options) {
  const [drain, cancel] = [new AbortController(), new AbortController()];
  const done = client.worker("q", options).run(handler, { signal: drain.signal, cancelSignal: cancel.signal });
  t.after(() => {
    cancel.abort();
    done.catch(() => {});
  });
  const stopWith = (controller) => () => {
    controller.abort();
    return done;
  };
  return { done, drain: stopWith(drain), cancel: stopWith(cancel) };
}

/** Returns a function that passes on a client's HTTP/2 bytes, without the DATA frames that arrive while `drops()`. */
function dataFrameFilter(drops) {
  const [PREFACE_BYTES, HEADER_BYTES, DATA] = [24, 9, 0];
  let [rest, isPreface] = [Buffer.alloc(0), true];
  return (data) => {
    const passed = [];
    for (rest = Buffer.concat([rest, data]); rest.length >= HEADER_BYTES; isPreface = false) {
      const size = isPreface ? PREFACE_BYTES : HEADER_BYTES + rest.readUIntBE(0, 3);
      if (rest.length < size) break;
      if (isPreface || rest[3] !== DATA || !drops()) passed.push(rest.subarray(0, size));
      rest = rest.subarray(size);
    }
    return Buffer.concat(passed);
  };
}

/**
 * Forwards TCP to `target`. It can drop either direction, and cut a connection after `maxBytes` of requests.
 * `onRequest`, if set, is shown each chunk that a client sends. If `dropsMessages` is defined before a client connects,
 * it says whether to drop that client's gRPC messages. Pings still pass, so the connection does not time out.
 */
export async function startRelay(t, target) {
  const sockets = new Set();
  const relay = { dropsRequests: false, dropsResponses: false, maxBytes: Infinity, connections: 0, dropped: 0 };
  relay.cut = () => sockets.forEach((socket) => socket.destroy());
  const listener = createServer({ noDelay: true }, (client) => {
    const [host, port] = target.split(":");
    const server = connect({ host, port, noDelay: true });
    relay.connections++;
    const filter = "dropsMessages" in relay ? dataFrameFilter(() => relay.dropsMessages) : (data) => data;
    client.on("data", (data) => {
      relay.onRequest?.(data);
      if (client.bytesRead > relay.maxBytes) client.destroy();
      else if (relay.dropsRequests) relay.dropped += data.length;
      else server.write(filter(data));
    });
    server.on("data", (data) => relay.dropsResponses || client.write(data));
    for (const socket of [client, server]) {
      sockets.add(socket);
      socket.on("error", () => {}).on("close", () => [client, server].forEach((it) => sockets.delete(it.destroy())));
    }
  }).listen(0, "127.0.0.1");
  await once(listener, "listening");
  t.after(() => {
    listener.close();
    relay.cut();
  });
  return Object.assign(relay, { address: `127.0.0.1:${listener.address().port}` });
}
