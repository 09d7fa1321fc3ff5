"""The example's one command, as a newcomer uses it."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
from shop import HERE

RUN = [sys.executable, str(HERE / "run.py")]


def test_it_names_what_is_missing(tmp_path: Path) -> None:
    result = subprocess.run(RUN, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1
    for program in ("keylane", "go", "npm"):
        assert f"{program} is missing: " in result.stderr


def test_orders_flow_until_ctrl_c_stops_everything() -> None:
    env = os.environ | {"ORDERS_PER_SECOND": "20"}
    with subprocess.Popen(RUN, env=env, stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout
        watchdog = threading.Timer(300, run.terminate)
        watchdog.start()
        try:
            lines = iter(run.stdout)
            database = Path(next(it for it in lines if "psql" in it).split("host=")[1].strip("'\n"))
            for program in ("checkout ", "ledger ", "receiver "):
                assert any(line.startswith(program) for line in lines)
            started = psutil.Process(run.pid).children(recursive=True)
        finally:
            watchdog.cancel()
            run.send_signal(signal.SIGINT)
            run.communicate()
    assert run.returncode == 0
    assert [it for it in started if it.is_running()] == []
    assert not database.exists()
