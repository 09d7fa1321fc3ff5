"""Runs the programs that the tests need."""

import subprocess
from pathlib import Path

# `isolated-python` mounts an empty file system on /run.
WORK = Path("/run/keylane-check")
# Only a step that hangs reaches this, even on an overloaded machine.
TIMEOUT_SECONDS = 180


class CommandError(Exception):
    """A program failed. The message is its output."""


def run(*command: str | Path, stdin: str = "", cwd: Path | None = None) -> str:
    result = subprocess.run(
        command, input=stdin, cwd=cwd, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    if result.returncode != 0:
        raise CommandError(result.stdout + result.stderr)
    return result.stdout
