"""Plain-text tables."""

from collections.abc import Sequence


def print_table(heads: Sequence[str], rows: Sequence[Sequence[object]], text_columns: int = 1) -> None:
    """The first `text_columns` are aligned left, and the rest right."""
    lines = [[str(cell) for cell in line] for line in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (f"{cell:{'<' if i < text_columns else '>'}{widths[i]}}" for i, cell in enumerate(line))
        print("  ".join(cells).rstrip())


def size(count: float) -> str:
    power = next((power for power in (3, 2) if count >= 1024**power), 1)
    return f"{count / 1024**power:.{2 if power == 3 else 1}f} {' KMG'[power]}iB"
