"""Reads a user's text."""

from pathlib import Path


def read_text(path: Path) -> str:
    """Line ends become \\n, and a byte-order mark is dropped."""
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}: is not UTF-8 text, on line {line}; if it is text, save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path}: is not UTF-8 text, as it holds NUL bytes; if it is text, save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path}: is empty")
    return text
