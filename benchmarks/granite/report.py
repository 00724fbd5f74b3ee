"""The table, and the chart of perplexity against bits, of the rows that `python -m benchmarks.granite` has made."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Row = dict[str, Any]
RESULTS, ORIGINAL = "results.json", "bf16"
# Our rows, and their options for `quantize`. All others but the original are llama.cpp's.
OURS = {
    "wint2-plain": "--format wint2",
    "wint2": "--format wint2 --calibrate",
    "wint4-plain": "--format wint4 --group-size 64",
    "wint4": "--format wint4 --group-size 64 --calibrate",
    **{f"bits-{bits}": f"--bits {bits}" for bits in (2.1, 2.5, 3, 4)},
}
BUDGETS, FORMATS, PEER = "paddle_moe_ops, --bits", "paddle_moe_ops, --format with --calibrate", "llama.cpp"
STYLES = {
    BUDGETS: {"color": "#1f5fbf", "marker": "o"},
    FORMATS: {"color": "#1f5fbf", "marker": "s", "markerfacecolor": "white", "linestyle": ""},
    PEER: {"color": "#e08a1e", "marker": "o"},
}
SIDES = {  # on which a point's label stands
    BUDGETS: {"xytext": (-8, 0), "ha": "right", "va": "top"},
    FORMATS: {"xytext": (0, -7), "ha": "center", "va": "top"},
    PEER: {"xytext": (5, 5)},
}


def read_results(folder: Path) -> dict[str, Row]:
    return json.loads((folder / RESULTS).read_text()) if (folder / RESULTS).exists() else {}


def _finished(results: dict[str, Row]) -> dict[str, Row]:
    """By rising bits."""
    return dict(sorted(((name, row) for name, row in results.items() if "long" in row), key=lambda x: x[1]["bits"]))


def table(results: dict[str, Row]) -> str:
    lines = [
        "| experts | bits | MiB | perplexity, long text | short text | KL, short text | conversion |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for name, row in _finished(results).items():
        cost = "{:.0f} CPU minutes, {:.0f} MiB"
        cells = [
            f"`{OURS[name]}`" if name in OURS else name if name == ORIGINAL else f"{PEER} {name}",
            f"{row['bits']:.2f}",
            f"{row['bytes'] / 2**20:.0f}",
            *(f"{row[text]['perplexity']:.2f}" for text in ("long", "short")),
            "" if name == ORIGINAL else f"{row['short']['kl_divergence']:.3f}",
            cost.format(row["cpu_seconds"] / 60, row["peak_bytes"] / 2**20) if "cpu_seconds" in row else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _series(name: str) -> str | None:
    """An uncalibrated row is in none: it would flatten the others."""
    if name not in OURS:
        return PEER
    return BUDGETS if "--bits" in OURS[name] else FORMATS if "--calibrate" in OURS[name] else None


def draw(results: dict[str, Row]) -> Figure:
    rows = _finished(results)
    if ORIGINAL not in rows:
        raise ValueError(f"there is no row {ORIGINAL}; make it with python -m benchmarks.granite")
    original = rows.pop(ORIGINAL)["long"]
    figure = Figure(figsize=(7.6, 5), layout="constrained")
    axes = figure.subplots()
    for series, style in STYLES.items():
        points = {
            name: (row["bits"], row["long"]["perplexity"]) for name, row in rows.items() if _series(name) == series
        }
        if points:
            axes.plot(*zip(*points.values(), strict=True), label=series, **style)
        for name, point in points.items():
            label = f"{'' if series == BUDGETS else name} {point[1]:.1f}".strip()
            axes.annotate(label, point, textcoords="offset points", fontsize=8, color=style["color"], **SIDES[series])
    axes.axhline(
        original["perplexity"], color="#8a8f98", linestyle="--", label=f"bfloat16: {original['perplexity']:.1f}"
    )
    axes.set(xlabel="bits for each weight of the routed experts", ylabel=f"perplexity on {original['tokens']:,} tokens")
    axes.margins(0.08)
    axes.set_title("Granite 3.1 1B-A400M with its routed experts quantised", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.granite.report", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--into", type=Path, default=Path("docs/quality.png"), help="default: %(default)s")
    options = parser.parse_args()
    try:
        results = read_results(options.folder)
        draw(results).savefig(options.into, dpi=110)
    except (OSError, ValueError) as error:
        parser.error(f"{options.folder / RESULTS}: {error}")
    print(table(results))


if __name__ == "__main__":
    main()
