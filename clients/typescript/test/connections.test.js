import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:net";
import { it } from "node:test";
import { Channel, connectivityState, credentials } from "@grpc/grpc-js";
import { eventually, freeAddress, quietClient, range } from "./support.js";

it("leaves no connection behind that was tried during an outage", async (t) => {
  const address = await freeAddress();
  // Half of the calls time out before they connect.
  const admins = range(10).map((n) => quietClient(address, { timeoutMs: n % 2 ? 30_000 : 1 }).admin());
  await Promise.all(admins.map((admin) => assert.rejects(admin.getQueue({ queue: "q" }))));

  // This channel retries later than any that was closed could.
  const last = new Channel(address, credentials.createInsecure(), { "grpc.initial_reconnect_backoff_ms": 3000 });
  t.after(() => last.close());
  await eventually(() => last.getConnectivityState(true) === connectivityState.TRANSIENT_FAILURE);

  const [host, port] = address.split(":");
  const sockets = [];
  const settings = Buffer.from([0, 0, 0, 4, 0, 0, 0, 0, 0]);
  const listener = createServer((socket) => sockets.push(socket.on("error", () => {})) && socket.write(settings));
  await once(listener.listen(Number(port), host), "listening");
  t.after(() => {
    listener.close();
    for (const socket of sockets) socket.destroy();
  });
  await eventually(() => last.getConnectivityState(true) === connectivityState.READY);
  assert.equal(sockets.length, 1);
});
