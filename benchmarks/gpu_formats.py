"""The trellis and published formats in gpu_layer's way, each as a multiple of the time of the format nearest to it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from benchmarks.gpu_inputs import ENCODED, TRELLISES, layer_weights
from benchmarks.gpu_layer import LARGE, measure
from benchmarks.gpu_tools import release_memory
from benchmarks.shapes import DEEPSEEK_V3, ERNIE_21B, GPT_OSS, Shape

TOKENS = (1, 16, 128, LARGE)
# What each format is compared with: in a small batch, and in a large one.
PUBLISHED = dict.fromkeys(ENCODED, ("wint4 grouped", "bf16")) | {"fp8_block": ("fp8", "fp8")}
OURS = dict.fromkeys(TRELLISES, ("wint2", "bf16"))


def compare(shape: Shape, bases: Mapping[str, tuple[str, str]]) -> Iterator[dict[str, Any]]:
    base_of = {(format, tokens): pair[tokens == TOKENS[-1]] for format, pair in bases.items() for tokens in TOKENS}
    times = {}
    for format, tokens in [*sorted({(base, tokens) for (_, tokens), base in base_of.items()}), *base_of]:
        layer_weights(shape, format)  # first, so that every format draws the same routing
        release_memory()
        torch.manual_seed(tokens)
        row, base = measure(shape, format, tokens, with_peers=format in bases), base_of.get((format, tokens))
        times[format, tokens] = row["us"]
        yield row | ({f"times {base}": row["us"] / times[base, tokens]} if base else {})


def run() -> Iterator[dict[str, Any]]:
    yield from compare(ERNIE_21B, PUBLISHED | OURS)
    yield from compare(GPT_OSS, PUBLISHED)
    yield from compare(DEEPSEEK_V3, PUBLISHED)
