"""The pytest plugin. It is a separate package, so that unrelated test runs do not import gRPC."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from keylane.testing import Server


@pytest.fixture
def keylane_server() -> Iterator["Server"]:
    """An empty Keylane server for one test. Connect to its `address`."""
    from keylane.testing import Server

    with Server() as server:
        yield server
