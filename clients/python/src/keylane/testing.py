"""A real server for tests. With pytest, ask for the fixture `keylane_server` instead.

with keylane.testing.Server() as server:
    client = keylane.Client(server.address)
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

__all__ = ["Server"]

_START_TIMEOUT = 60


def _packaged_binary() -> str | None:
    """The binary of `keylane-server`, which is on the PATH only if its environment is activated."""
    try:
        files = importlib.metadata.files("keylane-server") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((shutil.which(str(it.locate())) for it in files if it.name == "keylane"), None)


class Server:
    """Runs `keylane serve` on a temporary directory and a free port. `arguments` are more flags.

    The binary is `$KEYLANE_BINARY`, or else that of the package `keylane-server`, or else `keylane`
    on the PATH. The server is ready when the constructor returns. Pass `address` if it must be
    known beforehand, as in a cluster.
    """

    def __init__(self, *arguments: str, address: str = "127.0.0.1:0") -> None:
        named = os.environ.get("KEYLANE_BINARY") or _packaged_binary() or "keylane"
        binary = shutil.which(named)
        if binary is None:
            remedy = (
                "install the keylane-server wheel, put `keylane` on the PATH, "
                "or set KEYLANE_BINARY to its path"
            )
            raise FileNotFoundError(f"there is no program {named!r}: {remedy}")
        self._directory = Path(tempfile.mkdtemp(prefix="keylane-test-"))
        data = str(self._directory / "data")
        self._command = [binary, "serve", "--data", data, "--http", "off", *arguments]
        self._process: subprocess.Popen[str] | None = None
        self.address = address
        try:
            self.restart()
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        """The id of its process, for sending it signals."""
        if self._process is None:
            raise RuntimeError("the server is not running")
        return self._process.pid

    def kill(self) -> None:
        """Ends the server as a crash would. Its data stays."""
        if self._process:
            with self._process as process:
                process.kill()
            self._process = None

    def restart(self) -> None:
        """Kills the server if it runs, and starts it with the same data and address."""
        self.kill()
        # The developer's own settings must not reach a test.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("KEYLANE_")}
        with (self._directory / "log").open("a") as log:
            process = self._process = subprocess.Popen(
                [*self._command, "--listen", self.address],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                text=True,
            )
        assert process.stdout is not None
        watchdog = threading.Timer(_START_TIMEOUT, process.kill)
        watchdog.start()
        try:
            listening = re.search(r"listening on (\S+)", process.stdout.readline())
        finally:
            watchdog.cancel()
        if listening is None:
            self.kill()
            raise RuntimeError(f"the server did not start:\n{self.log()}")
        self.address = listening[1]

    def log(self) -> str:
        """Returns what the server has logged."""
        return (self._directory / "log").read_text(errors="replace")

    def close(self) -> None:
        """Kills the server, and removes its data."""
        self.kill()
        shutil.rmtree(self._directory, ignore_errors=True)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
