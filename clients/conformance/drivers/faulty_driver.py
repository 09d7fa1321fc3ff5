"""Drivers that act like an SDK with a bug, to show that the suite notices.

The first argument names the class, and the second has the usual options.
"""

import json
import sys
import threading

from python_driver import Driver, Fields

import keylane


class Reorders(Driver):
    """Sends one event after all the others."""

    def send(self, command: Fields) -> None:
        if command["payload"] == "700":
            self.late = command
        else:
            super().send(command)

    def close(self, command: Fields) -> None:
        super().send(self.late)
        super().close(command)


class Repeats(Driver):
    """Stores one event twice."""

    def send(self, command: Fields) -> None:
        for _ in range(2 if command["payload"] == "700" else 1):
            super().send(command)


class Loses(Driver):
    """Confirms one event without sending it."""

    def send(self, command: Fields) -> None:
        if command["payload"] == "700":
            self.report("stored", key=command["key"], payload="700", duplicate=False)
        else:
            super().send(command)


class BlamesTheFirst(Driver):
    """Counts the failure of a batch against its first event."""

    def handle_batch(self, events: list[keylane.Delivery], fails_alone: bool) -> None:
        try:
            super().handle_batch(events, fails_alone)
        except RuntimeError as error:
            events[0].fail(str(error))


class AcksFailures(Driver):
    """Acks an event whose handler failed."""

    def finish(self, command: Fields) -> None:
        super().finish({**command, "outcome": "ack"})


class AcksEarly(Driver):
    """Does not wait for a handler before it goes on to the key's next event."""

    def handle(self, event: keylane.Delivery) -> None:
        threading.Thread(target=super().handle, args=[event]).start()


class HidesLosses(Driver):
    """Does not tell a handler that its lease is lost."""

    def report(self, name: str, **fields: object) -> None:
        if name != "lost":
            super().report(name, **fields)


class EmitsTwice(Driver):
    """Merges an ack that it has sent into the next one, whose events it then emits again."""

    def finish(self, command: Fields) -> None:
        if command["state"] == "first":
            self.sent = command["emit"]
        repeated = self.sent if command["state"] == "second" else []
        super().finish({**command, "emit": repeated + command["emit"]})


class EmitsBackwards(Driver):
    """Emits a handler's events in the reverse order."""

    def finish(self, command: Fields) -> None:
        super().finish({**command, "emit": command["emit"][::-1]})


class EmitsAfterFailure(Driver):
    """Keeps what a failed handler has emitted, and sends it with the next ack."""

    kept: tuple[Fields, ...] = ()

    def finish(self, command: Fields) -> None:
        self.kept += tuple(command["emit"])
        super().finish({**command, "emit": self.kept})


if __name__ == "__main__":
    globals()[sys.argv[1]](json.loads(sys.argv[2])).run()
