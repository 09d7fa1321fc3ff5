"""Real etcd, kube-apiserver, kube-controller-manager and CoreDNS, on a private network."""

import json
import os
import secrets
import ssl
import subprocess
import time
import urllib.request
from typing import Any

from commands import TIMEOUT_SECONDS, WORK, run

# The bridge to which all pods are connected, and its address.
BRIDGE, GATEWAY = "pods", "10.0.0.1"
API = "https://127.0.0.1:6443"
CONTROLLERS = (
    "statefulset,job,endpointslice,disruption,serviceaccount,garbagecollector,pvc-protection"
)


class ControlPlane:
    def __init__(self) -> None:
        assert run("ip", "-oneline", "address") == "", "run these tests with tests/helm/check"
        WORK.mkdir()
        run("ip", "link", "set", "lo", "up")
        run("ip", "link", "add", BRIDGE, "address", "02:00:00:00:00:01", "up", "type", "bridge")
        run("ip", "address", "add", f"{GATEWAY}/16", "dev", BRIDGE)
        self.token = secrets.token_hex()
        self.processes: list[subprocess.Popen[bytes]] = []
        self.write_credentials()
        self.tls = ssl.create_default_context(cafile=WORK / "api.crt")
        self.start("etcd --data-dir=etcd")
        self.start(
            "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1"
            f" --advertise-address={GATEWAY} --service-cluster-ip-range=10.0.255.0/24"
            " --tls-cert-file=api.crt --tls-private-key-file=api.key --token-auth-file=users.csv"
            " --service-account-issuer=test --service-account-key-file=api.crt"
            " --service-account-signing-key-file=api.key"
        )
        self.wait_for_api()
        self.start(
            "kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0"
            f" --controllers={CONTROLLERS}"
        )
        (WORK / "Corefile").write_text(
            f". {{\n bind {GATEWAY}\n kubernetes cluster.local {{\n kubeconfig kubeconfig\n }}\n}}"
        )
        self.start("coredns")

    def write_credentials(self) -> None:
        certificate = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=api"
            " -addext subjectAltName=IP:127.0.0.1 -keyout api.key -out api.crt"
        )
        run(*certificate.split(), cwd=WORK)
        (WORK / "users.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        cluster = {"server": API, "certificate-authority": str(WORK / "api.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (WORK / "kubeconfig").write_text(json.dumps(config))
        (WORK / "kubeconfig").chmod(0o600)
        # The programs get none of the user's settings, such as a proxy or another cluster.
        path = os.environ["PATH"]
        for name in os.environ.keys() - {"PYTEST_CURRENT_TEST"}:
            del os.environ[name]
        os.environ.update(PATH=path, HOME=str(WORK), KUBECONFIG=str(WORK / "kubeconfig"))

    def start(self, command: str) -> None:
        words = command.split()
        with (WORK / f"{words[0]}.log").open("w") as log:
            self.processes.append(subprocess.Popen(words, cwd=WORK, stdout=log, stderr=log))

    def wait_for_api(self) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            try:
                self.request("GET", "/readyz")
                return
            except OSError:
                running = all(process.poll() is None for process in self.processes)
                log = (WORK / "kube-apiserver.log").read_text()
                assert running, log
                assert time.monotonic() < deadline, log
                time.sleep(0.2)

    def request(self, method: str, path: str, body: object = None) -> bytes:
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(API + path, data, headers, method=method)
        with urllib.request.urlopen(request, context=self.tls) as response:
            return bytes(response.read())

    def get(self, path: str) -> Any:
        return json.loads(self.request("GET", path))

    def endpoints(self, namespace: str, service: str, port: str) -> list[tuple[str, int]]:
        """The addresses to which a Service's port leads."""
        slices = self.get(
            f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
            f"?labelSelector=kubernetes.io/service-name={service}"
        )
        return [
            (endpoint["addresses"][0], target["port"])
            for part in slices["items"]
            for endpoint in part["endpoints"] or []
            for target in part["ports"] or []
            if endpoint["conditions"]["ready"] and target["name"] == port
        ]
