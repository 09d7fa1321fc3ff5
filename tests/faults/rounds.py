"""A round has queues and clients of its own. It ends with empty queues, and a history to check."""

import functools
import math
import time
from collections.abc import Callable
from pathlib import Path

import keylane

from cluster import Cluster
from history import History
from http_clients import HttpClient
from network import Network
from sdk_clients import PROGRAMS, SdkClient
from sqs_clients import SqsClient
from waiting import RunError, eventually
from workload import LEASE_SECONDS, Workload

# However often the faults strike one event, it must not be held.
SETTINGS = {"lease_timeout": f"{LEASE_SECONDS}s", "max_attempts": "1000", "retry_max": "1s"}
TENANT_SETTINGS = {"heavy": {"weight": 3}, "narrow": {"concurrency": 2}, "paced": {"rate": 50}}
PRODUCERS = len(PROGRAMS) + 2


class Round:
    def __init__(self, cluster: Cluster, network: Network, load: Workload, logs: Path) -> None:
        self.cluster, self.network, self.load, self._logs = cluster, network, load, logs
        self.sdks: dict[str, SdkClient] = {}
        self._admin = cluster.admin
        self._create(load.orders, {})

    def start_sdks(self) -> None:
        for language in PROGRAMS:
            servers = self.cluster.addresses
            self.sdks[language] = SdkClient(language, self.network, servers, self.load, self._logs)

    def start_new_features(self) -> None:
        """Starts what the previous release lacks."""
        load, servers = self.load, self.cluster.addresses
        self._create(load.pulled, {"concurrency_per_queue": "100"})
        self._create(load.received, {"sqs.dedup_scope": "key"})
        self._create(load.copies, {"fan_out": f"{load.pulled},{load.received}"})
        for tenant, settings in TENANT_SETTINGS.items():
            self._call(functools.partial(self._admin.update_tenant, load.orders, tenant, settings))
        load.is_upgraded = True
        load.keep_sending(HttpClient("http", servers, load).send)
        load.keep_sending(SqsClient("sqs", servers, load).send)
        for n, queue in enumerate([load.orders, *[load.pulled] * 3]):
            load.keep_working(functools.partial(HttpClient(f"http-{n}", servers, load).work, queue))
        for n, queue in enumerate([load.orders, *[load.received] * 3]):
            load.keep_working(functools.partial(SqsClient(f"sqs-{n}", servers, load).work, queue))

    def update(self, queue: str, **settings: str | int) -> None:
        self._call(lambda: self._admin.update_queue(queue, settings))

    def supervise(self) -> None:
        """Fails if a process or a client has ended by itself."""
        self.cluster.check_running()
        for client in self.sdks.values():
            client.supervise()
        if self.load.errors:
            raise self.load.errors[0]

    def wait_for(self, what: str, probe: Callable[[], object]) -> None:
        def supervised() -> object:
            self.supervise()
            return probe()

        eventually(what, supervised)

    def wait_for_progress(self) -> None:
        """Waits until every producer has had an event confirmed, and workers have got some."""
        self.supervise()
        before = self.load.activity.copy()
        kinds = [*PROGRAMS, "http", "sqs"] if self.load.is_upgraded else [*PROGRAMS]
        for kind in kinds:
            self._wait_for_more([f"{kind} sent"], before)
        self._wait_for_more([f"{language} handled" for language in PROGRAMS], before)

    def wait_for_every_worker(self) -> None:
        for kind in [*PROGRAMS, "http", "sqs"]:
            self._wait_for_more([f"{kind} handled"], dict.fromkeys(self.load.activity, 0))

    def wait_until_grown(self) -> None:
        self.wait_for("the queues to grow", lambda: not any(it.growth for it in self._queues()))

    def finish(self) -> History:
        """Lets the workers empty the queues, and ends the clients."""
        load = self.load
        self.wait_for_every_worker()
        self.wait_until_grown()
        load.stop_sending.set()
        self.wait_for("the last sends", lambda: load.has_ended(load.stop_sending))
        for language, client in self.sdks.items():
            self.wait_for(f"the last confirmations for {language}", client.has_all_outcomes)
        self._drain()
        load.history.ended = time.time()
        load.stop_working.set()
        self.kill_sdks()
        self.wait_for("the last pulls", lambda: load.has_ended(load.stop_working))
        return load.history

    def kill_sdks(self) -> None:
        for client in self.sdks.values():
            client.kill()

    def delete_queues(self) -> None:
        for queue in self.load.queues:
            delete = functools.partial(self._admin.delete_queue, queue)
            self._call(delete, done_if=keylane.ErrorKind.QUEUE_NOT_FOUND)

    def _wait_for_more(self, counters: list[str], before: dict[str, int]) -> None:
        activity = self.load.activity
        what = f"more events ({', '.join(counters)})"
        self.wait_for(what, lambda: any(activity[it] > before.get(it, 0) for it in counters))

    def _drain(self) -> None:
        """Fails only if the backlog stops shrinking, as the total time depends on the machine."""
        backlog = least = math.inf

        def has_shrunk() -> bool:
            nonlocal backlog
            leases, queues = len(self.load.history.leases), self._queues()
            for queue in queues:
                if queue.dead or queue.held_keys or queue.counters.sweep_wakes:
                    raise RunError(f"a queue has dead letters, or held or stalled keys: {queue}")
            backlog = sum(queue.pending + queue.timers + queue.outbox for queue in queues)
            # The queues were not counted at one moment, so none may have moved meanwhile.
            backlog += len(self.load.history.leases) - leases
            return backlog < least

        while least:
            self.wait_for("the queues to drain", has_shrunk)
            least = backlog

    def _queues(self) -> list[keylane.admin.Queue]:
        return [self._admin.queue(name) for name in self.load.queues]

    def _create(self, queue: str, settings: dict[str, str]) -> None:
        create = functools.partial(self._admin.create_queue, queue, SETTINGS | settings)
        self._call(create, done_if=keylane.ErrorKind.QUEUE_EXISTS)

    def _call(self, call: Callable[[], object], done_if: keylane.ErrorKind | None = None) -> None:
        """Repeats an admin call. The error `done_if` means that an earlier try has succeeded."""

        def succeeds() -> bool:
            try:
                call()
            except keylane.Error as error:
                if error.kind != done_if:
                    raise
            return True

        self.wait_for(f"an answer to {call}", succeeds)
