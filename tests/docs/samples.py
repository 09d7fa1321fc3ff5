"""Runs the samples of one page as a single bash script, and compares their output with the page.

A page's `sh`, `console` and `python` blocks run in order, in a temporary directory. The ports that
the manual uses are replaced with free ones. If no sample starts a server, one is started first.

In a `console` block, each `$ ` line is a command, and the lines below it are its output. Spacing,
timestamps and durations are not compared, and `...` matches any text. A command must succeed,
unless its output has a line that starts with `error:`. In that case it must fail.

An HTML comment before a block changes how that block runs:

    <!-- check: parse -->              Do not run it, because it needs root, a build or a service.
    <!-- check: background -->         Leave it running, as in another terminal. `$!` is its pid.
    <!-- check: stop-when COMMAND -->  Run it until COMMAND succeeds, then stop it with SIGTERM.
    <!-- check: save FILE -->          Write it to FILE.

Two more comments stand alone, and add steps that the reader does not see:

    <!-- check: run COMMAND -->        Run COMMAND.
    <!-- check: wait COMMAND -->       Repeat COMMAND until it succeeds.

In a COMMAND, `drained QUEUE` succeeds if the queue has no unfinished events.
"""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from pages import ROOT, Page

PORTS = ["7420", "7421", "7422", "7423", "7424", "8080", "9420"]
# Only a page that hangs reaches this, even on an overloaded machine.
TIMEOUT_SECONDS = 300
PRELUDE = """set -e -o pipefail
drained() { keylane queue show "$1" --json | jq --exit-status '.pending == 0'; }
"""
TIMESTAMP = r"\d{4}-\d\d-\d\dT[\d:.]+Z"
DURATION = r"\b[\d.]+(ms|s|m)( \d+s)?\b"


class SampleError(Exception):
    """A sample failed, or its output differs from the page."""


@dataclass
class Step:
    line: int
    script: str
    expected_output: str | None = None


def steps(page: Page) -> list[Step]:
    found = list(_steps(page))
    if found and not any("keylane serve" in step.script for step in found):
        found.insert(0, Step(0, "keylane serve &\n" + _wait("keylane health")))
    return found


def _steps(page: Page) -> Iterator[Step]:
    mode = argument = ""
    for token in page.tokens:
        line = token.map[0] + 1 if token.map else 0
        comment = re.fullmatch(r"<!-- check: (\S+)\s(.*)-->", token.content.strip(), re.DOTALL)
        if token.type == "html_block" and comment:
            if comment[1] == "run":
                yield Step(line, comment[2])
            elif comment[1] == "wait":
                yield Step(line, _wait(comment[2]))
            else:
                mode, argument = comment[1], comment[2].strip()
        elif token.type == "fence":
            if token.info == "console" and not mode:
                yield from _console_steps(line, token.content)
            elif mode == "save" or (token.info in ("sh", "python", "console") and mode != "parse"):
                yield Step(line, _block_script(token.info, token.content, mode, argument))
            mode = argument = ""


def _console_steps(line: int, block: str) -> Iterator[Step]:
    for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
        command, _, output = entry.partition("\n")
        if re.search("^error:", output, re.MULTILINE):
            command = f"if {command}; then false; fi"
        yield Step(line + 1, command, output)
        line += entry.count("\n")


def _block_script(language: str, block: str, mode: str, argument: str) -> str:
    # The README builds the binary and runs it in one command.
    command = block.strip().replace("cargo run --release --", "keylane")
    if language == "python":
        command = f"python -c {shlex.quote(block)}"
    match mode:
        case "":
            return command
        case "background":
            return f"{command} &"
        case "stop-when":
            return f"{command} &\n{_wait(argument, 'kill -0 $!;')}\nkill $!; wait $!"
        case "save":
            return f"printf %s {shlex.quote(block)} > {argument}"
    raise SampleError(f"there is no comment `check: {mode}`")


def _wait(condition: str, between_tries: str = "") -> str:
    return f"until {condition}\ndo {between_tries} sleep 0.1; done"


def output_matches(expected: str, actual: str) -> bool:
    def normalize(text: str) -> str:
        return re.sub(DURATION, "DURATION", re.sub(TIMESTAMP, "TIME", " ".join(text.split())))

    pattern = ".*".join(re.escape(part.strip()) for part in normalize(expected).split("..."))
    return re.fullmatch(pattern, normalize(actual)) is not None


def reserve_port(stack: ExitStack) -> str:
    """Binds a free port without listening, so that only a server that names the port can use it."""
    reservation = stack.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return str(reservation.getsockname()[1])


def environment(binary: Path, port: str) -> dict[str, str]:
    """The variables for a sample, without the developer's own Keylane and proxy settings."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("KEYLANE_") and not name.lower().endswith("_proxy")
    }
    folders = [str(binary.parent), str(Path(sys.executable).parent), inherited["PATH"]]
    return inherited | {
        "PATH": os.pathsep.join(folders),
        "KEYLANE_SERVER": f"127.0.0.1:{port}",
        "KEYLANE_SERVE_LISTEN": f"127.0.0.1:{port}",
    }


def run(page: Page, binary: Path, directory: Path) -> None:
    """Runs the page's samples in `directory`, and raises `SampleError` for the first bad one."""
    page_steps = steps(page)
    for folder in ["examples", "proto"]:
        (directory / folder).symlink_to(ROOT / folder)
    script = PRELUDE
    for index, step in enumerate(page_steps):
        script += f"{{ {step.script}\n}} > .output-{index} 2>&1\ntouch .done-{index}\n"

    with ExitStack() as stack:
        ports = {port: reserve_port(stack) for port in PORTS}
        script = re.sub(rf"\b({'|'.join(PORTS)})\b", lambda port: ports[port[0]], script)
        _run_bash(script, directory, environment(binary, ports["7420"]))

    for index, step in enumerate(page_steps):
        path = directory / f".output-{index}"
        output = path.read_text(errors="replace") if path.exists() else ""
        if not (directory / f".done-{index}").exists():
            problem = "failed, or did not finish"
        elif step.expected_output is not None and not output_matches(step.expected_output, output):
            problem = f"should print:\n{step.expected_output}"
        else:
            continue
        where = f"{page.path}:{step.line}"
        raise SampleError(f"{where}:\n{step.script}\n{problem}\nIt printed:\n{output[-2000:]}")


def _run_bash(script: str, directory: Path, variables: dict[str, str]) -> None:
    with subprocess.Popen(
        ["bash", "-c", script],
        cwd=directory,
        env=variables,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    ) as bash:
        try:
            with suppress(subprocess.TimeoutExpired):
                bash.wait(TIMEOUT_SECONDS)
        finally:
            # The process group also holds the servers that the script started.
            with suppress(ProcessLookupError):
                os.killpg(bash.pid, signal.SIGKILL)
