"""What the chart renders and refuses, before any pod runs."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import pytest
from commands import CommandError, run
from release import CHART, REQUIRED, ROOT, Release

EVERY_OPTION = (
    "image.tag=20260101,image.pullSecrets={registry},replicas=5,antiAffinity=preferred,"
    "settings.max-calls=1000000,storage.className=fast,service.type=NodePort,"
    "service.annotations.a=b,nodeSelector.disk=ssd,tolerations[0].operator=Exists,"
    "priorityClassName=high,podAnnotations.a=b,podLabels.a=b,serviceMonitor.enabled=true,"
    "serviceMonitor.labels.a=b,backup.storage.existingClaim=old,listenHost=[::]"
)


def test_api_server_accepts_every_option(release: Release) -> None:
    for values in ["replicas=3", EVERY_OPTION, "restoreFrom=latest"]:
        release.validate(values)


def test_token_that_prometheus_cannot_send_is_refused(release: Release) -> None:
    path = f"/api/v1/namespaces/{release.namespace}/secrets/keylane-tokens"
    release.api.request("PATCH", path, {"stringData": {"metrics.token": "token\n"}})
    with pytest.raises(CommandError, match="remove the line break"):
        release.deploy("serviceMonitor.enabled=true")


def test_missing_values_are_all_named() -> None:
    with pytest.raises(
        CommandError, match=r"(?s)image\.repository.*tls\.secretName.*tokens\.secretName"
    ):
        run("helm", "template", "keylane", CHART)


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ("settings.insecure=true", "remove settings.insecure"),
        ("podSecurityContext.runAsUser=0", "runAsUser'"),
        ("replicas=2", "replicas'"),
        ("backup.keep=0", "keep'"),
        ("backup.kep=3", "'kep' not allowed"),
    ],
)
def test_unsafe_or_misspelled_value_is_refused(values: str, error: str) -> None:
    with pytest.raises(CommandError, match=error):
        run("helm", "template", "keylane", CHART, "--set", f"{REQUIRED},{values}")


def test_manual_lists_every_value() -> None:
    def names(schema: Any, prefix: str) -> set[str]:
        if schema.get("additionalProperties") is not False:
            return {prefix.rstrip(".")}
        fields = schema["properties"].items()
        return {name for field, inner in fields for name in names(inner, f"{prefix}{field}.")}

    table = (ROOT / "docs/helm.md").read_text().partition("## Values")[2]
    listed = re.findall(r"`(.*?)`", "".join(re.findall(r"(?m)^\|.*?\|", table)))
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(listed) == names(schema, "") - {"global"}


def test_chart_has_the_version_of_the_server() -> None:
    version = re.findall(r'(?m)^version = (".*")', (ROOT / "Cargo.toml").read_text())[0]
    assert f"appVersion: {version}" in (CHART / "Chart.yaml").read_text()


def test_planted_mistakes_are_reported(release: Release, tmp_path: Path) -> None:
    chart = Path(shutil.copytree(CHART, tmp_path / "chart"))
    original = (CHART / "templates/_pods.tpl").read_text()
    for right, wrong, error in [
        ("enableServiceLinks", "enableServiceLink", "unknown field"),
        ("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true", "PodSecurity"),
    ]:
        (chart / "templates/_pods.tpl").write_text(original.replace(right, wrong))
        with pytest.raises(CommandError, match=error):
            release.validate("replicas=3", chart)
