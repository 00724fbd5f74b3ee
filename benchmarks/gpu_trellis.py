"""The trellis formats in gpu_layer's way, each beside what it is held to: wint2, or bfloat16 for a large batch."""

from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.gpu_inputs import TRELLISES, layer_weights
from benchmarks.gpu_layer import LARGE, measure
from benchmarks.shapes import ERNIE_21B


def run() -> Iterator[dict[str, Any]]:
    times = {}
    for format in ("bf16", "wint2", "wint4", *TRELLISES):
        for tokens in (1, 16, 128, LARGE):
            layer_weights(ERNIE_21B, format)  # first, so that every format draws the same routing
            torch.manual_seed(tokens)
            row, base = measure(ERNIE_21B, format, tokens, with_peers=False), "bf16" if tokens == LARGE else "wint2"
            times[format, tokens] = row["us"]
            yield row | ({f"times {base}": row["us"] / times[base, tokens]} if format in TRELLISES else {})
