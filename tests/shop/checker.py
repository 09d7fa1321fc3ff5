"""Compares what the shop's consumers printed with the orders that PostgreSQL committed."""

import re
from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True)
class Order:
    customer: str
    id: int


@dataclass(frozen=True)
class Delivery:
    """One call of a consumer. A redelivery has the same `event`, and a second event has another."""

    order: Order
    event: str


def ledger_deliveries(log: str) -> list[Delivery]:
    return _deliveries(r"^ledger +(\S+) order (\d+) adds .* \(event (\d+)\)$", log)


def webhook_deliveries(log: str, type: str) -> list[Delivery]:
    return _deliveries(rf"^receiver +(\S+) order (\d+) {type}: .* \((\S+)\)$", log)


def _deliveries(pattern: str, log: str) -> list[Delivery]:
    lines = re.findall(pattern, log, re.MULTILINE)
    return [Delivery(Order(customer, int(order)), event) for customer, order, event in lines]


def check_once(required: set[Order], allowed: set[Order], seen: list[Delivery]) -> list[str]:
    """Returns the faults, unless all required orders came, only allowed ones did, and each once."""
    events: defaultdict[Order, set[str]] = defaultdict(set)
    orders: defaultdict[str, set[Order]] = defaultdict(set)
    for delivery in seen:
        events[delivery.order].add(delivery.event)
        orders[delivery.event].add(delivery.order)
    return [
        *(f"lost: {it}" for it in required - events.keys()),
        *(f"not committed: {it}" for it in events.keys() - allowed),
        *(f"duplicate: {it} is the events {ids}" for it, ids in events.items() if len(ids) > 1),
        *(f"id reused: event {id} is {them}" for id, them in orders.items() if len(them) > 1),
    ]


def check_order(seen: list[Delivery]) -> list[str]:
    """Returns the faults, unless each customer's orders first arrive in the order of their ids.

    That is the order in which they commit, because the checkout locks the customer.
    """
    faults, latest = [], dict[str, int]()
    for order in dict.fromkeys(delivery.order for delivery in seen):
        if order.id < (previous := latest.get(order.customer, 0)):
            faults.append(f"out of order: {order} came after order {previous}")
        latest[order.customer] = order.id
    return faults


def check(committed: set[Order], seen: list[Delivery]) -> list[str]:
    """Returns the faults, unless the committed orders and no others came once each, in order."""
    return check_once(committed, committed, seen) + check_order(seen)
