// Carries the trace context from producer to handler. Without an OpenTelemetry SDK in the program, it does nothing.

import { context, propagation, ROOT_CONTEXT, SpanKind, SpanStatusCode, trace } from "@opentelemetry/api";

/** Adds the current span's `traceparent`, unless the headers have one. */
export function injectContext(headers: Record<string, string>): void {
  const active = context.active();
  if (trace.getSpan(active) && !("traceparent" in headers)) propagation.inject(active, headers);
}

/** Runs a handler in a child of the span that sent its event. */
export function inSpan(queue: string, headers: Record<string, string>, handle: () => unknown): Promise<void> {
  const options = {
    kind: SpanKind.CONSUMER,
    attributes: { "messaging.system": "keylane", "messaging.destination.name": queue },
  };
  const parent = propagation.extract(ROOT_CONTEXT, headers);
  return trace.getTracer("keylane").startActiveSpan(`process ${queue}`, options, parent, async (span) => {
    try {
      await handle();
    } catch (error) {
      span.setStatus({ code: SpanStatusCode.ERROR });
      throw error;
    } finally {
      span.end();
    }
  });
}
