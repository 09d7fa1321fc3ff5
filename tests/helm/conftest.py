import itertools
import json
import threading
from collections.abc import Iterator

import pytest
import service_proxy
from commands import run
from control_plane import ControlPlane
from kubelet import Kubelet
from release import Release

NAMESPACES = (f"test-{number}" for number in itertools.count())

# The Prometheus Operator's definition, without its schema. A test scrapes as the object says.
SERVICE_MONITORS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "scope": "Namespaced",
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


@pytest.fixture(scope="session")
def kubelet() -> Kubelet:
    """Its threads and processes end with the namespaces of `isolated-python`."""
    api = ControlPlane()
    run("kubectl", "create", "-f-", stdin=json.dumps(SERVICE_MONITORS))
    run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
    threading.Thread(target=service_proxy.serve, args=[api], daemon=True).start()
    return Kubelet(api)


@pytest.fixture
def release(kubelet: Kubelet) -> Iterator[Release]:
    release = Release(kubelet, next(NAMESPACES))
    yield release
    print(release.logs())
    release.kubectl("delete statefulsets,jobs --all --wait=false")
