// A real server for tests.

import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";

const START_TIMEOUT_MS = 60_000;

/** Runs `$KEYLANE_BINARY`, or else `keylane` from the PATH, on a temporary directory. */
export class TestServer implements AsyncDisposable {
  /** What the server has logged. */
  log = "";
  readonly #directory = mkdtempSync(join(tmpdir(), "keylane-test-"));
  #process?: ChildProcess;

  private constructor(
    public address: string,
    private readonly args: string[],
  ) {}

  /** `args` are more flags for `keylane serve`. Pass `address` if it must be known beforehand, as in a cluster. */
  static async start({
    args = [],
    address = "127.0.0.1:0",
  }: { args?: string[]; address?: string } = {}): Promise<TestServer> {
    const server = new TestServer(address, args);
    await server.restart().catch(async (error: unknown) => {
      await server.close();
      throw error;
    });
    return server;
  }

  /** Kills the server if it runs, and starts it with the same data and address. */
  async restart(): Promise<void> {
    await this.kill();
    const binary = process.env.KEYLANE_BINARY || "keylane";
    // The developer's own settings must not reach a test.
    const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => !name.startsWith("KEYLANE_")));
    const args = [
      "serve",
      "--data",
      join(this.#directory, "data"),
      "--http",
      "off",
      "--listen",
      this.address,
      ...this.args,
    ];
    const child = (this.#process = spawn(binary, args, { env, stdio: ["ignore", "pipe", "pipe"] }));
    const kill = (): void => void child.kill("SIGKILL");
    const watchdog = setTimeout(kill, START_TIMEOUT_MS);
    process.once("exit", kill);
    child.once("close", () => process.off("exit", kill));
    child.stderr.setEncoding("utf8").on("data", (text: string) => (this.log += text));
    this.address = await new Promise<string>((resolve, reject) => {
      createInterface(child.stdout).once("line", (line) => resolve(/listening on (\S+)/.exec(line)?.[1] ?? line));
      child.once("error", (cause) =>
        reject(new Error(`cannot run ${binary}: put it on the PATH, or set KEYLANE_BINARY`, { cause })),
      );
      child.once("close", () => reject(new Error(`the server did not start:\n${this.log}`)));
    }).finally(() => clearTimeout(watchdog));
  }

  /** Ends the server as a crash would. Its data stays. */
  async kill(): Promise<void> {
    if (this.#process?.pid && this.#process.kill("SIGKILL")) await once(this.#process, "exit");
  }

  /** Kills the server, and removes its data. */
  async close(): Promise<void> {
    await this.kill();
    rmSync(this.#directory, { recursive: true, force: true });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
