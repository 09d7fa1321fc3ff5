"""Places random orders, and pays for most. It talks only to PostgreSQL, never to Keylane."""

import os
import random
import time

import psycopg
from psycopg.types.json import Jsonb

PAUSE = 1 / float(os.environ.get("ORDERS_PER_SECOND", "1"))


def publish(db: psycopg.Connection, customer: str, type: str, payload: dict[str, object]) -> None:
    """Pushes an event, if and when the current transaction commits."""
    db.execute(
        "INSERT INTO keylane_outbox (key, type, payload) VALUES (%s, %s, %s)",
        [customer, type, Jsonb(payload)],
    )


def place_order(db: psycopg.Connection, customer: str) -> int | None:
    """Returns the order's id, or `None` if it was declined."""
    item, quantity = random.choice(["tea", "mug", "kettle"]), random.randint(1, 3)
    with db.transaction():
        # With this lock, a customer's orders commit in the order of their ids.
        db.execute("SELECT FROM customers WHERE name = %s FOR UPDATE", [customer])
        [(order,)] = db.execute(
            "INSERT INTO orders (customer, item, quantity) VALUES (%s, %s, %s) RETURNING id",
            [customer, item, quantity],
        )
        publish(db, customer, "placed", {"order": order, "item": item, "quantity": quantity})
        if random.random() < 0.1:
            print(f"checkout  {customer} order {order} is declined, and rolled back")
            raise psycopg.Rollback
        print(f"checkout  {customer} order {order} is placed: {quantity} x {item}")
        return int(order)
    return None


def pay(db: psycopg.Connection, customer: str, order: int) -> None:
    with db.transaction():
        db.execute("UPDATE orders SET paid = true WHERE id = %s", [order])
        publish(db, customer, "paid", {"order": order})
    print(f"checkout  {customer} order {order} is paid")


while True:
    try:
        with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as db:
            customers = [name for (name,) in db.execute("SELECT name FROM customers")]
            while True:
                customer = random.choice(customers)
                order = place_order(db, customer)
                time.sleep(PAUSE)
                if order and random.random() < 0.7:
                    pay(db, customer, order)
    except psycopg.OperationalError as error:
        print(f"checkout  waits for the database: {error}")
        time.sleep(0.5)
