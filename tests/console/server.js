// Starts a server for a test, and calls its HTTP API.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout } from "node:timers/promises";

/** Only a failing test waits this long. */
export const TIMEOUT = 60_000;

/** @param {string} text */
export const base64 = (text) => Buffer.from(text).toString("base64");

export class Server {
  /** The `--listen` port and the `--http` port. */
  url = "";
  metricsUrl = "";
  /** @type {Record<string, string>} By their names. */
  tokens = {};

  #binary;
  #folder = mkdtempSync(join(tmpdir(), "keylane-console-"));
  /** @type {import("node:child_process").ChildProcess[]} */
  #processes = [];

  constructor(binary = process.env.KEYLANE_BINARY ?? assert.fail("set KEYLANE_BINARY, or run tests/console/check")) {
    this.#binary = binary;
  }

  /** @param {Record<string, string[]>} [tokens] Each token's flags. With any, there is also `root`. */
  async start(tokens) {
    const flags = ["--data", join(this.#folder, "data"), "--listen", "127.0.0.1:0", "--log-level", "error"];
    if (tokens) {
      const file = join(this.#folder, "tokens.toml");
      for (const [name, rights] of Object.entries({ root: ["--admin", "*"], ...tokens })) {
        const create = ["token", "create", name, "--tokens", file, ...rights];
        this.tokens[name] = execFileSync(this.#binary, create, { encoding: "utf8", stdio: "pipe" }).trim();
      }
      flags.push("--tokens", file);
    }
    const { value: line = "" } = await this.run("serve", ...flags).next();
    const [api, metrics] = line.match(/127\.0\.0\.1:\d+/g) ?? assert.fail("the server did not start");
    [this.url, this.metricsUrl] = [`http://${api}/`, `http://${metrics}/`];
    return this;
  }

  /**
   * Runs a command until the server is stopped.
   * @param {string[]} words
   * @returns {AsyncIterator<string, undefined>} The lines of its output.
   */
  run(...words) {
    const env = { ...process.env, KEYLANE_SERVER: URL.parse(this.url)?.host, KEYLANE_ACCESS_TOKEN: this.tokens.root };
    const child = spawn(this.#binary, words, { env, stdio: ["ignore", "pipe", "ignore"] });
    this.#processes.push(child);
    return createInterface(child.stdout)[Symbol.asyncIterator]();
  }

  async stop() {
    for (const child of this.#processes.reverse()) if (child.kill("SIGKILL")) await once(child, "exit");
    rmSync(this.#folder, { recursive: true, force: true });
  }

  /**
   * @param {string} method `Service/Method`, or a method of `AdminService`.
   * @param {object} request
   * @returns {Promise<any>}
   */
  async call(method, request) {
    const path = method.includes("/") ? method : `AdminService/${method}`;
    const headers = { "content-type": "application/json", authorization: `Bearer ${this.tokens.root}` };
    const response = await fetch(`${this.url}keylane.v1.${path}`, {
      method: "POST",
      headers,
      body: JSON.stringify(request),
    });
    const reply = await response.json();
    assert.ok(response.ok, `${method}: ${reply.message}`);
    return reply;
  }

  /**
   * @param {string} queue
   * @param {({ payload?: string } & Record<string, unknown>)[]} events With their payloads as text.
   */
  async push(queue, ...events) {
    const encoded = events.map((event) => ({ ...event, payload: base64(event.payload ?? "") }));
    const { results } = await this.call("ProducerService/Push", { queue, events: encoded });
    for (const { error } of results) assert.equal(error, undefined);
  }

  /**
   * Fails the first event of the only ready key, so that the key is held.
   * @param {string} queue
   * @param {string} reason
   */
  async hold(queue, reason, worker = "billing") {
    await this.call("UpdateQueue", { queue, settings: { max_attempts: "1", hold_retry: "off" } });
    const { leases } = await this.call("WorkerService/Pull", { queue, worker, wait: "60s" });
    const [{ key, token, events }] = leases;
    await this.call("WorkerService/Nack", { queue, nacks: [{ key, token, id: events[0].id, reason }] });
  }

  /**
   * @param {string} queue
   * @returns {Promise<Api.Queue>}
   */
  async queue(queue) {
    return (await this.call("GetQueue", { queue })).queue;
  }

  /**
   * The operators' actions on a queue, oldest first.
   * @param {string} queue
   * @returns {Promise<Api.HistoryEntry[]>}
   */
  async actions(queue) {
    /** @type {Api.Reads["ListHistory"]} */
    const { entries = [] } = await this.call("HistoryService/ListHistory", { queue });
    return entries.filter((entry) => entry.actor).reverse();
  }
}

/**
 * @param {string} what
 * @param {() => unknown} isTrue
 */
export async function eventually(what, isTrue) {
  for (const deadline = Date.now() + TIMEOUT; !(await isTrue()); await setTimeout(20)) {
    assert.ok(Date.now() < deadline, `gave up waiting for ${what}`);
  }
}
