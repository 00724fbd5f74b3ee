"""Other libraries' versions of the layer. Liger and Humming are optional installs."""

import importlib.util
import json
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from benchmarks.gpu_inputs import Batch, gated
from benchmarks.gpu_tools import checked, torch_graph_us
from benchmarks.shapes import Shape

Layer = Callable[[Batch, torch.Tensor, torch.Tensor], torch.Tensor]
# Humming's weights beside each of ours: bits, and rows to a scale (0 for a whole column). Its rows stay in 16 bits.
HUMMING_FORMATS = {"wint2": (2, 64), "wint4 grouped": (4, 64), "wint8": (8, 0), "w8a8": (8, 0), "fp8": (8, 0)}


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def grouped_mm(batch: Batch, w1: torch.Tensor, w2: torch.Tensor) -> torch.Tensor:
    weights, ids = batch.route()
    sorted_ids, order = ids.flatten().sort()
    ends = torch.searchsorted(sorted_ids, torch.arange(len(w1), device="cuda"), right=True, out_int32=True)
    rows = torch._grouped_mm(gated(torch._grouped_mm(batch.x[order // batch.top_k], w1, ends)), w2, ends)
    by_pair = torch.empty_like(rows).index_copy(0, order, rows).unflatten(0, ids.shape)
    return torch.bmm(weights.to(rows.dtype)[:, None], by_pair)[:, 0]


def liger(batch: Batch, w1: torch.Tensor, w2: torch.Tensor) -> torch.Tensor:
    """Its weights are [E, out, in]. It waits for the host once a call, so it cannot be captured."""
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    weights, ids = batch.route()
    result: torch.Tensor = LigerFusedMoEFunction.apply(batch.x, w1, w2, ids.int(), weights.to(batch.x.dtype))
    return result


def plain_layers() -> dict[str, Layer]:
    return {"grouped_mm": grouped_mm} | ({"Liger": liger} if installed("liger_kernel") else {})


@lru_cache(maxsize=2)
def _humming_layer(experts: int, rows: int, columns: int, bits: int, group: int) -> tuple[Any, torch.Tensor]:
    """A layer whose experts all hold one matrix, and that matrix."""
    from humming.layer import HummingLayer

    config = {"dtype": f"uint{bits}", "group_size": group}
    layer = HummingLayer(columns, rows, config, num_experts=experts, torch_dtype=torch.bfloat16).cuda()
    levels = torch.randint(0, 2**bits, (columns, rows), device="cuda")
    words = (levels.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits, device="cuda")).sum(-1).int()
    layer.weight.copy_(words.expand_as(layer.weight))
    layer.weight_scale.fill_(2**-6)
    layer.transform()
    return layer, (levels - 2 ** (bits - 1)).float().T * 2**-6


def _humming_product(layer: Any, weight: torch.Tensor, rows: torch.Tensor, ids: torch.Tensor) -> Callable[[], Any]:
    from humming.forward import humming_forward
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(layer.humming_config, shape_m=ids.numel(), gemm_type="indexed")
    *_, sorted_ids, expert_ids, padded = generate_moe_tensors(
        ids, layer.num_experts, "indexed", tuning["block_shape"][0]
    )
    return partial(
        humming_forward, layer.humming_config, rows, weight, layer.weight_scale, sorted_ids=sorted_ids,
        expert_ids=expert_ids, num_tokens_padded=padded, locks=layer.locks, top_k=ids.numel() // len(rows),
        compute_config=json.dumps({"gemm_type": "indexed"}), tuning_config=json.dumps(tuning),
    )  # fmt: skip


def humming_us(shape: Shape, format: str, batches: Sequence[Batch], copies: int) -> float:
    """The two bare products on plain integers: no routing, sort, activation or sum."""
    sizes = [(shape.hidden, 2 * shape.intermediate), (shape.intermediate, shape.hidden)]
    layers = [_humming_layer(shape.experts, *size, *HUMMING_FORMATS[format]) for size in sizes]
    weights = [[layer.weight.clone() for layer, _ in layers] for _ in range(copies)]
    products = []
    for number, batch in enumerate(batches):
        ids = batch.route()[1]
        hidden = torch.randn(ids.numel(), shape.intermediate, device="cuda", dtype=torch.bfloat16)
        for (layer, matrix), weight, rows in zip(layers, weights[number % copies], (batch.x, hidden), strict=True):
            products.append(_humming_product(layer, weight, rows, ids))
            if number == 0:
                expected = (rows.float() @ matrix).repeat_interleave(ids.numel() // len(rows), 0)
                checked("Humming", products[-1]().reshape(expected.shape), expected)
    return 2 * torch_graph_us(products)
