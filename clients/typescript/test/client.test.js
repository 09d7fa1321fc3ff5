import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { describe, it } from "node:test";
import { trace } from "@opentelemetry/api";
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from "@opentelemetry/sdk-trace-node";
import { Client, KeyStatus } from "keylane";
import { TestServer } from "keylane/testing";
import {
  collect,
  eventually,
  freeAddress,
  quietClient,
  range,
  setUp,
  startRelay,
  startServer,
  work,
} from "./support.js";

describe("a client", { concurrency: 4 }, () => {
  it("names a bad option", async () => {
    const address = await freeAddress();
    for (const [make, message] of [
      [() => new Client("localhost"), /HOST:PORT/],
      [() => new Client([]), /HOST:PORT/],
      [() => new Client("localhost:99999"), /HOST:PORT/],
      [() => new Client(address, { token: "a\nb" }), /one line/],
      [() => new Client(address, { tls: { ca: "ca.pem" } }), /content of a PEM file/],
      [() => new Client(address, { tls: { key: "-----BEGIN " } }), /needs both/],
      [() => new Client(address).producer("a b"), /not a queue name/],
      [() => new Client(address).producer("q", { acks: "some" }), /acks must be/],
      [() => new Client(address).producer("q", { deliveryTimeoutMs: Infinity }), /deliveryTimeoutMs/],
      [() => new Client(address).worker("q", { concurrency: 0 }), /concurrency/],
    ]) {
      assert.throws(make, message);
    }
  });

  it("makes admin calls, and pages through lists", async (t) => {
    const { admin, push } = await setUp(t);
    await push(...range(250).map((n) => [`k${n}`, n]));
    const keys = await collect(admin.listKeys({ queue: "q", status: KeyStatus.NO_WORKER }));
    assert.equal(new Set(keys.map((it) => it.key)).size, 250);
    assert.deepEqual(await admin.purgeQueue({ queue: "q" }), { purged: 250 });
    assert.equal((await admin.getCluster()).members.length, 1);
    await assert.rejects(admin.createQueue({ queue: "q" }), { code: "QUEUE_EXISTS", isRetryable: false });
    await assert.rejects(admin.getQueue({ queue: "missing" }), { code: "QUEUE_NOT_FOUND" });
  });

  it("passes over addresses that refuse or ignore connections", async (t) => {
    const { server } = await setUp(t);
    const silent = Object.assign(await startRelay(t, server.address), { dropsRequests: true, dropsResponses: true });
    const addresses = [await freeAddress(), silent.address, server.address];
    const producer = quietClient(addresses).producer("q");
    const [receipt] = await Promise.all([
      producer.send("k", 0),
      quietClient(addresses).admin().pauseQueue({ queue: "q" }),
    ]);
    assert.ok(receipt.id);
    await producer.close();
    await assert.rejects(quietClient(addresses[0]).admin().deleteQueue({ queue: "q" }), {
      code: "UNAVAILABLE",
      fateUnknown: false,
    });
    const aborted = quietClient(silent.address)
      .admin()
      .getCluster({}, { signal: AbortSignal.timeout(10) });
    await assert.rejects(aborted, { name: "TimeoutError" });
  });

  it("loses and reorders nothing when a cluster's leader is killed", async (t) => {
    const addresses = await Promise.all(range(3).map(freeAddress));
    const nodes = await Promise.all(
      addresses.map((address) => startServer(t, { address, args: ["--cluster", String(addresses)] })),
    );
    const client = quietClient(addresses);
    const [producer, admin, problems] = [client.producer("q"), client.admin(), []];
    const worker = work(t, client, (event) => {
      if (Number(event.state) !== event.json()) problems.push(event);
      event.setState(event.json() + 1);
    });
    await producer.send("first", 0);
    const { leaders } = await admin.locateQueue({ queue: "q" });
    for (const n of range(4000)) {
      const sent = producer.send(`k${n % 10}`, Math.floor(n / 10));
      if (n === 1000) await sent;
      if (n === 2000) await nodes.find((node) => node.address === leaders[0]).kill();
    }
    await producer.close();
    await eventually(async () => (await admin.getQueue({ queue: "q" })).queue.pending === 0);
    await worker.drain();
    assert.deepEqual(problems, []);
    for (const n of range(10))
      assert.equal(String((await admin.getKey({ queue: "q", key: `k${n}` })).key.state), "400");
  });

  it("connects with mutual TLS and a token, and is refused without them", async (t) => {
    const cwd = mkdtempSync(join(tmpdir(), "keylane-tls-"));
    t.after(() => rmSync(cwd, { recursive: true }));
    const run = (program, args) => execFileSync(program, args.split(" "), { cwd, encoding: "utf8", stdio: "pipe" });
    const request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc";
    run("openssl", `${request} -subj /CN=authority -keyout ca-key.pem -out ca.pem`);
    const extensions = "-addext subjectAltName=DNS:queue.test,IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    run(
      "openssl",
      `${request} -subj /CN=keylane -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca-key.pem ${extensions}`,
    );
    const token = run(process.env.KEYLANE_BINARY ?? "keylane", "token create shop --tokens tokens.toml --push q");
    const files = { "tls-cert": "cert.pem", "tls-key": "key.pem", "tls-client-ca": "ca.pem", tokens: "tokens.toml" };
    const args = Object.entries(files).map(([flag, file]) => `--${flag}=${join(cwd, file)}`);
    const { address } = await startServer(t, { address: "127.0.0.1:0", args });
    const [ca, cert, key] = ["ca", "cert", "key"].map((name) => readFileSync(join(cwd, `${name}.pem`)));
    const tls = { ca, cert, key };

    const client = quietClient(address, { token, tls });
    const [allowed, forbidden] = [client.producer("q"), client.producer("other")];
    assert.ok((await allowed.send("k", 0)).id);
    await assert.rejects(forbidden.send("k", 0), { code: "FORBIDDEN", fateUnknown: false });
    await allowed.close();
    await assert.rejects(forbidden.close(), { code: "FORBIDDEN" });
    await assert.rejects(work(t, client, () => {}).done, { code: "FORBIDDEN" });

    const ask = (options) => quietClient(address, options).admin().getCluster();
    assert.ok(await ask({ token, tls: { ...tls, domain: "queue.test" } }));
    await assert.rejects(ask({ tls }), { code: "UNAUTHENTICATED" });
    for (const wrong of [
      undefined,
      { ca },
      { cert, key },
      { ...tls, domain: "other.test" },
      { ...tls, domain: "127.0.0.2" },
    ]) {
      await assert.rejects(ask({ token, tls: wrong }), { code: "UNAVAILABLE" });
    }
  });

  it("runs a handler in a child of the span that sent its event", async (t) => {
    const exporter = new InMemorySpanExporter();
    new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] }).register();
    const { client, push, isEmpty } = await setUp(t);
    const parent = await trace.getTracer("test").startActiveSpan("request", async (span) => {
      await push(["k", "traced"]);
      return span.spanContext();
    });
    await push(["k", "plain"]);
    const traces = [];
    const worker = work(t, client, () => traces.push(trace.getActiveSpan()?.spanContext().traceId));
    await eventually(isEmpty);
    await worker.drain();
    assert.deepEqual(traces, [parent.traceId, undefined]);
    const span = await eventually(() => exporter.getFinishedSpans()[0]);
    assert.deepEqual([span.name, span.parentSpanContext.spanId], ["process q", parent.spanId]);
  });

  it("shows why a test server did not start", async () => {
    await assert.rejects(TestServer.start({ args: ["--no-such-flag"] }), /--no-such-flag/);
  });
});
