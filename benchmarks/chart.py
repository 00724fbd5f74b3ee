"""Draws the README's chart from the JSON that `python -m benchmarks` wrote on a GPU."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

ERNIE_CASES = {
    "wint2, 1": "2-bit, 1 token",
    "wint2, 16": "2-bit, 16 tokens",
    "wint2, 128": "2-bit, 128 tokens",
    "bf16, 1": "bfloat16, 1 token",
    "bf16, 128": "bfloat16, 128 tokens",
    "bf16, 8192, with router": "bfloat16, 8192 tokens, with router",
    "bf16, 8192, with router and backward": "the same, with backward",
    "wint2, 1, whole block": "whole block, 2-bit, 1 token",
    "bf16, 1, whole block": "whole block, bfloat16, 1 token",
    "bf16, 128, whole block": "whole block, bfloat16, 128 tokens",
}
LOST_CASES = {
    "gpt-oss, wint4 by 32, 128": "gpt-oss, 4-bit, 128 tokens",
    "DeepSeek-V3, fp8_block, 1": "DeepSeek-V3, block fp8, 1 token",
    "128 of 4096 x 512, bf16, 32768, with router and backward": "narrow experts, 32768 tokens, training",
}
CASES = {f"ERNIE-21B, {case}": label for case, label in ERNIE_CASES.items()} | LOST_CASES
SUITES = ("gpu_layer", "gpu_block", "gpu_sonic", "gpu_formats")
PEERS = {
    "grouped_mm": "torch._grouped_mm",
    **dict.fromkeys(("Humming int2", "Humming int4 by 32", "Humming fp8_block"), "Humming, GEMMs only"),
}
SERIES = {"paddle_moe_ops": "#1f5fbf", "fastest peer run": "#e08a1e", "limit (one read, or cuBLAS)": "#b4b8bf"}
BAR = 0.27


def draw(*reports: dict[str, Any]) -> Figure:
    """Each row names its card, since peers that need different environments have separate reports."""
    every = [row | {"card": re.sub(r"NVIDIA | \d+GB.*", "", each["gpu"])} for each in reports for row in each["rows"]]
    # gpu_formats repeats some of gpu_layer's cases, without their peers.
    rows = {row["case"]: row for suite in SUITES[::-1] for row in every if row["suite"] == suite}
    if missing := [case for case in CASES if case not in rows]:
        raise ValueError(f"the report has no row '{missing[0]}'; run the suites {', '.join(SUITES)}")
    figure = Figure(figsize=(9.5, 8.5), layout="constrained")
    axes, longest = figure.subplots(), 1.0
    for place, case in enumerate(CASES):
        row = rows[case]
        peers = row.get("peers") or {"no peer was run": 0}
        peer = min(peers, key=peers.get)
        times, notes = (row["us"], peers[peer], row["limit_us"]), ("", PEERS.get(peer, peer), "")
        for offset, (us, note, (name, colour)) in enumerate(zip(times, notes, SERIES.items(), strict=True)):
            bar = axes.barh(place + (offset - 1) * BAR, us / row["us"], BAR, color=colour, label="_" * place + name)
            axes.bar_label(bar, [f"{us:.{1 if us < 100 else 0}f} µs  {note}" if us else note], padding=3, fontsize=8)
            longest = max(longest, us / row["us"])
    axes.set_yticks(range(len(CASES)), [f"{label} ({rows[case]['card']})" for case, label in CASES.items()])
    axes.set(xlim=(0, longest + 0.75), ylim=(len(CASES) - 0.45, -0.55), xlabel="time, as a multiple of ours")
    axes.set_title("One ERNIE-21B layer, then three cases that we lose", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(SERIES), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("--json", type=Path, nargs="+", default=[Path("build/benchmarks.json")], help="the reports")
    parser.add_argument("--into", type=Path, default=Path("docs/speed.png"), help="default: %(default)s")
    options = parser.parse_args()
    try:
        draw(*(json.loads(path.read_text()) for path in options.json)).savefig(options.into, dpi=110)
    except (OSError, ValueError) as error:
        parser.error(f"{', '.join(map(str, options.json))}: {error}")


if __name__ == "__main__":
    main()
