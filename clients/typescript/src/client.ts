// The client, which holds the servers' addresses and makes producers, workers and the admin client.

import { type Admin, AdminCalls } from "./admin.js";
import { BufferedProducer, type Producer, type ProducerOptions } from "./producer/producer.js";
import { type ClientOptions, Servers } from "./servers.js";
import { Worker, type WorkerOptions } from "./worker/worker.js";

/** A Keylane server or cluster. It connects on first use, so a program can start before its server. */
export class Client {
  readonly #servers: Servers;
  readonly #admin: AdminCalls;

  /** `addresses` is `HOST:PORT`, or several. The default is `$KEYLANE_SERVER`, and then `127.0.0.1:7420`. */
  constructor(addresses?: string | readonly string[], options: ClientOptions = {}) {
    if (addresses && typeof addresses !== "string" && !Array.isArray(addresses))
      throw new TypeError("the addresses come before the options: write new Client(addresses, options)");
    this.#servers = new Servers(String(addresses ?? (process.env.KEYLANE_SERVER || "127.0.0.1:7420")), options);
    this.#admin = new AdminCalls(this.#servers);
  }

  /** Makes a producer for one queue. Keep it, because each has its own connections. */
  producer(queue: string, options: ProducerOptions = {}): Producer {
    return new BufferedProducer(this.#servers, this.#admin, queue, options);
  }

  worker(queue: string, options: WorkerOptions = {}): Worker {
    return new Worker(this.#servers, queue, options);
  }

  admin(): Admin {
    return this.#admin.methods;
  }

  /** Closes the connection of the admin client and `cancelTimer`. An open one does not keep the process alive. */
  close(): void {
    this.#admin.close();
  }
}
