"""Carries the trace context from producer to handler, if OpenTelemetry is installed."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

try:
    from opentelemetry import context, propagate, trace
except ImportError:
    _INSTALLED = False
else:
    _INSTALLED = True


def with_context(headers: Mapping[str, str]) -> Mapping[str, str]:
    """Returns the headers with the current span's `traceparent`, unless they have one."""
    if (
        _INSTALLED
        and (current := context.get_current())
        and trace.get_current_span(current) is not trace.INVALID_SPAN
        and "traceparent" not in headers
    ):
        headers = dict(headers)
        propagate.inject(headers)
    return headers


def is_traced(headers: Mapping[str, str]) -> bool:
    """Whether the handler of an event with these headers needs a span."""
    return _INSTALLED and "traceparent" in headers


def span(queue: str, headers: Sequence[Mapping[str, str]]) -> AbstractContextManager[Any]:
    """Returns a span for a handler's call: a child of one event's span, or linked to several."""
    parents = [propagate.extract(each) for each in headers if is_traced(each)]
    alone = len(headers) == 1
    links = [trace.Link(trace.get_current_span(parent).get_span_context()) for parent in parents]
    return trace.get_tracer("keylane").start_as_current_span(
        f"process {queue}",
        context=parents[0] if alone else None,
        links=None if alone else links,
        kind=trace.SpanKind.CONSUMER,
        attributes={"messaging.system": "keylane", "messaging.destination.name": queue},
    )
