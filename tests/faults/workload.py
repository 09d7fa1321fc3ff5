"""What the clients of a round send, and what they do with it, whichever API they use.

producers -> orders -> emit -> copies -> fan-out -> pulled, received.fifo
              ^   |
              timers
"""

import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from history import Ack, History, Push

TENANTS = ("heavy", "narrow", "paced", "plain")
KEYS = [f"{{{tenant}}}{n}" for tenant in TENANTS for n in range(4)] + [f"k{n}" for n in range(24)]
# For pulls and receives. With the default, an abandoned key would rest for much of a round.
LEASE_SECONDS = 4
# How long an HTTP or SQS client waits for an answer. Some faults last longer.
CALL_SECONDS = 5


@dataclass
class Emit:
    queue: str
    payload: str
    timer_ms: int | None = None


@dataclass
class Handling:
    """What a handler is going to do with an event."""

    seconds: float
    outcome: Literal["ack", "error", "postpone"]


class Workload:
    def __init__(self, number: int, seed: int, rate: float, payload_size: int) -> None:
        self.orders, self.copies = f"orders-{number}", f"copies-{number}"
        self.pulled, self.received = f"pulled-{number}", f"received-{number}.fifo"
        # In the order in which events pass through them.
        self.queues = (self.orders, self.copies, self.pulled, self.received)
        self.history = History()
        self.random = random.Random(f"{seed} {number}")
        # Whether every node has timers, emit and the default handover.
        self.is_upgraded = False
        self.stop_sending, self.stop_working = threading.Event(), threading.Event()
        # How many events each kind of client has sent or handled.
        self.activity: Counter[str] = Counter()
        self.errors: list[BaseException] = []
        self._rate, self._payload_size = rate, payload_size
        self._serial = itertools.count(1)
        self._threads: dict[threading.Thread, threading.Event] = {}

    def keep_sending(self, send: Callable[[], None]) -> None:
        def step() -> None:
            send()
            self.stop_sending.wait(self.random.expovariate(self._rate))

        self._repeat(step, self.stop_sending)

    def keep_working(self, work: Callable[[], None]) -> None:
        self._repeat(work, self.stop_working)

    def has_ended(self, stop: threading.Event) -> bool:
        """Whether the threads that `stop` controls have returned."""
        return not any(it.is_alive() for it, event in self._threads.items() if event is stop)

    def new_push(self, sender: str, may_be_timer: bool = True) -> Push:
        serial = next(self._serial)
        # Keys and tenants that are used once must leave nothing behind.
        key = f"{{once{serial}}}" if self.random.random() < 0.1 else self.random.choice(KEYS)
        push = Push(queue=self.orders, key=key, event=f"{sender}.{serial}", called=time.time())
        push.sender = sender
        push.is_timer = may_be_timer and self.is_upgraded and self.random.random() < 0.15
        self.history.pushes.append(push)
        return push

    def timer_ms(self) -> int:
        return self.random.randrange(3000)

    def payload(self, event: str) -> str:
        """Repeats the name, so that `event_in` notices a damaged payload."""
        return f"{event} " * max(1, self._payload_size // (len(event) + 1))

    def event_in(self, payload: str) -> str:
        event = payload.partition(" ")[0]
        return event if payload == self.payload(event) else payload

    def handling(self) -> Handling:
        # Some handlers are slow, so that every fault finds keys that are held.
        is_slow = self.random.random() < 0.04 and not self.stop_sending.is_set()
        luck = self.random.random()
        return Handling(
            seconds=self.random.uniform(0.5, 7) if is_slow else 0,
            outcome="error" if luck < 0.02 else "postpone" if luck < 0.03 else "ack",
        )

    def new_ack(self, queue: str, key: str, event: str) -> tuple[Ack, list[Emit]]:
        """Each ack emits events with names of its own, which shows which ack has counted."""
        ack = Ack(event=event, called=time.time(), sets_state=key in KEYS)
        if queue != self.orders or not self.is_upgraded:
            return ack, []
        copy = f"{event}/{next(self._serial)}"
        emits = [Emit(self.copies, self.payload(copy))]
        for target in (self.pulled, self.received):
            ack.emits.append(Push(queue=target, key=key, event=copy, called=ack.called))
        if "/" not in event and self.random.random() < 0.15:
            emits.append(Emit(queue, self.payload(copy), self.timer_ms()))
            ack.emits.append(
                Push(queue=queue, key=key, event=copy, called=ack.called, is_timer=True)
            )
        return ack, emits

    def _repeat(self, step: Callable[[], None], stop: threading.Event) -> None:
        def run() -> None:
            try:
                while not stop.is_set():
                    step()
            except Exception as error:
                self.errors.append(error)

        thread = threading.Thread(target=run, daemon=True)
        self._threads[thread] = stop
        thread.start()
