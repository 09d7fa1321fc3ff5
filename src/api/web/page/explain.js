// Says why a key waits, and links to the place where that can be changed. `keylane key show` gives the same reasons.

import { count, duration, enumName, number, quoted } from "./format.js";
import { link, queueLink } from "./place.js";

/**
 * @param {Api.Queue} queue
 * @param {Api.Key} key
 * @returns {Content}
 */
export function explain(queue, key) {
  const ban = key.banLeft ? ` for ${duration(key.banLeft)} more` : "";
  return [reason(queue, key), key.banned && ` It is banned: its pushes are refused${ban}.`];
}

/**
 * @param {Api.Queue} queue
 * @param {Api.Key} key
 * @returns {Content}
 */
function reason(queue, key) {
  const [event, wait, times] = [`Event ${key.firstId}`, duration(key.wait), count(key.failures, "time")];
  const status = enumName(key.status);
  if (["ready", "no-worker"].includes(status) && fansOut(queue)) {
    return "It is ready, and waits for its turn to be passed on to the queues in fan_out.";
  }
  switch (status) {
    case "empty":
      return "It has no unfinished events.";
    case "ready":
      return `It waits for its turn: the queue has ${count(queue.readyKeys, "ready key")} for ${count(queue.workers, "worker")}.`;
    case "leased":
      return [
        worker(queue, key),
        ` has had it for ${duration(key.lease?.age)}, and is to finish event ${key.firstId}.`,
      ];
    case "backoff":
      return `${event} has failed ${times}, and is tried again in ${wait}.`;
    case "delayed":
      return `${event} is delayed, and is due in ${wait}.`;
    case "held": {
      const cause = key.failures ? `has failed ${times}` : "cannot be delivered";
      return `${event} ${cause}, and ${key.wait ? `is tried again in ${wait}` : "is not tried again until an operator acts"}.`;
    }
    case "rate-limited":
      return [setting(queue, "rate_per_key"), `, which lets it go on in ${wait}.`];
    case "paused":
      return ["It is ready, but ", link({ queue: queue.name }, "the queue"), " is paused."];
    case "no-worker":
      if (!queue.workers) return "It is ready, but no worker is connected.";
      return `It is ready, but no worker that is connected takes new work of priority ${number(key.priority)}.`;
    case "deferred":
      return ["It is ready, but a worker's inbox is full, and ", setting(queue, "on_overflow"), "."];
    case "handover":
      return `An earlier worker may still be running it, for up to ${wait} more.`;
    case "suspect":
      return `${event} was lost with its worker ${times}. It waits for a nearly empty inbox, where it can harm few others.`;
    case "in-flight":
      return `An SQS consumer has received its first events, and has ${wait} to delete them.`;
    case "debounced":
      return [setting(queue, "debounce"), `, so it is due in ${wait} unless another event arrives.`];
    case "limited":
      return ["It is ready, but ", limit(queue, key), key.wait && `, for ${wait} more`, "."];
    case "moving":
      return "It is moving to another shard, because its queue is getting more.";
    case "outbox-full":
      return ["It has emitted to a queue that is far behind.", slowestTarget(queue)];
    default:
      return `Its status is ${status}.`;
  }
}

/**
 * @param {Api.Queue} queue
 * @param {Api.Key} key
 * @returns {Content}
 */
function limit(queue, key) {
  const tenant = link({ queue: queue.name, tab: "tenants", tenant: key.tenant }, ["its tenant ", quoted(key.tenant)]);
  /** @type {Record<string, Content>} */
  const clauses = {
    LIMIT_TENANT_PAUSED: [tenant, " is paused"],
    LIMIT_TENANT_THROTTLED: ["a handler has throttled ", tenant],
    LIMIT_TENANT_RATE: [tenant, " is at its rate limit"],
    LIMIT_TENANT_CONCURRENCY: [tenant, " is at its concurrency limit"],
    LIMIT_QUEUE_THROTTLED: "a handler has throttled the queue",
    LIMIT_QUEUE_RATE: ["the queue is at its limit: ", setting(queue, "rate_per_queue")],
    LIMIT_QUEUE_CONCURRENCY: ["the queue is at its limit: ", setting(queue, "concurrency_per_queue")],
  };
  return clauses[key.limit ?? ""] ?? "it is at a limit";
}

/**
 * @param {Api.Queue} queue
 * @param {string} name
 */
function setting(queue, name) {
  return [link({ queue: queue.name, tab: "settings" }, name), " is ", quoted(queue.settings?.[name])];
}

/**
 * @param {Api.Queue} queue
 * @param {Api.Key} key
 */
function worker(queue, key) {
  if (!key.worker) return "A worker with no name";
  return ["Worker ", link({ queue: queue.name, tab: "workers" }, quoted(key.worker))];
}

/** @param {Api.Queue} queue */
function fansOut({ settings = {} }) {
  return Object.entries(settings).some(([name, value]) => /^fan_out(\.|$)/.test(name) && value !== "off");
}

/**
 * The server does not say which target a key waits for, so this names the one with the most events.
 * @param {Api.Queue} queue
 */
function slowestTarget({ targets = [] }) {
  const [target] = targets.toSorted((a, b) => number(b.events) - number(a.events));
  if (!target?.queue) return null;
  const error = target.lastError && [": ", quoted(target.lastError)];
  return [` The outbox holds ${count(target.events, "event")} for `, queueLink(target.queue), error, "."];
}

/** @param {NonNullable<Api.Queue["growth"]>} growth */
export function growthText({ fromShards, toShards, moving, percent = 0, waitsFor }) {
  const stage = moving ? `${percent}% moved` : "preparing";
  return `Growing from ${fromShards} to ${toShards} shards: ${stage}.${waitsFor ? ` Waiting: ${waitsFor}.` : ""}`;
}
