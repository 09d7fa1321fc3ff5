"""Alarms ahead of telemetry: a device's alarm overtakes its readings, which stay in order.

Run `keylane serve`, then this.
"""

import uuid

import keylane

READINGS = 3
client, queue = keylane.Client(), f"devices-{uuid.uuid4().hex[:8]}"
client.admin().create_queue(queue, {"order": "priority", "priority.alarm": 9})

with client.producer(queue) as producer:
    for reading in range(READINGS):
        producer.send("boiler", f"{70 + reading} degrees", type="telemetry")
    producer.send("boiler", "pressure is too high", type="alarm")

stop, handled = keylane.Stop(), list[int]()


def show(event: keylane.Delivery) -> None:
    print(f"{event.type}: {event.text()}")
    handled.append(event.id)
    if len(handled) == READINGS + 1:
        stop.drain()


client.worker(queue, stop=stop).run(show)
client.admin().delete_queue(queue)
