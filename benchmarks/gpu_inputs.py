"""Random layers and batches on the GPU, and the float32 result that every implementation is checked against."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np
import paddle
import torch

import paddle_moe_ops as pmo
from benchmarks.gpu_tools import DEVICE, to_paddle, to_torch
from benchmarks.shapes import Shape
from paddle_moe_ops.formats import FORMATS

DISTINCT_QUANTIZED_EXPERTS = 2  # repeated through the layer: making each on the host would take minutes
TRELLISES = tuple(name for name, format in FORMATS.items() if format.encoder == "trellis")
LEVEL_RMS = {"wint2": 160, "wint2.5": 11000, "wint2.75": 41, "wint4": 4.6, "wint8": 74, "w8a8": 74, "fp8": 50}
LEVEL_RMS |= dict.fromkeys(TRELLISES, 1400)
CODE_RANGES = {"code_scale": (64, 124), "code_zp": (0, 1000)}
# These are quantised from normal weights, with these options. The others are random bytes.
ENCODED: dict[str, dict[str, Any]] = {
    "wint4 by 32": {"group_size": 32},
    "wint4 zero points": {"group_size": 64, "zero_point": True},
    **{name: {} for name in ("mxfp4", "nvfp4", "fp8_block")},
}


@dataclass
class Weight:
    """An [E, K, N] weight. `stored` is its bfloat16 values or its quantised bytes."""

    format: str
    shape: tuple[int, int, int]
    stored: torch.Tensor
    matrix: Callable[[int], torch.Tensor]

    def copy_for_paddle(self) -> paddle.Tensor | pmo.QuantizedWeight:
        data = to_paddle(self.stored.clone())
        return data if self.format == "bf16" else pmo.QuantizedWeight(self.format, self.shape, data)

    def adapted(self, a: torch.Tensor, b: torch.Tensor) -> "Weight":
        """For the expected result: its matrices have low-rank factors added."""
        return replace(self, matrix=lambda expert: self.matrix(expert) + a[expert] @ b[expert])


def random_matrix(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """[..., K, N], which keeps the size of what it multiplies."""
    return torch.randn(shape, device=DEVICE, dtype=dtype).mul_(shape[-2] ** -0.5)


def _plain_weight(shape: tuple[int, int, int]) -> Weight:
    values = random_matrix(*shape)
    return Weight("bf16", shape, values, lambda expert: values[expert].float())


def _random_packed(name: str, shape: tuple[int, int, int]) -> dict[str, np.ndarray]:
    """ "wint2" has integer codes, as our encoder makes, and "wint2 float" arbitrary ones. "grouped" is by 64 rows."""
    format, rng = FORMATS[name.split()[0]], np.random.default_rng(0)
    shapes = format.packed_shapes(shape)
    if name.endswith("grouped"):
        shapes["scale"] = (shape[0], shape[1] // 64, shape[2])
    packed = {}
    for key, size in shapes.items():
        if key in ("qweight", "local_scale"):
            dtype = np.dtype(format.qweight_type if key == "qweight" else "uint8")
            data = np.frombuffer(rng.bytes(math.prod(size) * dtype.itemsize), np.uint8)
            packed[key] = (data & 0xF7 if name == "fp8" else data).view(dtype).reshape(size)  # fp8's 0x7F is NaN
        elif key in CODE_RANGES:
            values = rng.uniform(*CODE_RANGES[key], size).astype(np.float32)
            packed[key] = values if name.endswith("float") else values.round()
        else:
            scales = rng.uniform(0.5, 1.5, size) / LEVEL_RMS[format.name] / math.sqrt(shape[1])
            packed[key] = scales.astype(ml_dtypes.bfloat16 if name.endswith("grouped") else np.float32)
    return packed


def _quantized_weight(name: str, shape: tuple[int, int, int]) -> Weight:
    format, few_shape = FORMATS[name.split()[0]], (DISTINCT_QUANTIZED_EXPERTS, *shape[1:])
    if name in ENCODED:
        few = pmo.quantize(to_paddle(random_matrix(*few_shape)), format.name, **ENCODED[name])
    else:
        few = pmo.QuantizedWeight.from_packed(format.name, k_order="natural", **_random_packed(name, few_shape))
    matrices, stored = to_torch(few.dequantize()), to_torch(few.data)
    stored = stored[torch.arange(shape[0], device=DEVICE) % len(stored)]
    return Weight(format.name, shape, stored, lambda expert: matrices[expert % len(matrices)])


def random_weights(shape: Shape, format: str) -> tuple[Weight, Weight]:
    first = (shape.experts, shape.hidden, 2 * shape.intermediate)
    second = (shape.experts, shape.intermediate, shape.hidden)
    if format == "bf16":
        return _plain_weight(first), _plain_weight(second)
    return _quantized_weight(format, first), _quantized_weight(format, second)


layer_weights = lru_cache(maxsize=1)(random_weights)


def make_layer(shape: Shape, weights: Sequence[Weight], rest: dict[str, torch.Tensor], **options: Any) -> pmo.nn.MoE:
    """On copies of w1 and w2, and of the other tensors of its state_dict."""
    state = {name: to_paddle(tensor.clone()) for name, tensor in rest.items()}
    state |= {name: weight.copy_for_paddle() for name, weight in zip(("w1", "w2"), weights, strict=True)}
    return pmo.nn.MoE.from_weights(state, *shape[1:], dtype="bfloat16", **options)


@dataclass
class Batch:
    x: torch.Tensor
    logits: torch.Tensor
    top_k: int

    @classmethod
    def random(cls, shape: Shape, tokens: int, skewed: bool = False) -> "Batch":
        """Even routing, or with a quarter of the experts getting 80% of the pairs."""
        x = torch.randn(tokens, shape.hidden, device=DEVICE, dtype=torch.bfloat16)
        logits = torch.randn(tokens, shape.experts, device=DEVICE)
        if skewed:
            favoured = (torch.arange(shape.experts, device=DEVICE) % 4 == 0).float()
            lifts = torch.linspace(0, 4, 81).tolist()
            lift = next(c for c in lifts if favoured[(logits + c * favoured).topk(shape.top_k).indices].mean() >= 0.8)
            logits += lift * favoured
        return cls(x, logits, shape.top_k)

    def route(self) -> tuple[torch.Tensor, torch.Tensor]:
        chosen, ids = self.logits.topk(self.top_k)
        return chosen.softmax(-1), ids


def gated(preactivation: torch.Tensor) -> torch.Tensor:
    gate, up = preactivation.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def _as_multiplied(rows: torch.Tensor, w: Weight) -> torch.Tensor:
    """The rows as a product with w sees them: w8a8 and fp8 quantise them."""
    if w.format not in ("w8a8", "fp8"):
        return rows
    rows = rows.bfloat16().float()
    scale = rows.abs().amax(-1, keepdim=True) / torch.tensor(448 if w.format == "fp8" else 127, device=DEVICE)
    return ((rows / scale).to(torch.float8_e4m3fn).float() if w.format == "fp8" else (rows / scale).round()) * scale


def expected_result(batch: Batch, w1: Weight, w2: Weight) -> torch.Tensor:
    return expected_sum(batch.x, *batch.route(), w1, w2)


def expected_sum(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, w1: Weight, w2: Weight) -> torch.Tensor:
    x = _as_multiplied(x.float(), w1)
    y = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        token, slot = (ids == expert).nonzero(as_tuple=True)
        hidden = _as_multiplied(gated(x[token] @ w1.matrix(expert)), w2)
        y.index_add_(0, token, hidden @ w2.matrix(expert) * weights[token, slot, None])
    return y
