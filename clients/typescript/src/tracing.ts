// Carries the trace context from producer to handler. Without an OpenTelemetry SDK in the program, it does nothing.

import { context, propagation, ROOT_CONTEXT, SpanKind, SpanStatusCode, trace } from "@opentelemetry/api";

/** Adds the current span's `traceparent`, unless the headers have one. */
export function injectContext(headers: Record<string, string>): void {
  const active = context.active();
  if (trace.getSpan(active) && !("traceparent" in headers)) propagation.inject(active, headers);
}

interface Traced {
  headers: Record<string, string>;
}

export const isTraced = (event: Traced): boolean => Boolean(event.headers.traceparent);

/** Runs a handler in a span: a child of the span that sent its one event, or linked to those of several. */
export function inSpan(queue: string, events: Traced[], handle: () => unknown): Promise<unknown> {
  const senders = events.filter(isTraced).map(({ headers }) => propagation.extract(ROOT_CONTEXT, headers));
  const isAlone = events.length === 1;
  const options = {
    kind: SpanKind.CONSUMER,
    attributes: { "messaging.system": "keylane", "messaging.destination.name": queue },
    links: isAlone ? [] : senders.flatMap((it) => trace.getSpanContext(it) ?? []).map((context) => ({ context })),
  };
  const parent = isAlone ? senders[0]! : ROOT_CONTEXT;
  return trace.getTracer("keylane").startActiveSpan(`process ${queue}`, options, parent, async (span) => {
    try {
      return await handle();
    } catch (error) {
      span.setStatus({ code: SpanStatusCode.ERROR });
      throw error;
    } finally {
      span.end();
    }
  });
}
