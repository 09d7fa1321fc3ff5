"""Has the program in judge/ check a saved history with Porcupine."""

import subprocess
from pathlib import Path

JUDGE = Path(__file__).resolve().parents[2] / "target/faults/judge"


def check(history: Path, timeout: str = "5m") -> list[str]:
    """Returns the keys that have failed, or that could not be judged within `timeout`."""
    verdict = subprocess.run([JUDGE, "-timeout", timeout, history], capture_output=True, text=True)
    if verdict.returncode == 0:
        return []
    return (verdict.stdout + verdict.stderr).splitlines() or ["the judge was killed"]
