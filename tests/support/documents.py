"""Finds the code in README.md and docs/."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return _BLOCK.sub("", text(page))


def code(page, language):
    """A page's blocks as one program, in which each line has the number that it has on the page."""
    whole, program = text(page), ""
    for block in _BLOCK.finditer(whole):
        if block[1] == language:
            program += "\n" * (whole.count("\n", 0, block.start(2)) - program.count("\n")) + block[2]
    return program


def run_python(page, **names):
    """The variables that the page's examples leave."""
    exec(compile(code(page, "python"), ROOT / page, "exec"), names)
    return names


def commands(page):
    """The words of each command in a page's shell blocks, without leading settings."""
    lines = (shlex.split(line, comments=True) for line in code(page, "sh").replace("\\\n", " ").splitlines())
    return [[word for word in words if not re.match(r"[A-Z_]+=", word)] for words in lines if words]
