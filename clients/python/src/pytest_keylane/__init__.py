"""The pytest plugin. It is apart from `keylane`, so that other test runs do not import gRPC."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from keylane.testing import Server


@pytest.fixture
def keylane_server() -> Iterator["Server"]:
    """A Keylane server of this test's own, empty. Connect to its `address`."""
    from keylane.testing import Server

    with Server() as server:
        yield server
