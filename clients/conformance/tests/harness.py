"""Starts the servers, relays and drivers of one test, and checks what they did."""

import contextlib
import itertools
import json
import os
import subprocess
from pathlib import Path

from driver import NEVER, Driver
from relay import Relay
from support import by_key, eventually, push, three_nodes

import keylane
from keylane.testing import Server

BINARY = Path(os.environ["KEYLANE_BINARY"])
RUST_DRIVER = BINARY.parent / "examples/conformance_driver"
# The default handover policy, with time for a reconnection or an election on a loaded machine.
LONG_GRACE = {"handover_grace": "50s"}


def numbered(count, keys):
    """Events whose payloads count from 0, with the keys in turn."""
    return [(keys[n % len(keys)], str(n)) for n in range(count)]


class Harness(contextlib.ExitStack):
    """The test's own calls, such as `push` and `admin`, use the Python SDK and no relay."""

    def __init__(self, program):
        super().__init__()
        self.program = program
        self.history = []
        self._names = (f"driver-{n}" for n in itertools.count(1))

    def serve(self, *flags, **settings):
        """Starts a server with the queue "q"."""
        self.server = self.enter_context(Server(*flags))
        self.connect([self.server])
        self.admin.create_queue("q", LONG_GRACE | settings)

    def serve_cluster(self, **settings):
        """Starts three nodes with the queue "q"."""
        self.nodes = self.enter_context(three_nodes())
        self.connect(self.nodes)
        eventually("three voters", lambda: len(self._members("leader", "voter")) == 3)
        self.admin.create_queue("q", LONG_GRACE | settings)

    def connect(self, servers, **options):
        """Points the test's own calls, and drivers that start later, at these servers."""
        self.addresses = ",".join(server.address for server in servers)
        self.client = keylane.Client(self.addresses, **options)
        self.admin = self.client.admin()

    def leader(self):
        [address] = eventually("a leader", lambda: self._members("leader"))
        return next(node for node in self.nodes if node.address == address)

    def _members(self, *roles):
        command = [BINARY, "cluster", "status", "--json", "--server", self.addresses]
        status = subprocess.run(command, capture_output=True)
        members = json.loads(status.stdout)["members"] if status.returncode == 0 else []
        return [member["address"] for member in members if member["role"] in roles]

    def relay(self):
        return self.enter_context(Relay(self.server.address))

    def peer(self):
        """A driver beside the one under test. It is the Rust SDK's, which starts fastest."""
        return self.driver(program=[RUST_DRIVER])

    def driver(self, addresses=None, program=None, **options):
        defaults = {
            "addresses": addresses or self.addresses,
            "queue": "q",
            "token": "",
            "ca": "",
            "delivery_timeout_ms": 120_000,
            "name": next(self._names),
            "concurrency": 16,
        }
        driver = Driver(program or self.program, defaults | options, self.history)
        self.callback(driver.close)
        return driver

    def push(self, events):
        push(self.client, events)

    def pending(self):
        return self.admin.queue("q").pending

    def wait_until_empty(self):
        eventually("an empty queue", lambda: self.pending() == 0)

    def wait_for_workers(self, *drivers):
        def are_active():
            with contextlib.suppress(keylane.Error):
                active = {it.name for it in self.admin.workers("q") if it.status == "active"}
                return active >= {driver.name for driver in drivers}

        eventually(f"the workers {drivers}", are_active)

    def assert_stored(self, events):
        """The queue holds exactly these events, with each key in order."""
        found = [(event.key, event.payload.decode()) for event in self.admin.peek("q")]
        assert by_key(found) == by_key(events), "the stored events differ"

    def assert_handled(self, events):
        """Waits for the queue to empty. Each event was acked once, in order, and on its own."""
        self.wait_until_empty()
        self.assert_exclusive()
        acked = [(call.key, call.payload) for call in self.history if call.outcome == "ack"]
        assert by_key(acked) == by_key(events), "the acked events differ"

    def assert_undisturbed(self, events):
        """As `assert_handled`, and no event was repeated or used an attempt."""
        self.assert_handled(events)
        assert [call for call in self.history if call.attempt != 1 or call.outcome != "ack"] == []

    def assert_exclusive(self):
        """No key had two handlers at once, and each key's tokens never decreased."""
        # A driver's reports arrive in order, so every `lost` of a finished call has then been read.
        finished = [call for call in self.history if call.outcome and call.halted == NEVER]
        eventually("the handlers to end", lambda: all(call.ended != NEVER for call in finished))
        for calls in by_key([(call.key, call) for call in self.history]).values():
            for earlier, later in itertools.pairwise(calls):
                # Another worker may start once the handler has been told. The same one must wait.
                end = earlier.ended
                if later.driver is not earlier.driver:
                    end = min(end, earlier.lost, earlier.halted)
                assert end <= later.started, f"two handlers overlap: {earlier} and {later}"
                assert earlier.token <= later.token
