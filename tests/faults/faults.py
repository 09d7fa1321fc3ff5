"""The faults, and a seeded plan of them."""

import contextlib
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass

from cluster import NODES
from network import HERE
from rounds import Round
from sdk_clients import PROGRAMS

CLIENTS = tuple(PROGRAMS)
# In seconds. The longest faults outlast the grace period of five seconds.
LATEST_START, LONGEST = 5.0, 7.0
BURST_SIZE = 6
# A larger jump could end the default `dedup_window` early, and so let a repeated push through.
LARGEST_JUMP = 300

Effect = Callable[[Round], AbstractContextManager[object]]


@dataclass
class Fault:
    description: str
    # What it changes. Faults that have a target in common take turns.
    targets: set[str]
    effect: Effect
    start: float = 0
    seconds: float = 0


def together(effects: list[Effect]) -> Effect:
    @contextlib.contextmanager
    def effect(round: Round) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for each in effects:
                stack.enter_context(each(round))
            yield

    return effect


def down(node: str, how: signal.Signals) -> Effect:
    return lambda round: round.cluster.nodes[node].down(how)


def cut(description: str, links: list[tuple[str, str]]) -> Fault:
    def effect(source: str, target: str) -> Effect:
        return lambda round: round.network.cut(source, target)

    targets = {f"{source}>{target}" for source, target in links}
    return Fault(description, targets, together([effect(*link) for link in links]))


def cut_one_way(host: str, others: list[str], dice: random.Random) -> Fault:
    others = dice.sample(others, dice.choice([1, len(others), len(others)]))
    if dice.random() < 0.5:
        return cut(f"cut from {host} to {', '.join(others)}", [(host, it) for it in others])
    return cut(f"cut from {', '.join(others)} to {host}", [(it, host) for it in others])


def kill_node(dice: random.Random) -> Fault:
    node = dice.choice(NODES)
    return Fault(f"kill {node}", {node}, down(node, signal.SIGKILL))


def kill_all_nodes(_: random.Random) -> Fault:
    return Fault("kill all nodes", set(NODES), together([down(it, signal.SIGKILL) for it in NODES]))


def stop_node(dice: random.Random) -> Fault:
    node = dice.choice(NODES)
    return Fault(f"stop {node}", {node}, down(node, signal.SIGTERM))


def pause_node(dice: random.Random) -> Fault:
    node = dice.choice(NODES)
    return Fault(f"pause {node}", {node}, lambda round: round.cluster.nodes[node].paused())


def kill_client(dice: random.Random) -> Fault:
    client = dice.choice(CLIENTS)
    return Fault(f"kill {client}", {client}, lambda round: round.sdks[client].down())


def pause_client(dice: random.Random) -> Fault:
    client = dice.choice(CLIENTS)
    return Fault(f"pause {client}", {client}, lambda round: round.sdks[client].paused())


def partition_node(dice: random.Random) -> Fault:
    node, *others = dice.sample(NODES, len(NODES))
    return cut_one_way(node, others, dice)


def partition_client(dice: random.Random) -> Fault:
    return cut_one_way(dice.choice([*CLIENTS, HERE]), list(NODES), dice)


def slow_link(dice: random.Random) -> Fault:
    host, rate = dice.choice([*NODES, *NODES, *CLIENTS, HERE]), dice.choice([16, 64, 256])
    description = f"slow {host} to {rate} kbit/s"
    return Fault(description, {f"{host} link"}, lambda round: round.network.slow(host, rate))


def full_disk(dice: random.Random) -> Fault:
    def effect(node: str) -> Effect:
        return lambda round: round.cluster.nodes[node].full_disk()

    nodes = dice.sample(NODES, dice.choice([1, 1, 2, 3]))
    targets = {f"{node} disk" for node in nodes}
    return Fault(f"fill the disk of {', '.join(nodes)}", targets, together([*map(effect, nodes)]))


def clock_jump(dice: random.Random) -> Fault:
    node, jump = dice.choice(NODES), dice.randint(-LARGEST_JUMP, LARGEST_JUMP)
    description, targets = f"move the clock of {node} by {jump:+} s", {f"{node} clock"}
    return Fault(description, targets, lambda round: round.cluster.nodes[node].wrong_clock(jump))


KINDS = (
    kill_node,
    kill_all_nodes,
    stop_node,
    pause_node,
    kill_client,
    pause_client,
    partition_node,
    partition_client,
    slow_link,
    full_disk,
    clock_jump,
)


def plan(count: int, dice: random.Random) -> list[list[Fault]]:
    """Returns bursts of faults that overlap. All kinds come equally often."""
    kinds = [kind for _ in range(0, count, len(KINDS)) for kind in dice.sample(KINDS, len(KINDS))]
    faults = [kind(dice) for kind in kinds[:count]]
    for fault in faults:
        fault.start, fault.seconds = dice.uniform(0, LATEST_START), dice.uniform(0.2, LONGEST)
    return [faults[first : first + BURST_SIZE] for first in range(0, count, BURST_SIZE)]


def inject(burst: list[Fault], round: Round, log: Callable[[str], None]) -> None:
    """Returns once every fault of the burst is over."""
    locks = {target: threading.Lock() for fault in burst for target in fault.targets}

    def run(fault: Fault) -> None:
        time.sleep(fault.start)
        with contextlib.ExitStack() as stack:
            for target in sorted(fault.targets):
                stack.enter_context(locks[target])
            log(f"begin: {fault.description}")
            with fault.effect(round):
                time.sleep(fault.seconds)
            log(f"end: {fault.description}")

    with ThreadPoolExecutor(len(burst)) as pool:
        list(pool.map(run, burst))
