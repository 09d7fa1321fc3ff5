"""Reads the repository's Markdown pages: their code blocks, links and headings."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).resolve().parents[2]
# Lines that the server writes, which start like commands.
NOT_COMMANDS = re.compile(r"keylane (is listening|data format|backup format) ")


class Page:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text())

    def links(self) -> Iterator[str]:
        """The targets of all links and images that stay within the repository."""
        for token in self._inline_tokens():
            target = str(token.attrGet("href") or token.attrGet("src") or "")
            if target and "://" not in target:
                yield target

    def anchors(self) -> set[str]:
        """The anchors that GitHub gives the headings."""
        headings = (
            text.content.lower()
            for opening, text in zip(self.tokens, self.tokens[1:], strict=False)
            if opening.type == "heading_open"
        )
        return {re.sub(r"[^\w\- ]", "", heading).replace(" ", "-") for heading in headings}

    def keylane_commands(self) -> Iterator[list[str]]:
        """The arguments of each `keylane` command in the text and in `sh` blocks."""
        for token in self._inline_tokens():
            if token.type == "code_inline" and not NOT_COMMANDS.match(token.content):
                # Square brackets mark optional arguments.
                yield from _keylane_commands(re.sub(r"[\[\]]", "", token.content))
        for token in self.tokens:
            if token.type == "fence" and token.info == "sh":
                for line in token.content.replace("\\\n", " ").splitlines():
                    yield from _keylane_commands(line)

    def _inline_tokens(self) -> Iterator[Token]:
        for token in self.tokens:
            yield from token.children or []


def _keylane_commands(line: str) -> Iterator[list[str]]:
    # A command starts a line or follows a shell operator, and ends at the next operator or comment.
    for arguments in re.findall(r"(?:^|[|;(&] ?)keylane ([^|;&<>)#]+)", line):
        words = shlex.split(arguments)
        yield words[: words.index("--")] if "--" in words else words
