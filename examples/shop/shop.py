"""The shop's processes and queues: how to start them, and how to stop them."""

import base64
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
# Debian keeps PostgreSQL's programs outside the PATH.
PATH = os.pathsep.join(
    [*os.get_exec_path(), *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))]
)
# PostgreSQL refuses to run as root.
AS_DATABASE_USER: dict[str, Any] = (
    {"user": "nobody", "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
)
QUEUES = {
    "orders": [],
    "ledger": [],
    "webhooks": [],
    "sales": ["fan_out=ledger,webhooks", "fan_out.reminder=webhooks"],
}


class ShopError(Exception):
    """A process has failed."""


class Shop(ExitStack):
    """Leaving its `with` block stops every process, and deletes all data.

    `nodes` are the addresses for Keylane: one, or several for a cluster. With `logs`, each process
    writes to a file in that folder instead of the terminal.
    """

    def __init__(
        self, keylane: str, nodes: list[str], receiver_port: int, logs: Path | None = None
    ) -> None:
        super().__init__()
        self.keylane, self.nodes = keylane, nodes
        self.receiver_port, self.logs = receiver_port, logs
        self.data = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="shop-")))
        self.postgres = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="shop-")))
        # The database listens only on a socket in its own private folder.
        self.database_url = f"postgresql:///postgres?user=shop&host={self.postgres}"
        # Your own settings for Keylane and PostgreSQL are meant for other servers.
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("KEYLANE_", "PG"))}
        self.env |= {"PATH": PATH, "PYTHONUNBUFFERED": "1"}
        self.env |= {"KEYLANE_SERVER": ",".join(nodes), "DATABASE_URL": self.database_url}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.callback(self._stop_all)

    def start_all(self, *queue_settings: str) -> None:
        self._start_postgres()
        self._start_keylane(queue_settings)

        secret = self.data / "webhook-secret"
        secret.write_text("whsec_" + base64.b64encode(secrets.token_bytes(32)).decode())
        url, python = f"http://127.0.0.1:{self.receiver_port}/", HERE / ".venv/bin/python"
        source = ["source", "postgres", "orders", "--database", self.database_url, "--create-table"]

        self.start(
            "receiver", "node", HERE / "receiver/dist/receiver.js", self.receiver_port, secret
        )
        self.start(
            "sender", self.keylane, "work", "webhooks", "--url", url, "--secret-file", secret
        )
        self.start("ledger", HERE / "ledger/ledger")
        self.start("pricing", python, HERE / "pricing.py")
        self.start("source", self.keylane, *source, "--report-every=1h")
        self._retry(lambda: self._run("psql", self.database_url, "-Xc", "TABLE keylane_outbox"))
        self.start("checkout", python, HERE / "checkout.py")

    def _start_postgres(self) -> None:
        if AS_DATABASE_USER:
            shutil.chown(self.postgres, "nobody")
        data = self.postgres / "data"
        options = ["--username=shop", "--auth=trust", "--no-locale", "--encoding=UTF8", "--no-sync"]
        self._run("initdb", data, *options, cwd=self.postgres, **AS_DATABASE_USER)
        quiet = "--log_min_messages=panic" if self.logs is None else "--log_min_messages=warning"
        self.start("postgres", "postgres", "-D", data, "-k", self.postgres, "-h", "", quiet)
        self._retry(lambda: self._run("psql", self.database_url, "-Xc", "SELECT"))
        self._run("psql", self.database_url, "-Xv", "ON_ERROR_STOP=1", "-f", HERE / "schema.sql")

    def _start_keylane(self, queue_settings: tuple[str, ...]) -> None:
        cluster = ["--cluster", ",".join(self.nodes)] if len(self.nodes) > 1 else []
        flags = ["--http=off", "--log-level=info" if self.logs else "--log-level=warn", *cluster]
        for number, address in enumerate(self.nodes, 1):
            name, data = f"node-{number}", self.data / f"node-{number}"
            self.start(name, self.keylane, "serve", "--data", data, "--listen", address, *flags)
        self._retry(lambda: self._run(self.keylane, "queue", "list"))
        for queue, settings in QUEUES.items():
            flags = [f"--set={it}" for it in (*settings, *queue_settings)]
            self._run(self.keylane, "queue", "create", queue, *flags)

    def start(self, name: str, *command: object) -> None:
        options = {"cwd": self.postgres, **AS_DATABASE_USER} if name == "postgres" else {}
        with ExitStack() as files:
            if self.logs:
                log = files.enter_context((self.logs / f"{name}.log").open("ab"))
                options |= {"stdout": log, "stderr": log}
            # In a session of its own, it does not see Ctrl-C, and can be stopped in its turn.
            self.processes[name] = subprocess.Popen(
                list(map(str, command)), env=self.env, start_new_session=True, **options
            )

    def check_running(self) -> None:
        for name, process in self.processes.items():
            if process.poll() is not None:
                raise ShopError(f"{name} has ended with status {process.returncode}")

    def _run(self, *command: object, **options: Any) -> None:
        words = list(map(str, command))
        result = subprocess.run(words, env=self.env, capture_output=True, text=True, **options)
        if result.returncode:
            raise ShopError(f"`{' '.join(words)}` failed: {result.stderr.strip()}")

    def _retry(self, action: Callable[[], None]) -> None:
        """Waits for a server to start, by repeating `action` until it succeeds."""
        deadline = time.monotonic() + 60
        while True:
            self.check_running()
            try:
                return action()
            except ShopError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.1)

    def _stop_all(self) -> None:
        for name, process in reversed(self.processes.items()):
            # After SIGTERM, PostgreSQL would wait for your psql to end.
            process.send_signal(signal.SIGINT if name == "postgres" else signal.SIGTERM)
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
