"""Runs examples/shop on three nodes, kills its processes at random, and checks what arrived."""

import argparse
import contextlib
import math
import os
import random
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import keylane
import psutil
import psycopg
from shop import QUEUES, Shop, ShopError

import checker
from checker import Order

# With the default grace, the keys of a killed worker would rest for much of the run.
SETTINGS = ("shards=3", "handover_grace=2s")
# The longest times, in seconds, between two kills, and for which a process stays down.
PAUSE, DOWNTIME = 2.4, 2.0
TIMEOUT = 180
# The exit status of a `keylane` command that cannot reach its server.
UNREACHABLE = 3


class Killer:
    """Kills the shop's processes, and starts them again later. Several may be down at once."""

    def __init__(self, shop: Shop, seed: int) -> None:
        self.shop, self.random = shop, random.Random(seed)
        self.kills: Counter[str] = Counter()
        # The commands of the processes that are down, and when to run them.
        self.down: dict[str, tuple[list[str], float]] = {}

    def run(self, count: int) -> None:
        names = sorted(self.shop.processes)
        # Each round kills every process once, so that even a short run spares none.
        plan = [name for _ in range(count) for name in self.random.sample(names, len(names))]
        for name in plan[:count]:
            self.wait_until(time.monotonic() + self.random.uniform(0, PAUSE))
            if name in self.down:
                self.wait_until(self.down[name][1] + PAUSE / 2)
            self.kill(name)
        self.wait_until(time.monotonic() + DOWNTIME)

    def supervise(self) -> None:
        """Fails if a process has ended by itself, unless it is a source that could not start."""
        source = self.shop.processes.get("source")
        if source and source.poll() == UNREACHABLE:
            assert isinstance(source.args, list)
            self.shop.start("source", *source.args)
        for name, process in self.shop.processes.items():
            if process.poll() is not None and (name, process.returncode) != ("source", UNREACHABLE):
                raise ShopError(f"{name} has ended with status {process.returncode}")

    def kill(self, name: str) -> None:
        process = self.shop.processes.pop(name)
        assert isinstance(process.args, list)
        children = []
        if name == "postgres":
            # It is stopped first, so that it starts no more children.
            process.send_signal(signal.SIGSTOP)
            children = psutil.Process(process.pid).children()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait()
        eventually(f"the end of {name}", lambda: not any(map(is_alive, children)))
        self.kills[name] += 1
        self.down[name] = process.args, time.monotonic() + self.random.uniform(0, DOWNTIME)

    def wait_until(self, deadline: float) -> None:
        while True:
            now = time.monotonic()
            for name in [name for name, (_, at) in self.down.items() if at <= now]:
                self.shop.start(name, *self.down.pop(name)[0])
            self.supervise()
            if now >= deadline:
                return
            time.sleep(0.05)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(what: str, probe: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not probe():
        if time.monotonic() > deadline:
            raise ShopError(f"timed out waiting for {what}")
        time.sleep(0.1)


def reserve_port(stack: contextlib.ExitStack) -> int:
    """Returns a port that a server may bind, and that nobody else is given while it is down."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return int(holder.getsockname()[1])


def wait_until_drained(shop: Shop, killer: Killer, admin: keylane.Admin) -> None:
    """Stops the checkouts, and waits until every stage is empty."""
    for name in [name for name in shop.processes if name.startswith("checkout")]:
        process = shop.processes.pop(name)
        process.kill()
        process.wait()
    backlog: dict[str, int] = {}
    least = math.inf

    def has_shrunk() -> bool:
        killer.supervise()
        try:
            with psycopg.connect(shop.database_url) as db:
                # The lock waits for any commit that a checkout sent before it was killed.
                db.execute("LOCK orders IN SHARE MODE")
                [(backlog["keylane_outbox"],)] = db.execute("SELECT count(*) FROM keylane_outbox")
            # Events move in this order, so none can slip past.
            for name in ("orders", "sales", "ledger", "webhooks"):
                queue = admin.queue(name)
                backlog[name] = queue.pending + queue.timers + queue.outbox
        except (psycopg.OperationalError, keylane.Error):
            return False
        return sum(backlog.values()) < least

    try:
        # This fails only if the backlog stops shrinking, as the total time depends on the machine.
        while least:
            eventually("the queues to drain", has_shrunk)
            least = sum(backlog.values())
    except ShopError as error:
        raise ShopError(f"{error}, with this backlog: {backlog}") from None


def find_faults(shop: Shop, admin: keylane.Admin, logs: Path) -> list[str]:
    with psycopg.connect(shop.database_url) as db:
        rows = db.execute("SELECT customer, id, paid FROM orders").fetchall()
    committed = {Order(customer, id) for customer, id, _ in rows}
    unpaid = {Order(customer, id) for customer, id, paid in rows if not paid}
    declined = sum(it.read_text().count("rolled back") for it in logs.glob("checkout*"))
    ledger_log, receiver_log = ((logs / it).read_text() for it in ("ledger.log", "receiver.log"))
    ledger = checker.ledger_deliveries(ledger_log)
    webhooks = checker.webhook_deliveries(receiver_log, "priced")
    reminders = checker.webhook_deliveries(receiver_log, "reminder")

    print(f"{len(committed)} orders committed, {len(unpaid)} unpaid; {declined} rolled back")
    for name, seen in [("ledger", ledger), ("webhooks", webhooks), ("reminders", reminders)]:
        print(f"{name}: {len(set(seen))} events, and {len(seen) - len(set(seen))} redeliveries")

    faults = [f"ledger: {it}" for it in checker.check(committed, ledger)]
    faults += [f"webhooks: {it}" for it in checker.check(committed, webhooks)]
    # A payment that was held up for five seconds comes too late to cancel its reminder.
    faults += [f"reminders: {it}" for it in checker.check_once(unpaid, committed, reminders)]
    sums: Counter[str] = Counter()
    for customer, _, cents in set(re.findall(r"(\S+) order (\d+) adds (\d+)", ledger_log)):
        sums[customer] += int(cents)
    for customer, expected in sums.items():
        if (total := int(admin.key("ledger", customer).state)) != expected:
            faults.append(f"the total of {customer} is {total}, and should be {expected}")
    faults += [f"{name} has dead letters" for name in QUEUES if admin.queue(name).dead]
    if "Webhook" in receiver_log:
        faults.append("the receiver could not verify a signature")
    if len(set(reminders)) == len(committed):
        faults.append("no payment has cancelled a reminder")
    return faults


def run(binary: str, kills: int, seed: int, logs: Path) -> list[str]:
    with contextlib.ExitStack() as stack:
        nodes = [f"127.0.0.1:{reserve_port(stack)}" for _ in range(3)]
        shop = stack.enter_context(Shop(binary, nodes, reserve_port(stack), logs))
        shop.start_all(*SETTINGS)
        # With two writers, transactions commit in another order than that of their outbox rows.
        command = shop.processes["checkout"].args
        assert isinstance(command, list)
        shop.start("checkout-2", *command)

        def has_printed(name: str, text: str) -> bool:
            shop.check_running()
            return text in (logs / f"{name}.log").read_text()

        def booked() -> int:
            return len(set(checker.ledger_deliveries((logs / "ledger.log").read_text())))

        eventually("a rollback", lambda: has_printed("checkout", "rolled back"))
        eventually("a webhook", lambda: has_printed("receiver", "priced"))
        killer, before = Killer(shop, seed), booked()
        killer.run(kills)
        print(f"{kills} kills: {dict(sorted(killer.kills.items()))}")
        print(f"{booked() - before} orders reached the ledger between the kills", flush=True)

        admin = keylane.Client(nodes).admin()
        wait_until_drained(shop, killer, admin)
        return find_faults(shop, admin, logs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the path of keylane")
    parser.add_argument("--kills", type=int, default=11, help="the default kills each process once")
    parser.add_argument("--seed", type=int, default=random.randrange(2**32), help="for the kills")
    parser.add_argument("--rate", default="25", help="orders a second, from each of two writers")
    args = parser.parse_args()
    os.environ["ORDERS_PER_SECOND"] = args.rate
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    logs = Path(tempfile.mkdtemp(prefix="shop-logs-"))
    print(f"seed {args.seed}", flush=True)
    try:
        faults = run(args.binary, args.kills, args.seed, logs)
    except ShopError as error:
        faults = [str(error)]
    if faults:
        sys.exit("\n".join([*faults[:20], f"{len(faults)} faults. The logs are in {logs}"]))
    shutil.rmtree(logs)
    print("each committed order arrived once and in order, and no other did")


if __name__ == "__main__":
    main()
