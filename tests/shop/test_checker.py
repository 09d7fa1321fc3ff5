"""The checker accepts redeliveries, and catches each kind of fault that is planted in a log."""

import pytest

from checker import Order, check, ledger_deliveries

COMMITTED = {Order("ann", 1), Order("bob", 2), Order("ann", 4)}


def faults(*deliveries: tuple[str, int, int]) -> list[str]:
    line = "ledger    {} order {} adds 450 cents, total 450 (event {})\n"
    log = "".join(line.format(*it) for it in deliveries)
    return [fault.split(":")[0] for fault in check(COMMITTED, ledger_deliveries(log))]


FIRST, OTHER, SECOND = ("ann", 1, 10), ("bob", 2, 11), ("ann", 4, 12)


def test_redeliveries_and_any_order_between_customers_pass() -> None:
    assert faults(FIRST, SECOND, OTHER, FIRST, SECOND) == []


@pytest.mark.parametrize(
    ("deliveries", "fault"),
    [
        ([FIRST, OTHER, SECOND, ("ann", 4, 13)], "duplicate"),
        ([SECOND, OTHER, FIRST], "out of order"),
        ([FIRST, SECOND], "lost"),
        ([FIRST, OTHER, ("ann", 3, 13), SECOND], "not committed"),
        ([FIRST, OTHER, ("ann", 4, 10)], "id reused"),
    ],
)
def test_a_planted_fault_is_caught(deliveries: list[tuple[str, int, int]], fault: str) -> None:
    assert faults(*deliveries) == [fault]
