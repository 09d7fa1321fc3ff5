"""A release of the chart in a namespace of its own, with the secrets that the guide creates."""

import json
import re
import subprocess
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from commands import TIMEOUT_SECONDS, WORK, CommandError, run
from container import BINARY, Container
from kubelet import Kubelet

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/keylane"
REQUIRED = "image.repository=keylane,tls.secretName=keylane-tls,tokens.secretName=keylane-tokens"


def guide_sample(text: str) -> str:
    """The guide's one shell sample that contains `text`."""
    guide = (ROOT / "docs/guides/kubernetes.md").read_text()
    (sample,) = (it for it in re.findall(r"(?s)```sh\n(.*?)```", guide) if text in it)
    return str(sample)


class Release:
    def __init__(self, kubelet: Kubelet, namespace: str) -> None:
        self.kubelet, self.api, self.namespace = kubelet, kubelet.api, namespace
        self.files = WORK / namespace
        self.files.mkdir()
        prelude = f'ns={namespace}; keylane() {{ "{BINARY}" "$@"; }}\n'
        script = prelude + guide_sample("openssl req") + guide_sample("create secret")
        run("sh", "-ec", script, cwd=self.files)
        labels = {f"pod-security.kubernetes.io/{it}": "restricted" for it in ["enforce", "warn"]}
        self.api.request(
            "PATCH", f"/api/v1/namespaces/{namespace}", {"metadata": {"labels": labels}}
        )

    def kubectl(self, command: str, stdin: str = "") -> str:
        return run("kubectl", "-n", self.namespace, *command.split(), stdin=stdin)

    def get(self, kind: str, group: str = "api/v1") -> Any:
        return self.api.get(f"/{group}/namespaces/{self.namespace}/{kind}")

    def wait(self, what: str, condition: Callable[[], object]) -> None:
        self.kubelet.wait(self.namespace, what, condition)

    def validate(self, values: str, chart: Path = CHART) -> None:
        """Has the API server check every object, with no unknown field and no warning allowed."""
        flags = ["-n", self.namespace, "--set", REQUIRED, "--set", values]
        run("helm", "lint", "--strict", chart, *flags)
        manifests = run("helm", "template", "keylane", chart, *flags)
        self.kubectl(
            "create --dry-run=server --validate=strict --warnings-as-errors -f-", manifests
        )

    def deploy(self, values: str, least_ready: int = 0) -> None:
        """Installs or upgrades the release, and waits for its pods, claims and jobs."""
        command = [
            *["helm", "upgrade", "--install", "keylane", str(CHART), "-n", self.namespace],
            *["--set", f"{REQUIRED},shutdownDelaySeconds=1,{values}"],
            *["--wait", "--wait-for-jobs", f"--timeout={TIMEOUT_SECONDS}s"],
        ]
        helm = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)

        def is_done() -> bool:
            assert len(self.ready_addresses()) >= least_ready
            return helm.poll() is not None

        try:
            self.wait("helm", is_done)
        finally:
            helm.kill()
        _, errors = helm.communicate()
        if helm.returncode != 0:
            raise CommandError(errors.decode())

    def uninstall(self) -> None:
        run("helm", "uninstall", "keylane", "-n", self.namespace)
        self.wait("the nodes to stop", lambda: not self.nodes())

    def nodes(self) -> dict[str, Any]:
        pods = self.get("pods?labelSelector=app.kubernetes.io/component=node")["items"]
        return {pod["metadata"]["name"]: pod for pod in pods}

    def ready_addresses(self) -> set[str]:
        return {address for address, _ in self.api.endpoints(self.namespace, "keylane", "grpc")}

    def container(self, pod: str) -> Container:
        containers = self.kubelet.containers[self.namespace]
        return [it for it in containers if it.pod["metadata"]["name"] == pod][-1]

    @cached_property
    def client(self) -> Container:
        """An application's container in another namespace, with the CA and the token `shop`."""
        env = {
            "KEYLANE_SERVER": f"keylane.{self.namespace}.svc:7420",
            "KEYLANE_TLS_CA": "/etc/ca.crt",
            "KEYLANE_ACCESS_TOKEN": (self.files / "shop.token").read_text().strip(),
        }
        variables = [{"name": name, "value": value} for name, value in env.items()]
        spec = {
            "securityContext": {"runAsUser": 1000, "runAsGroup": 1000},
            "containers": [{"env": variables, "volumeMounts": []}],
            "volumes": [],
        }
        container = Container(self.api, {"metadata": {"namespace": "shop"}, "spec": spec})
        (container.root / "etc/ca.crt").write_text((self.files / "ca.crt").read_text())
        return container

    def shop(self, command: str, stdin: str = "") -> str:
        return run(*self.client.command("keylane", *command.split()), stdin=stdin)

    def admin(self, command: str) -> str:
        """Runs a command in a node's pod, as the guide does."""
        script = f"KEYLANE_ACCESS_TOKEN=$(cat) keylane {command}"
        line = self.container("keylane-0").command("sh", "-c", script)
        return run(*line, stdin=(self.files / "admin.token").read_text())

    def voters(self) -> dict[str, Any]:
        """The voters that are in sync, by their pod's name."""
        try:
            leader = json.loads(self.shop("cluster status --json"))["leader"]
            if not leader:
                return {}
            members = json.loads(self.shop(f"cluster status --json --server {leader}"))["members"]
        except CommandError:
            return {}
        voters = (it for it in members if it["in_sync"] and it["role"] != "learner")
        return {it["address"].split(".")[0]: it for it in voters}

    def logs(self) -> str:
        return "\n".join(
            f"--- {it.pod['metadata']['name']} at {it.ip}\n{it.log.read_text()[-3000:]}"
            for it in self.kubelet.containers[self.namespace]
        )
