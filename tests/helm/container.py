"""Runs a pod's one container as its spec says, with the binary under test in place of an image.

The container has its own network namespace, with a new address, and its own root directory. That is
read-only, and its PATH has only programs that the real image has too.
"""

import base64
import http.client
import ipaddress
import itertools
import os
import re
import ssl
import subprocess
from pathlib import Path
from typing import Any

from commands import WORK, CommandError, run
from control_plane import BRIDGE, GATEWAY, ControlPlane

BINARY = Path(os.environ["KEYLANE_BINARY"])
# These are all in Debian's essential packages.
PROGRAMS = ["sh", "cat", "date", "find", "grep", "ls", "rm", "sleep", "sort", "tail", "tr", "xargs"]
NUMBERS = itertools.count(2)


def volume_of(claim: Any) -> Path:
    return WORK / "volumes" / str(claim["metadata"]["uid"])


class Container:
    def __init__(self, api: ControlPlane, pod: Any) -> None:
        self.api, self.pod = api, pod
        (self.spec,) = pod["spec"]["containers"]
        self.security = pod["spec"]["securityContext"]
        self.namespace = f"/api/v1/namespaces/{pod['metadata']['namespace']}"
        number = next(NUMBERS)
        self.id, self.ip = f"pod{number}", str(ipaddress.ip_address("10.0.0.0") + number)
        self.root, self.log = WORK / self.id, WORK / f"{self.id}.log"
        self.log.touch()
        self.env = {"PATH": "/image"}
        for variable in self.spec.get("env", []):
            if "valueFrom" in variable:
                section, field = variable["valueFrom"]["fieldRef"]["fieldPath"].split(".")
                self.env[variable["name"]] = pod[section][field]
            else:
                self.env[variable["name"]] = self.expand(variable["value"])
        self.make_root()
        self.make_network()

    def expand(self, text: str) -> str:
        """Replaces `$(NAME)` and `$$`, as Kubernetes does."""
        return re.sub(
            r"\$\$|\$\(([^)]*)\)", lambda it: self.env.get(it[1], it[0]) if it[1] else "$", text
        )

    def make_root(self) -> None:
        for folder in ["dev", "etc", "image", "proc", "usr"]:
            (self.root / folder).mkdir(parents=True)
        for folder in ["bin", "lib", "lib64"]:
            (self.root / folder).symlink_to(f"usr/{folder}")
        for program in PROGRAMS:
            (self.root / "image" / program).symlink_to(f"/usr/bin/{program}")
        for source, target in [(BINARY, "image/keylane"), (Path("/dev/null"), "dev/null")]:
            (self.root / target).touch()
            run("mount", "--bind", "--read-only", source, self.root / target)
        for folder in ["proc", "usr"]:
            run("mount", "--bind", "--read-only", f"/{folder}", self.root / folder)
        volumes = {volume["name"]: volume for volume in self.pod["spec"]["volumes"]}
        for mount in self.spec["volumeMounts"]:
            target = self.root / mount["mountPath"].lstrip("/")
            target.mkdir(parents=True)
            volume = volumes[mount["name"]]
            if "projected" in volume:
                self.write_secrets(volume["projected"], target)
            else:
                self.mount_claim(volume["persistentVolumeClaim"]["claimName"], target)

    def write_secrets(self, projected: Any, folder: Path) -> None:
        for source in projected["sources"]:
            data = self.api.get(f"{self.namespace}/secrets/{source['secret']['name']}")["data"]
            for item in source["secret"]["items"]:
                file = folder / item["path"]
                file.write_bytes(base64.b64decode(data[item["key"]]))
                file.chmod(projected["defaultMode"])
                os.chown(file, 0, self.security.get("fsGroup", 0))

    def mount_claim(self, name: str, target: Path) -> None:
        """Like a storage class that waits for its first consumer, this binds the claim only now."""
        path = f"{self.namespace}/persistentvolumeclaims/{name}"
        volume = volume_of(self.api.get(path))
        volume.mkdir(parents=True, exist_ok=True)
        self.api.request("PATCH", f"{path}/status", {"status": {"phase": "Bound"}})
        if "fsGroup" in self.security:
            os.chown(volume, 0, self.security["fsGroup"])
            volume.chmod(0o2775)
        run("mount", "--bind", volume, target)

    def make_network(self) -> None:
        run("ip", "netns", "add", self.id)
        link = f"link add {self.id} up master {BRIDGE} type veth peer name eth0 netns {self.id}"
        run("ip", *link.split())
        setup = f"link set lo up\nlink set eth0 up\naddress add {self.ip}/16 dev eth0\n"
        run("ip", "-netns", self.id, "-batch", "-", stdin=setup)
        domain = f"{self.pod['metadata']['namespace']}.svc.cluster.local"
        (self.root / "etc/resolv.conf").write_text(
            f"nameserver {GATEWAY}\nsearch {domain} svc.cluster.local cluster.local\n"
            "options ndots:5\n"
        )
        hosts = "127.0.0.1 localhost\n"
        if subdomain := self.pod["spec"].get("subdomain"):
            host = self.pod["spec"]["hostname"]
            hosts += f"{self.ip} {host}.{subdomain}.{domain} {host}\n"
        (self.root / "etc/hosts").write_text(hosts)

    def disconnect(self) -> None:
        run("ip", "link", "delete", self.id)

    def command(self, *words: str) -> list[str]:
        """A command line that runs `words` in the container."""
        user = f"{self.security['runAsUser']}:{self.security['runAsGroup']}"
        return [
            *["nsenter", f"--net=/run/netns/{self.id}"],
            *["chroot", f"--userspec={user}"],
            *[f"--groups={self.security.get('fsGroup', '')}", str(self.root)],
            *["/usr/bin/env", "-i", *(f"{name}={value}" for name, value in self.env.items())],
            *words,
        ]

    def start(self) -> subprocess.Popen[bytes]:
        words = map(self.expand, self.spec["command"] + self.spec.get("args", []))
        with self.log.open("w") as log:
            return subprocess.Popen(
                self.command(*words), stdout=log, stderr=log, start_new_session=True
            )

    def passes(self, name: str) -> bool:
        """Runs a probe, such as `readinessProbe`. A probe that the spec lacks passes."""
        probe = self.spec.get(name)
        try:
            if probe and "exec" in probe:
                run(*self.command(*probe["exec"]["command"]))
            elif probe:
                return 200 <= self.http_status(probe["httpGet"]) < 400
        except (CommandError, OSError, http.client.HTTPException):
            return False
        return True

    def http_status(self, get: Any) -> int:
        port = next(it["containerPort"] for it in self.spec["ports"] if it["name"] == get["port"])
        connection = http.client.HTTPConnection(self.ip, port)
        if get["scheme"] == "HTTPS":
            # Kubernetes does not verify a pod's certificate.
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(self.ip, port, context=tls)
        try:
            connection.request("GET", get["path"])
            return connection.getresponse().status
        finally:
            connection.close()
