"""Runs three nodes and clients of every kind through faults, and checks what the clients saw."""

import argparse
import json
import os
import random
import re
import shutil
import signal
import socket
import tempfile
import time
import traceback
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import checker
import faults
import porcupine
import soak
from cluster import NODES, Cluster
from faults import Fault
from network import Network
from rounds import PRODUCERS, Round
from sdk_clients import PROGRAMS
from waiting import RunError
from workload import Workload

BURSTS_PER_ROUND = 8


class Run:
    def __init__(self, options: argparse.Namespace, logs: Path) -> None:
        self._options, self._logs = options, logs
        self._dice = random.Random(options.seed)
        self._network = Network([*NODES, *PROGRAMS])
        self._cluster = Cluster(options.previous or options.binary, self._network, logs)
        self._round: Round | None = None
        self._rounds = 0
        self._totals: Counter[str] = Counter()

    def run(self) -> None:
        self._cluster.start()
        if self._options.soak:
            self._soak(self._options.soak)
        else:
            bursts = faults.plan(self._options.faults, self._dice)
            for first in range(0, len(bursts), BURSTS_PER_ROUND):
                self._inject(bursts[first : first + BURSTS_PER_ROUND])
        print(", ".join(f"{name} {count}" for name, count in sorted(self._totals.items())))

    def keep_evidence(self) -> None:
        """Adds the cluster's view of itself, the history so far and the disks to the logs."""
        commands = [["cluster", "status"], ["cluster", "shards"]]
        if round := self._round:
            for queue in round.load.queues:
                commands += [["queue", "show", queue], ["workers", queue]]
                commands += [["key", "list", queue], ["timer", "list", queue]]
        with (self._logs / "status.txt").open("w") as status:
            for command in commands:
                answer = self._cluster.command(*command)
                print("$ keylane", *command, f"\n{answer.stdout}{answer.stderr}", file=status)
        if round:
            round.load.stop_sending.set()
            round.load.stop_working.set()
            round.kill_sdks()
            round.load.history.save(self._logs / "history.json")
        for node in self._cluster.nodes.values():
            if node.process:
                node.process.kill()
                node.process.wait()
            shutil.copytree(node.disk, self._logs / node.name)

    def _inject(self, bursts: list[list[Fault]]) -> None:
        round = self._start_round()
        # Each queue grows twice, each time just as a burst begins.
        moments = {
            queue: sorted(self._dice.choices(range(len(bursts)), k=2))
            for queue in round.load.queues
        }
        for number, burst in enumerate(bursts):
            for queue, (first, second) in moments.items():
                for shards in [4] * (number == first) + [16] * (number == second):
                    self._log(f"grow {queue} to {shards} shards")
                    round.update(queue, shards=shards)
            faults.inject(burst, round, self._log)
            self._totals["faults"] += len(burst)
            round.wait_for_progress()
        self._finish_round(round)

    def _soak(self, seconds: float) -> None:
        round = self._start_round()
        for shards in (4, 16):
            for queue in round.load.queues:
                # The ids of a whole window must have been stored within the warm-up.
                round.update(queue, shards=shards, dedup_window="1m")
            round.wait_until_grown()
        samples = soak.sample(round, seconds)
        (self._logs / "samples.json").write_text(json.dumps(list(samples.items())))
        print(soak.table(samples))
        self._finish_round(round)
        if growths := list(soak.growths(samples)):
            raise RunError("\n".join(growths))

    def _start_round(self) -> Round:
        self._rounds += 1
        options = self._options
        load = Workload(self._rounds, options.seed, options.rate / PRODUCERS, options.size)
        round = self._round = Round(self._cluster, self._network, load, self._logs)
        self._log(f"round {self._rounds}")
        if options.previous and self._rounds == 1:
            round.start_sdks()
            self._upgrade(round)
            round.start_new_features()
        else:
            round.start_new_features()
            round.start_sdks()
        round.wait_for_progress()
        return round

    def _upgrade(self, round: Round) -> None:
        for node in self._dice.sample(list(self._cluster.nodes.values()), len(NODES)):
            round.wait_for_progress()
            self._log(f"upgrade {node.name}")
            with node.down(signal.SIGTERM):
                node.binary = self._options.binary
            self._cluster.wait_until_whole()
        self._cluster.wait_until_whole(version=2)

    def _finish_round(self, round: Round) -> None:
        self._log("drain")
        self._cluster.wait_until_whole()
        history, path = round.finish(), self._logs / "history.json"
        self._log("check")
        history.save(path)
        problems = checker.check(history)[:20] + porcupine.check(path)[:20]
        for log in self._logs.glob("*.log"):
            problems += re.findall(r".*panicked.*", log.read_text(errors="replace"))
        if problems:
            raise RunError("\n".join(problems))
        round.delete_queues()
        self._totals += round.load.activity
        print(
            f"round {self._rounds} has passed, with {len(history.all_pushes())} pushes and "
            f"{len(history.leases)} leases; {self._totals['faults']} faults so far"
        )

    def _log(self, text: str) -> None:
        with (self._logs / "faults.log").open("a") as log:
            print(f"{datetime.now(UTC):%T.%f} {time.time():.3f} {text}", file=log)


def duration(text: str) -> float:
    if text[-1:] not in ("s", "m", "h"):
        raise argparse.ArgumentTypeError("write it with a unit, as in 90s, 10m or 1h")
    return float(text[:-1]) * {"s": 1, "m": 60, "h": 3600}[text[-1]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tests/faults/check", description=__doc__)
    parser.add_argument("binary", type=Path, help="the path of keylane")
    parser.add_argument("--previous", type=Path, help="start with this binary, and upgrade")
    parser.add_argument("--seed", type=int, default=random.randrange(2**32), help="for the plan")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--faults", type=int, default=len(faults.KINDS), help="default: one of each")
    mode.add_argument("--soak", type=duration, help="run without faults for this long, such as 1h")
    parser.add_argument("--rate", type=float, default=15, help="events a second; default: 15")
    parser.add_argument(
        "--size", type=int, help="bytes of payload; default: 200, or 64000 in a soak"
    )
    options = parser.parse_args()
    options.size = options.size or (64_000 if options.soak else 200)
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("start it with tests/faults/check, which gives it namespaces of its own")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    logs = Path(tempfile.mkdtemp(prefix="keylane-faults-"))
    print(f"seed {options.seed}, logs in {logs}")
    run = Run(options, logs)
    try:
        run.run()
    except (Exception, KeyboardInterrupt) as error:
        print(error if isinstance(error, RunError) else traceback.format_exc())
        print(f"FAILED with the seed {options.seed}. The logs and the history are in {logs}")
        run.keep_evidence()
        # This does not wait for the clients' threads. The other processes end with the namespace.
        os._exit(1)
    shutil.rmtree(logs)
    print("both checkers have found every promise kept")


if __name__ == "__main__":
    main()
