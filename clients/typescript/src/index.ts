export type { Admin, CallOptions } from "./admin.js";
export { Client } from "./client.js";
export { type ErrorCode, KeylaneError } from "./errors.js";
export type {
  Assignment,
  DeadLetter,
  Key,
  Queue,
  Schedule,
  StoredEvent,
  StoredTimer,
  Tenant,
} from "./generated/keylane/v1/admin.js";
export { KeyOrder, KeyStatus, Limit, TenantOrder, WorkerStatus } from "./generated/keylane/v1/admin.js";
export type { Confirmation, Receipt } from "./producer/confirmation.js";
export type { SendOptions } from "./producer/event.js";
export type { Producer, ProducerOptions } from "./producer/producer.js";
export type { Timer } from "./producer/timer.js";
export type { ClientOptions } from "./servers.js";
export type { Delivery } from "./worker/delivery.js";
export { Failure, type PostponeScope } from "./worker/failure.js";
export type { BatchHandler, Handler, RunOptions, Worker, WorkerOptions } from "./worker/worker.js";
