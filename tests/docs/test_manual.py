"""Checks the README and the manual against the binary that `KEYLANE_BINARY` names."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import samples
from pages import ROOT, Page

BINARY = Path(os.environ["KEYLANE_BINARY"])
MANUAL = [ROOT / "README.md", ROOT / "clients/python/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
ALL_PAGES = [*MANUAL, ROOT / "ARCHITECTURE.md", ROOT / "CHANGELOG.md"]


def name(path: Path) -> str:
    return str(path.relative_to(ROOT))


def broken_links(page: Page) -> list[str]:
    broken = []
    for link in page.links():
        file, _, anchor = link.partition("#")
        target = page.path.parent / file if file else page.path
        if not target.exists() or (anchor and anchor not in Page(target).anchors()):
            broken.append(link)
    return broken


def rejected_commands(page: Page, directory: Path) -> list[str]:
    """The errors of the page's commands whose subcommand, flags or values do not parse.

    `--help` comes last, so the binary parses everything before it and then runs nothing.
    """
    errors = []
    with ExitStack() as stack:
        variables = samples.environment(BINARY, samples.reserve_port(stack))
        for arguments in page.keylane_commands():
            command = [str(BINARY), *arguments, "--help"]
            result = subprocess.run(
                command, cwd=directory, env=variables, capture_output=True, text=True
            )
            # CI checks a binary with every feature. A developer's may lack this one.
            lacks_kafka = "no Kafka source" in result.stderr and "CI" not in os.environ
            if result.returncode != 0 and not lacks_kafka:
                errors.append(f"keylane {' '.join(arguments)}: {result.stderr}")
    return errors


@pytest.mark.parametrize("path", [path for path in MANUAL if samples.steps(Page(path))], ids=name)
def test_samples_run_as_shown(path: Path, tmp_path: Path) -> None:
    samples.run(Page(path), BINARY, tmp_path)


@pytest.mark.parametrize("path", ALL_PAGES, ids=name)
def test_commands_parse(path: Path, tmp_path: Path) -> None:
    assert rejected_commands(Page(path), tmp_path) == []


@pytest.mark.parametrize("path", ALL_PAGES, ids=name)
def test_links_resolve(path: Path) -> None:
    assert broken_links(Page(path)) == []


def test_index_lists_every_page() -> None:
    index = ROOT / "docs/README.md"
    listed = {index.parent / link for link in Page(index).links()}
    assert set(ROOT.glob("docs/**/*.md")) - listed == {index}


# The remaining tests show that the checks above can fail.


def page_with(text: str, directory: Path) -> Page:
    (directory / "page.md").write_text(text)
    return Page(directory / "page.md")


@pytest.mark.parametrize(
    ("language", "block", "problem"),
    [
        ("sh", "keylane queue show missing\ntrue", "failed"),
        ("python", "import keylane\nkeylane.Client().no_such_method()", "failed"),
        ("console", "$ keylane push q --key a --data b\npushed event 2", "should print"),
        ("console", "$ echo error: none\nerror: none", "failed"),
    ],
)
def test_broken_sample_is_reported(language: str, block: str, problem: str, tmp_path: Path) -> None:
    page = page_with(f"```{language}\n{block}\n```\n", tmp_path)
    with pytest.raises(samples.SampleError, match=rf"(?s)page\.md:[12]:.*\n{problem}"):
        samples.run(page, BINARY, tmp_path)


def test_unknown_flag_and_subcommand_are_reported(tmp_path: Path) -> None:
    text = "`keylane key show q k`, `keylane key shw`\n```sh\ntrue | keylane push q --kye a\n```\n"
    assert len(rejected_commands(page_with(text, tmp_path), tmp_path)) == 2


def test_missing_file_and_anchor_are_reported(tmp_path: Path) -> None:
    page = page_with("# A `title`\n[a](#a-title) [b](#other) [c](gone.md)", tmp_path)
    assert broken_links(page) == ["#other", "gone.md"]
