"""Carries the trace context from producer to handler, if OpenTelemetry is installed."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._worker.delivery import Delivery

try:
    from opentelemetry import propagate, trace
except ImportError:
    _INSTALLED = False
else:
    _INSTALLED = True

_NO_SPAN = nullcontext()


def inject(headers: dict[str, str]) -> None:
    """Adds the current span's `traceparent`, unless the caller gave one."""
    if (
        _INSTALLED
        and trace.get_current_span() is not trace.INVALID_SPAN
        and "traceparent" not in headers
    ):
        propagate.inject(headers)


def span(queue: str, deliveries: Sequence["Delivery"]) -> AbstractContextManager[Any]:
    """Returns a span for a handler's call: a child of one event's span, or linked to several."""
    if not _INSTALLED:
        return _NO_SPAN
    # Most events have no trace. This loop finds that out faster than the list below would.
    for each in deliveries:
        if each._is_traced:
            break
    else:
        return _NO_SPAN
    parents = [propagate.extract(each.headers) for each in deliveries if each._is_traced]
    alone = len(deliveries) == 1
    links = [trace.Link(trace.get_current_span(parent).get_span_context()) for parent in parents]
    return trace.get_tracer("keylane").start_as_current_span(
        f"process {queue}",
        context=parents[0] if alone else None,
        links=None if alone else links,
        kind=trace.SpanKind.CONSUMER,
        attributes={"messaging.system": "keylane", "messaging.destination.name": queue},
    )
