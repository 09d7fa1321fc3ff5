// The TypeScript SDK's driver for the conformance suite. clients/conformance/README.md defines what it does.

import { createInterface } from "node:readline";
import { context, propagation, ROOT_CONTEXT, trace } from "@opentelemetry/api";
import { NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import {
  Client,
  type Delivery,
  Failure,
  KeylaneError,
  type PostponeScope,
  type Producer,
  type Timer,
} from "../src/index.js";

interface Config {
  addresses: string;
  queue: string;
  token: string;
  ca: string;
  delivery_timeout_ms: number;
  name: string;
  concurrency: number;
}

interface Send {
  do: "send";
  key: string;
  payload: string;
  dedup_id: string;
  headers: Record<string, string>;
  traceparent: string;
  timer: { name: string; after_ms: number | null; at_ms: number | null } | null;
}

interface CancelTimer {
  do: "cancel_timer";
  key: string;
  name: string;
}

interface Emit extends Omit<Send, "do" | "traceparent"> {
  queue: string;
  repeat: number;
  type: string;
  delay_ms: number;
}

interface Finish {
  do: "finish";
  call: number;
  outcome: "ack" | "error" | "retry" | "postpone" | "give_up";
  delay_ms: number;
  scope: PostponeScope;
  state: string | null;
  cancel_timers: string[];
  emit: Emit[];
}

interface WorkBatches {
  do: "work_batches";
  max_events: number;
  per_key: boolean;
  fails_alone: boolean;
}

type Command = Send | WorkBatches | CancelTimer | Finish | { do: "close" | "work" | "drain" | "pending" };

new NodeTracerProvider().register();
const config = JSON.parse(process.argv[2]!) as Config;
const client = new Client(config.addresses, {
  token: config.token || undefined,
  tls: config.ca ? { ca: config.ca } : undefined,
});
const worker = client.worker(config.queue, { name: config.name, concurrency: config.concurrency });
const drain = new AbortController();
const waitingCalls = new Map<number, (command: Finish) => void>();
let producer: Producer | undefined;
let calls = 0;

function report(is: string, fields: object): void {
  console.log(JSON.stringify({ is, at: Date.now(), ...fields }));
}

function kind(error: unknown): string {
  if (!(error instanceof KeylaneError)) throw error;
  return error.code.toLowerCase();
}

function reportEnd(is: string, running: Promise<void>): void {
  running.then(
    () => report(is, { error: null }),
    (error: unknown) => report(is, { error: kind(error) }),
  );
}

function sender(): Producer {
  return (producer ??= client.producer(config.queue, { deliveryTimeoutMs: config.delivery_timeout_ms }));
}

function timerOf(timer: Send["timer"]): Timer | undefined {
  if (!timer) return undefined;
  const { name, after_ms: afterMs, at_ms: atMs } = timer;
  return afterMs === null ? { name, at: new Date(atMs!) } : { name, afterMs };
}

async function send({ key, payload, dedup_id: dedupId, headers, traceparent, timer }: Send): Promise<void> {
  const failed = (error: unknown): void =>
    report("failed", { key, payload, error: kind(error), fate_unknown: (error as KeylaneError).fateUnknown });
  try {
    const options = { dedupId, headers, timer: timerOf(timer) };
    const traced = propagation.extract(ROOT_CONTEXT, { traceparent });
    const confirmation = context.with(traced, () => sender().send(key, payload, options));
    confirmation.then(({ duplicate }) => report("stored", { key, payload, duplicate }), failed);
    await confirmation.buffered;
  } catch (error) {
    failed(error);
  }
}

async function cancelTimer({ key, name }: CancelTimer): Promise<void> {
  try {
    report("cancelled", { key, name, cancelled: await sender().cancelTimer(key, name), error: null });
  } catch (error) {
    report("cancelled", { key, name, cancelled: false, error: kind(error) });
  }
}

async function handle(event: Delivery): Promise<void> {
  const call = ++calls;
  const { key, headers, attempt } = event;
  const fields = { call, key, headers, attempt, payload: event.text(), token: String(event.token) };
  report("started", {
    ...fields,
    state: event.state.toString(),
    trace_id: trace.getActiveSpan()?.spanContext().traceId ?? "",
  });
  event.signal.addEventListener("abort", () => report("lost", { call }));
  const finish = await new Promise<Finish>((resolve) => waitingCalls.set(call, resolve));
  const { outcome, state, scope, delay_ms: delayMs } = finish;
  waitingCalls.delete(call);
  if (state !== null) event.setState(state);
  for (const name of finish.cancel_timers) event.cancelTimer(name);
  finish.emit.forEach((emitted, index) => {
    const { queue, key, payload, repeat, type, headers, dedup_id: dedupId, delay_ms: delayMs, timer } = emitted;
    try {
      event.emit(queue, key, payload.repeat(repeat), { type, headers, dedupId, delayMs, timer: timerOf(timer) });
    } catch (error) {
      report("refused", { call, index, error: kind(error) });
    }
  });
  report("ended", { call });
  if (outcome === "error") throw new Error("planned");
  if (outcome === "retry") throw new Failure("planned", { retryInMs: delayMs });
  if (outcome === "postpone") throw Failure.postpone(delayMs, { scope });
  if (outcome === "give_up") throw Failure.giveUp("planned");
}

function workBatches({ max_events: maxEvents, per_key: perKey, fails_alone: failsAlone }: WorkBatches): Promise<void> {
  const handleBatch = async (events: Delivery[]): Promise<void> => {
    report("batch", { payloads: events.map((event) => event.text()) });
    const failedKeys = new Set<string>();
    for (const event of events) {
      if (failedKeys.has(event.key)) continue;
      await handle(event).catch((error: unknown) => {
        if (!failsAlone) throw error;
        event.fail(error);
        failedKeys.add(event.key);
      });
    }
  };
  return worker[perKey ? "runPerKey" : "runBatches"](maxEvents, handleBatch, { signal: drain.signal });
}

for await (const line of createInterface(process.stdin)) {
  const command = JSON.parse(line) as Command;
  switch (command.do) {
    case "send":
      await send(command);
      break;
    case "cancel_timer":
      await cancelTimer(command);
      break;
    case "close":
      reportEnd("closed", producer?.close() ?? Promise.resolve());
      break;
    case "work":
      reportEnd("stopped", worker.run(handle, { signal: drain.signal }));
      break;
    case "work_batches":
      reportEnd("stopped", workBatches(command));
      break;
    case "finish":
      waitingCalls.get(command.call)?.(command);
      break;
    case "drain":
      drain.abort();
      break;
    case "pending":
      client
        .admin()
        .getQueue({ queue: config.queue })
        .then(
          ({ queue }) => report("pending", { count: queue?.pending, error: null }),
          (error: unknown) => report("pending", { count: 0, error: kind(error) }),
        );
  }
}
process.exit();
