"""Stands in for the scheduler and the kubelet: runs each pod, probes it and reports its status.

It is stricter than a kubelet. A node that exits or fails its liveness probe is not restarted, but
fails the test.
"""

import os
import signal
import subprocess
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.error import HTTPError

from commands import TIMEOUT_SECONDS
from container import Container
from control_plane import ControlPlane

POLL_SECONDS = 0.25
MACHINE = "machine"


class PodError(Exception):
    """A pod could not start, or its container failed."""


class Kubelet:
    def __init__(self, api: ControlPlane) -> None:
        self.api = api
        # The API server's pods, by their uid.
        self.pods: dict[str, Any] = {}
        # These two are by namespace.
        self.containers: dict[str, list[Container]] = defaultdict(list)
        self.problems: dict[str, list[str]] = defaultdict(list)
        # A pod starts only once the previous pod of its name has ended.
        self.locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        api.request("POST", "/api/v1/nodes", {"metadata": {"name": MACHINE}})
        threading.Thread(target=self.watch, daemon=True).start()

    def wait(self, namespace: str, what: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self.problems[namespace] and not condition():
            assert time.monotonic() < deadline, f"gave up waiting for {what}"
            time.sleep(POLL_SECONDS)
        if self.problems[namespace]:
            raise PodError("\n".join(self.problems[namespace]))

    def watch(self) -> None:
        while True:
            known = self.pods
            self.pods = {it["metadata"]["uid"]: it for it in self.api.get("/api/v1/pods")["items"]}
            for uid in self.pods.keys() - known.keys():
                threading.Thread(target=self.manage, args=[self.pods[uid]], daemon=True).start()
            time.sleep(POLL_SECONDS)

    def manage(self, pod: Any) -> None:
        namespace, name, uid = (pod["metadata"][it] for it in ["namespace", "name", "uid"])
        path = f"/api/v1/namespaces/{namespace}/pods/{name}"
        try:
            with self.locks[path]:
                binding = {"metadata": {"name": name, "uid": uid}, "target": {"name": MACHINE}}
                self.call("POST", f"{path}/binding", binding)
                self.run(pod, path)
                while uid in self.pods and not self.is_terminating(uid):
                    time.sleep(POLL_SECONDS)
                self.call("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}})
        except Exception:
            self.problems[namespace].append(f"{name}: {traceback.format_exc()}")

    def run(self, pod: Any, path: str) -> None:
        uid = pod["metadata"]["uid"]
        container = Container(self.api, pod)
        self.containers[pod["metadata"]["namespace"]].append(container)

        def report(phase: str, ready: bool) -> None:
            status = {
                "phase": phase,
                "podIP": container.ip,
                "podIPs": [{"ip": container.ip}],
                "conditions": [{"type": "Ready", "status": str(ready)}],
            }
            self.call("PATCH", f"{path}/status", {"metadata": {"uid": uid}, "status": status})

        process = container.start()
        try:
            started, was_ready = False, None
            while uid in self.pods and not self.is_terminating(uid) and process.poll() is None:
                if started and not container.passes("livenessProbe") and process.poll() is None:
                    raise PodError("its liveness probe failed")
                started = started or container.passes("startupProbe")
                ready = started and container.passes("readinessProbe")
                if ready != was_ready:
                    report("Running", was_ready := ready)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(2 if ready else POLL_SECONDS)
            if process.poll() is not None and pod["spec"]["restartPolicy"] == "Always":
                raise PodError(f"it exited: {container.log.read_text()}")
            # A pod that was deleted by force gets no warning.
            if process.poll() is None and uid in self.pods:
                pre_stop = container.spec.get("lifecycle", {}).get("preStop")
                time.sleep(pre_stop["sleep"]["seconds"] if pre_stop else 0)
                process.terminate()
                process.wait(pod["spec"]["terminationGracePeriodSeconds"])
        finally:
            container.disconnect()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        report("Succeeded" if process.wait() == 0 else "Failed", False)

    def is_terminating(self, uid: str) -> bool:
        return "deletionTimestamp" in self.pods.get(uid, {}).get("metadata", {})

    def call(self, method: str, path: str, body: object) -> None:
        """A request about a pod that may have been deleted or replaced meanwhile."""
        try:
            self.api.request(method, path, body)
        except HTTPError as error:
            if error.code not in [404, 409] and b"metadata.uid" not in error.read():
                raise
