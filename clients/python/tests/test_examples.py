"""The examples run, and print what they promise."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import TIMEOUT

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
OUTPUT = {
    "alarms": "alarm: pressure is too high\n"
    "telemetry: 70 degrees\ntelemetry: 71 degrees\ntelemetry: 72 degrees\n",
    "bank": "alice has 0\nbob has 25\nbob was refused: insufficient funds\n",
    "webhooks": "{'acme': [0, 1, 2], 'globex': [0, 1, 2], 'initech': [0, 1, 2]}\n",
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example(keylane_server, path):
    environment = {**os.environ, "KEYLANE_SERVER": keylane_server.address}
    output = subprocess.check_output([sys.executable, path], env=environment, timeout=TIMEOUT)
    assert output.decode() == OUTPUT[path.stem]
