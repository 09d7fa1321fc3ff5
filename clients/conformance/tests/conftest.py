import os
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("driver", "harness")

from harness import RUST_DRIVER, Harness  # noqa: E402

ROOT = Path(__file__).resolve().parents[3]
PROGRAMS = {
    "rust": [RUST_DRIVER],
    "python": [sys.executable, ROOT / "clients/conformance/drivers/python_driver.py"],
    "typescript": ["node", ROOT / "clients/typescript/build/conformance/driver.js"],
    "go": [ROOT / "target/conformance/go_driver"],
}


@pytest.fixture(params=os.environ.get("SDKS", " ".join(PROGRAMS)).split())
def harness(request):
    program = PROGRAMS[request.param]
    for file in (program[-1], RUST_DRIVER):
        assert file.exists(), "clients/conformance/README.md says how to build the drivers"
    with Harness(program) as harness:
        yield harness
        # pytest shows this if the test has failed.
        print("The last handler calls:", *harness.history[-30:], sep="\n")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)
