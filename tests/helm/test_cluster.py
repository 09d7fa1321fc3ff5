"""What the chart's pods do. Each test is one story, because an installation takes seconds."""

import base64
import http.client
import json
import os
import socket
import ssl
import subprocess
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest
from commands import TIMEOUT_SECONDS, CommandError, run
from container import volume_of
from kubelet import PodError
from release import Release

KEYS = 8


def order(number: int) -> str:
    return json.dumps({"customer": f"c{number % KEYS}", "number": number}) + "\n"


def push(release: Release, numbers: range) -> None:
    release.shop("push orders - --key-field customer", "".join(map(order, numbers)))


def assert_worker_gets(release: Release, count: int) -> None:
    """The queue holds the orders from 0 to `count`, each once and in its key's order."""
    handled = defaultdict(list)
    for line in release.shop("work orders --until-empty -- cat").replace("}", "}\n").splitlines():
        if line:
            handled[json.loads(line)["customer"]].append(json.loads(line)["number"])
    assert handled == {f"c{key}": list(range(key, count, KEYS)) for key in range(KEYS)}


@contextmanager
def producing(release: Release, pushed: list[int]) -> Iterator[None]:
    """Keeps one producer pushing the next orders, and notes them. It must see no error."""
    command = release.client.command("keylane", "push", "orders", "-", "--key-field", "customer")
    producer = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, bufsize=1)
    done = threading.Event()

    def feed() -> None:
        assert producer.stdin
        with producer.stdin as stdin:
            while not done.wait(0.1):
                stdin.write(order(len(pushed)))
                pushed.append(len(pushed))

    threading.Thread(target=feed).start()
    try:
        yield
    finally:
        done.set()
    assert producer.wait(TIMEOUT_SECONDS) == 0


def selected(release: Release, kind: str, selector: Any) -> list[str]:
    labels = ",".join(f"{name}={value}" for name, value in selector["matchLabels"].items())
    return [it["metadata"]["name"] for it in release.get(f"{kind}?labelSelector={labels}")["items"]]


def scrape(release: Release) -> list[str]:
    """The metrics of each target of the ServiceMonitor."""

    def secret(reference: Any) -> str:
        data = release.get(f"secrets/{reference['name']}")["data"][reference["key"]]
        return base64.b64decode(data).decode()

    monitor = release.get("servicemonitors/keylane", "apis/monitoring.coreos.com/v1")["spec"]
    (service,) = selected(release, "services", monitor["selector"])
    (endpoint,) = monitor["endpoints"]
    assert endpoint["scheme"] == "https"
    tls = ssl.create_default_context(cadata=secret(endpoint["tlsConfig"]["ca"]["secret"]))
    # Like Prometheus, accept a CA that lists no key usage.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    headers = {"Authorization": f"Bearer {secret(endpoint['authorization']['credentials'])}"}
    pages = []
    for target in release.api.endpoints(release.namespace, service, endpoint["port"]):
        connection = http.client.HTTPConnection(*target)
        connection.sock = tls.wrap_socket(
            socket.create_connection(target), server_hostname=endpoint["tlsConfig"]["serverName"]
        )
        connection.request("GET", endpoint["path"], headers=headers)
        pages.append(connection.getresponse().read().decode())
        connection.close()
    return pages


def wait_for_new_pod(release: Release, old: Any) -> None:
    def is_replaced() -> bool:
        ready = release.ready_addresses()
        return len(ready) == 3 and old["status"]["podIP"] not in ready

    release.wait("a new pod at a new address", is_replaced)


def back_up(release: Release, job: str) -> None:
    release.kubectl(f"create job {job} --from=cronjob/keylane-backup")
    release.wait(
        job, lambda: release.get(f"jobs/{job}", "apis/batch/v1")["status"].get("succeeded")
    )


def test_three_nodes_serve_and_survive_a_crash_a_lost_volume_and_an_update(
    release: Release,
) -> None:
    release.deploy("serviceMonitor.enabled=true")
    release.wait("three voters", lambda: len(release.voters()) == 3)

    # Clients and Prometheus need TLS and a token.
    push(release, range(16))
    with pytest.raises(CommandError, match="token"):
        release.shop("push orders --key a --data b --token-file /dev/null")
    with pytest.raises(CommandError, match="TLS"):
        run(*release.client.command("sh", "-c", "unset KEYLANE_TLS_CA; keylane queue list"))
    assert ["\nkeylane_ready 1" in page for page in scrape(release)] == [True] * 3

    # The budget and the anti-affinity cover the nodes, and not the jobs' pods.
    nodes = release.nodes()
    budget = release.get("poddisruptionbudgets/keylane", "apis/policy/v1")
    assert selected(release, "pods", budget["spec"]["selector"]) == list(nodes)
    release.kubectl("wait pdb/keylane --for=jsonpath={.status.disruptionsAllowed}=1")
    affinity = nodes["keylane-0"]["spec"]["affinity"]["podAntiAffinity"]
    (rule,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]
    assert selected(release, "pods", rule["labelSelector"]) == list(nodes)

    # The leader's pod is killed, and returns as the same member.
    before = release.voters()
    leader = next(name for name, member in before.items() if member["role"] == "leader")
    release.kubectl(f"delete pod {leader} --force --wait=false")
    wait_for_new_pod(release, nodes[leader])
    release.wait("its vote", lambda: release.voters().get(leader, {}).get("lag") == 0)
    assert release.voters()[leader]["id"] == before[leader]["id"]

    pushed = list(range(16))
    with producing(release, pushed):
        # The first node loses its volume, and returns as a new member.
        old, old_id = release.nodes()["keylane-0"], before["keylane-0"]["id"]
        release.kubectl("delete pvc/data-keylane-0 pod/keylane-0 --wait=false")
        wait_for_new_pod(release, old)
        release.wait(
            "a new voter", lambda: release.voters().get("keylane-0", {}).get("id", old_id) != old_id
        )

        addresses = release.ready_addresses()
        release.deploy("settings.max-calls=1000000,settings.create-on-push=false", least_ready=2)
        assert not addresses & release.ready_addresses()
    assert_worker_gets(release, len(pushed))
    # The update turned off create-on-push.
    with pytest.raises(CommandError, match="other"):
        release.admin("push other --key a --data b")


def test_one_node_grows_to_three_and_its_backup_restores(release: Release) -> None:
    release.deploy("replicas=1,backup.keep=2")
    release.admin("queue create orders --set shards=2")
    pushed: list[int] = []
    with producing(release, pushed):
        release.deploy("replicas=3,backup.keep=2")
    assert len(release.voters()) == 3
    assert release.admin("cluster shards").count("keylane-2.") >= 2

    with pytest.raises(CommandError, match="scaleDownTo=1"):
        release.deploy("replicas=1")
    with pytest.raises(CommandError, match="uninstall the release first"):
        release.deploy("restoreFrom=latest")

    # A backup displaces the oldest one and a killed job's file, and nothing else.
    volume = volume_of(release.get("persistentvolumeclaims/keylane-backups"))
    (first,) = (it.name for it in volume.iterdir())
    for name in ["keylane-20200101T000000Z.klb", ".keylane-backup-killed", "keylane-mine.klb"]:
        (volume / name).touch()
        os.utime(volume / name, (0, 0))
    back_up(release, "nightly")
    oldest, _, other = sorted(it.name for it in volume.iterdir())
    assert (oldest, other) == (first, "keylane-mine.klb")

    release.uninstall()
    with pytest.raises(CommandError, match="data-keylane-1 exists"):
        release.deploy("restoreFrom=latest")
    release.kubectl("delete pvc -l app.kubernetes.io/component=node")
    release.deploy("restoreFrom=latest")
    release.deploy("replicas=3")
    assert len(release.voters()) == 3
    release.admin("queue resume orders")
    assert_worker_gets(release, len(pushed))


def test_planted_mistake_in_a_pod_is_reported(release: Release) -> None:
    with pytest.raises(PodError, match="Permission denied"):
        release.deploy("replicas=1,backup.enabled=false,podSecurityContext.fsGroup=null")
