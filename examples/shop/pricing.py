"""Prices each order, and reminds its customer unless a payment comes first.

What a handler emits and cancels is stored together with its ack. So this program can be killed at
any moment, and each order is still priced exactly once.
"""

import keylane

PRICES_IN_CENTS = {"tea": 450, "mug": 1200, "kettle": 3900}


def handle(event: keylane.Delivery) -> None:
    customer, order = event.key, event.json()
    reminder = f"remind-{order['order']}"
    match event.type:
        case "placed":
            priced = {"order": order["order"], "cents": price_of(order["item"], order["quantity"])}
            event.emit("sales", customer, {"type": "priced", **priced}, type="priced")
            timer = keylane.Timer(name=reminder, after=5)
            event.emit("orders", customer, priced, type="overdue", timer=timer)
        case "paid":
            event.cancel_timer(reminder)
        case "overdue":
            event.emit("sales", customer, {"type": "reminder", **order}, type="reminder")
        case unknown:
            raise keylane.Failure.give_up(f"unknown type {unknown!r}")


def price_of(item: str, quantity: int) -> int:
    return PRICES_IN_CENTS[item] * quantity


keylane.Client().worker("orders").run(handle)
