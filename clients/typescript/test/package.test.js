// Installs the packed package outside the checkout. There it type-checks and runs every sample of the manual's page.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { it } from "node:test";
import { promisify } from "node:util";
import { quietClient, startServer } from "./support.js";

const root = join(import.meta.dirname, "..");

it("runs the manual's samples from the installed package", async (t) => {
  const cwd = mkdtempSync(join(tmpdir(), "keylane-package-"));
  t.after(() => rmSync(cwd, { recursive: true }));
  const server = await startServer(t);
  const env = { ...process.env, KEYLANE_SERVER: server.address, NODE_TEST_CONTEXT: undefined };
  const run = (program, ...args) => promisify(execFile)(program, args, { cwd, env, signal: t.signal });

  writeFileSync(join(cwd, "package.json"), '{"type": "module"}');
  const tarball = (await run("npm", "pack", "--silent", "--ignore-scripts", root)).stdout.trim();
  await run("npm", "install", "--prefer-offline", "--ignore-scripts", "--no-audit", `./${tarball}`);

  const pages = ["../../docs/typescript.md", "README.md"].map((page) => readFileSync(join(root, page), "utf8"));
  const samples = [...pages.join("").matchAll(/^```ts\n(.*?)^```/gms)].map((match) => match[1]);
  samples.forEach((sample, n) => writeFileSync(join(cwd, `${n}.ts`), sample));
  const flags = [
    "--strict",
    "--module",
    "nodenext",
    "--target",
    "es2022",
    "--lib",
    "es2022",
    "--types",
    "node",
    "--skipLibCheck",
  ];
  const files = samples.map((_, n) => `${n}.ts`);
  await run(join(root, "node_modules/.bin/tsc"), ...flags, "--typeRoots", join(root, "node_modules/@types"), ...files);

  const outputs = [];
  for (const [n, sample] of samples.entries()) {
    const running = run(process.execPath, `${n}.js`);
    if (sample.includes("until SIGTERM")) {
      await Promise.race([running, new Promise((resolve) => running.child.stdout.once("data", resolve))]);
      running.child.kill();
    }
    outputs.push((await running).stdout);
  }
  assert.equal(outputs[0], "customer-1 { total: 42 }\n");
  const admin = quietClient(server.address).admin();
  assert.equal((await admin.getQueue({ queue: "orders" })).queue.pending, 0);
});
