// Carries the W3C trace context from producer to handler, in an event's headers.

package keylane

import (
	"context"
	"maps"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

// withTrace returns the headers with the current span's `traceparent`, unless they have one.
func withTrace(ctx context.Context, headers map[string]string) map[string]string {
	if !trace.SpanContextFromContext(ctx).IsValid() || headers["traceparent"] != "" {
		return headers
	}
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	maps.Copy(carrier, headers)
	return carrier
}

// startSpan starts a handler's span, as a child of the span that sent its event.
func startSpan(ctx context.Context, queue string, headers map[string]string) (context.Context, trace.Span) {
	parent := propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier(headers))
	return otel.Tracer("keylane").Start(parent, "process "+queue, trace.WithSpanKind(trace.SpanKindConsumer),
		trace.WithAttributes(attribute.String("messaging.system", "keylane"), attribute.String("messaging.destination.name", queue)))
}
