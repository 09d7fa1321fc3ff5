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

func isTraced(event *Delivery) bool { return event.Headers["traceparent"] != "" }

// startSpan starts a handler's span: a child of the span that sent its one event, or linked to several.
func startSpan(ctx context.Context, queue string, events []*Delivery) (context.Context, trace.Span) {
	var links []trace.Link
	for _, event := range events {
		sender := propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier(event.Headers))
		if len(events) == 1 {
			ctx = sender
		} else if isTraced(event) {
			links = append(links, trace.LinkFromContext(sender))
		}
	}
	return otel.Tracer("keylane").Start(ctx, "process "+queue, trace.WithSpanKind(trace.SpanKindConsumer), trace.WithLinks(links...),
		trace.WithAttributes(attribute.String("messaging.system", "keylane"), attribute.String("messaging.destination.name", queue)))
}
