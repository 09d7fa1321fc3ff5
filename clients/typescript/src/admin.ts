// The admin client. Its methods are made from the generated descriptions of the services.

import { setTimeout as sleep } from "node:timers/promises";
import { isNetworkFailure, isOutage, type KeylaneError, withUnknownFate } from "./errors.js";
import { AdminServiceDefinition } from "./generated/keylane/v1/admin.js";
import { ClusterServiceDefinition } from "./generated/keylane/v1/cluster.js";
import {
  type CancelTimerRequest,
  type CancelTimerResponse,
  ProducerServiceDefinition,
} from "./generated/keylane/v1/producer.js";
import { checkNames } from "./limits.js";
import { backoff, closeConnection, type Connection, type Servers } from "./servers.js";

export interface CallOptions {
  signal?: AbortSignal;
}

interface Rpc<Request = object, Response = object> {
  name: string;
  requestType: { fromPartial(request: Request): object; encode(request: object): { finish(): Uint8Array } };
  responseType: { decode(bytes: Uint8Array): Response };
}

type Result<R> = R extends { nextPageToken: string }
  ? AsyncGenerator<Extract<R[keyof R], unknown[]>[number]>
  : Promise<R>;
type Methods<Rpcs> = {
  [Name in keyof Rpcs]: Rpcs[Name] extends Rpc<infer Request, infer Response>
    ? (request?: Request, options?: CallOptions) => Result<Response>
    : never;
};

/** A method for each call of admin.proto and cluster.proto. A paged list is an iterator over its entries. */
export type Admin = Methods<typeof AdminServiceDefinition.methods & typeof ClusterServiceDefinition.methods>;

/** A read that finds a working server for a call that is sent only once. */
interface Probe {
  rpc: Rpc;
  request: object;
}

const LIST_QUEUES: Probe = { rpc: AdminServiceDefinition.methods.listQueues, request: { pageSize: 1 } };
const SAFE_TO_REPEAT =
  /^(Get|List|Locate|Peek|(Update|Pause|Resume)(Queue|Tenant)|BanKey|UnbanKey|MoveKey|CreateSchedule|ReplaceEvent)/;

export class AdminCalls {
  readonly methods: Admin;
  #connection?: Connection;

  constructor(private readonly servers: Servers) {
    const methods = [AdminServiceDefinition, ClusterServiceDefinition].flatMap(({ fullName, methods }) =>
      Object.entries<Rpc>(methods).map(([name, rpc]) => [
        name,
        (request = {}, { signal }: CallOptions = {}) => {
          const fields = Object.keys(rpc.requestType.fromPartial({}));
          // Ignoring a misspelt filter would widen the call, as from one key's dead letters to all.
          checkNames(`the request of ${name}`, request, fields);
          return fields.includes("pageToken")
            ? this.#pages(fullName, rpc, request, signal)
            : this.#call(fullName, rpc, request, signal);
        },
      ]),
    );
    this.methods = Object.fromEntries(methods) as Admin;
  }

  /** Sends the producer's `CancelTimer` only once, because a repeat would find nothing to cancel. */
  async cancelTimer(request: CancelTimerRequest, signal?: AbortSignal): Promise<boolean> {
    const { fullName, methods } = ProducerServiceDefinition;
    // This read involves only the key's shard, and is retried until that shard has a leader.
    const probe = { rpc: AdminServiceDefinition.methods.listTimers, request: { ...request, pageSize: 1 } };
    const response = await this.#call(fullName, methods.cancelTimer, request, signal, probe);
    return (response as CancelTimerResponse).cancelled;
  }

  close(): void {
    closeConnection(this.#connection);
    this.#connection = undefined;
  }

  async *#pages(service: string, rpc: Rpc, request: object, signal?: AbortSignal): AsyncGenerator {
    for (;;) {
      const page = (await this.#call(service, rpc, request, signal)) as { nextPageToken: string };
      yield* Object.values<unknown>(page).find(Array.isArray)!;
      if (!page.nextPageToken) return;
      request = { ...request, pageToken: page.nextPageToken };
    }
  }

  /** Retries until the timeout while the cluster has no leader. If no server can be reached, it tries each once. */
  async #call(service: string, rpc: Rpc, request: object, signal?: AbortSignal, probe = LIST_QUEUES): Promise<object> {
    const { servers } = this;
    const encoded = rpc.requestType.encode(rpc.requestType.fromPartial(request)).finish();
    const mayRepeat = SAFE_TO_REPEAT.test(rpc.name);
    if (!mayRepeat) {
      await this.#call(AdminServiceDefinition.fullName, probe.rpc, probe.request, signal).catch((error: unknown) => {
        if (isOutage(error as KeylaneError)) throw error;
      });
    }
    const deadline = performance.now() + servers.timeoutMs;
    // One more than the number of servers, since the first connection may just be stale.
    for (let tries = 0, connectionsLeft = servers.count + 1; ; tries++) {
      signal?.throwIfAborted();
      const connection = (this.#connection ??= servers.connect());
      try {
        const decode = (bytes: Buffer): object => rpc.responseType.decode(bytes);
        return await servers.call(
          connection,
          `${service}/${rpc.name}`,
          encoded,
          decode,
          deadline - performance.now(),
          signal,
        );
      } catch (caught) {
        signal?.throwIfAborted();
        const error = caught as KeylaneError;
        if (!isOutage(error)) throw error;
        servers.markFailed(connection, error);
        if (connection === this.#connection) this.#connection = undefined;
        if (!mayRepeat) throw withUnknownFate(error);
        const delay = backoff(tries);
        if ((isNetworkFailure(error) && !--connectionsLeft) || performance.now() + delay >= deadline) throw error;
        await sleep(delay);
      }
    }
  }
}
