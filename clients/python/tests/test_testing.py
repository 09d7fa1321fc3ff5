"""The test server finds its binary."""

import os
import shutil

import pytest

import keylane
from keylane.testing import Server


@pytest.fixture
def packaged_binary(tmp_path, monkeypatch):
    """Lays out `keylane-server` as pip does, in an environment that is not on the PATH."""
    real = shutil.which(os.environ.get("KEYLANE_BINARY", "keylane"))
    binary, metadata = tmp_path / "bin/keylane", tmp_path / "lib/keylane_server-1.dist-info"
    binary.parent.mkdir()
    binary.symlink_to(os.path.realpath(real))
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: keylane-server\nVersion: 1\n")
    (metadata / "RECORD").write_text("../bin/keylane,,\n")
    monkeypatch.syspath_prepend(metadata.parent)
    monkeypatch.delenv("KEYLANE_BINARY", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    return binary


@pytest.mark.usefixtures("packaged_binary")
def test_the_wheels_binary_is_found_without_the_path():
    with Server() as server:
        assert list(keylane.Client(server.address).admin().queues()) == []


@pytest.mark.usefixtures("packaged_binary")
def test_a_named_binary_is_never_replaced_by_the_wheels(monkeypatch):
    monkeypatch.setenv("KEYLANE_BINARY", "/missing/keylane")
    with pytest.raises(FileNotFoundError, match="/missing/keylane"):
        Server()


def test_a_missing_binary_is_reported_with_the_remedy(packaged_binary):
    packaged_binary.unlink()
    with pytest.raises(FileNotFoundError, match="install the keylane-server wheel"):
        Server()
