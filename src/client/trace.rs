//! Carries a W3C trace context from the span that sends an event to the span that handles it.
//!
//! Without the `opentelemetry` feature nothing is added to events, and a `traceparent` header is
//! only a field of the handler's span.

use tracing::{Span, level_filters::LevelFilter};

use super::{Delivery, Event};

const TRACEPARENT: &str = "traceparent";

/// Creates the span in which an event is handled. An event without a trace context gets none.
pub(super) fn span(event: &Delivery) -> Span {
    if LevelFilter::current() < LevelFilter::INFO {
        return Span::none();
    }
    let Some(traceparent) = event.header(TRACEPARENT) else { return Span::none() };
    let (key, id, attempt) = (event.key(), event.id(), event.attempt());
    let span = tracing::info_span!(parent: None, "handle", key, id, attempt, traceparent);
    #[cfg(feature = "opentelemetry")]
    w3c::set_parent(&span, event);
    span
}

/// Adds the current trace context to an event's headers, unless the event already has one.
pub(super) fn inject<T>(_event: &mut Event<T>) {
    #[cfg(feature = "opentelemetry")]
    w3c::inject(_event);
}

/// Reads and writes the headers directly, so that the client need not depend on `opentelemetry_sdk`.
#[cfg(feature = "opentelemetry")]
mod w3c {
    use opentelemetry::{
        Context,
        trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId},
    };
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use super::{Delivery, Event, Span, TRACEPARENT};

    const TRACESTATE: &str = "tracestate";

    pub fn inject<T>(event: &mut Event<T>) {
        let valid_span = |context: &Context| {
            let span = context.has_active_span().then(|| context.span().span_context().clone());
            span.filter(SpanContext::is_valid)
        };
        let span = Span::current();
        let from_tracing = if span.is_none() { None } else { valid_span(&span.context()) };
        let Some(parent) = from_tracing.or_else(|| Context::map_current(valid_span)) else {
            return;
        };
        if event.has_header(TRACEPARENT) {
            return;
        }
        let (trace, span, flags) = (parent.trace_id(), parent.span_id(), parent.trace_flags());
        event.insert_header(TRACEPARENT, &format!("00-{trace}-{span}-{:02x}", flags.to_u8()));
        let state = parent.trace_state().header();
        if !state.is_empty() {
            event.insert_header(TRACESTATE, &state);
        }
    }

    pub fn set_parent(span: &Span, event: &Delivery) {
        if !span.is_disabled()
            && let Some(parent) = parse(event).filter(SpanContext::is_valid)
        {
            // This fails only if the subscriber has no OpenTelemetry layer.
            let _ = span.set_parent(Context::new().with_remote_span_context(parent));
        }
    }

    fn parse(event: &Delivery) -> Option<SpanContext> {
        let mut fields = event.header(TRACEPARENT)?.split('-');
        let mut field = |length| fields.next().filter(|field| field.len() == length);
        field(2).filter(|&version| version != "ff")?;
        let trace = TraceId::from_hex(field(32)?).ok()?;
        let span = SpanId::from_hex(field(16)?).ok()?;
        let flags = TraceFlags::new(u8::from_str_radix(field(2)?, 16).ok()?);
        let state = event.header(TRACESTATE).and_then(|state| state.parse().ok());
        Some(SpanContext::new(trace, span, flags, true, state.unwrap_or_default()))
    }
}
