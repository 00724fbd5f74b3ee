"""Humming's products on quantised weights. It is an optional install."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from benchmarks.gpu_inputs import Batch, random_matrix
from benchmarks.gpu_tools import checked, torch_graph_us
from benchmarks.shapes import Shape

# Humming's weights beside each of ours. Its rows stay in 16 bits.
CONFIGS: dict[str, dict[str, Any]] = {
    "int2": {"dtype": "uint2", "group_size": 64},
    "int4": {"dtype": "uint4", "group_size": 64},
    "int4 by 32": {"dtype": "uint4", "group_size": 32},
    "int4 zero points": {"dtype": "uint4", "group_size": 64, "has_zero_point": True},
    "int8": {"dtype": "uint8", "group_size": 0},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "fp8_block": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
}
BESIDE = {
    **{"wint2": "int2", "wint4 grouped": "int4", "wint4 by 32": "int4 by 32", "wint4 zero points": "int4 zero points"},
    **dict.fromkeys(("wint8", "w8a8", "fp8"), "int8"),
    **{name: name for name in ("mxfp4", "nvfp4", "fp8_block")},
}


@lru_cache(maxsize=2)
def _layer(experts: int, rows: int, columns: int, config: str) -> tuple[Any, torch.Tensor]:
    """A layer whose experts all hold one matrix, and that matrix."""
    from humming.layer import HummingLayer

    padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}  # which only gpt-oss needs
    layer = HummingLayer(
        columns, rows, dict(CONFIGS[config]), num_experts=experts, torch_dtype=torch.bfloat16, **padding
    )
    schema = layer.cuda().weight_schema
    tensors = schema.quant_tensor(random_matrix(rows, columns).T.contiguous(), schema, torch.bfloat16)
    for name, tensor in tensors.items():
        getattr(layer, name).view(experts, -1).view(torch.uint8).copy_(tensor.flatten().view(torch.uint8))
    layer.transform()
    return layer, schema.dequant_tensors(tensors).float().T


def _product(layer: Any, state: dict[str, torch.Tensor], rows: torch.Tensor, ids: torch.Tensor) -> Callable[[], Any]:
    from humming.forward import humming_forward
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(layer.humming_config, shape_m=ids.numel(), gemm_type="indexed")
    *_, sorted_ids, expert_ids, padded = generate_moe_tensors(
        ids, layer.num_experts, "indexed", tuning["block_shape"][0]
    )
    return partial(
        humming_forward, layer.humming_config, rows, **state, sorted_ids=sorted_ids, expert_ids=expert_ids,
        num_tokens_padded=padded, locks=layer.locks, top_k=ids.numel() // len(rows),
        compute_config=json.dumps({"gemm_type": "indexed"}), tuning_config=json.dumps(tuning),
    )  # fmt: skip


def humming_us(shape: Shape, config: str, batches: Sequence[Batch], copies: int) -> float:
    """The two bare products: no routing, sort, activation or sum."""
    sizes = [(shape.hidden, 2 * shape.intermediate), (shape.intermediate, shape.hidden)]
    layers = [_layer(shape.experts, *size, config) for size in sizes]
    states = [[{name: p.clone() for name, p in layer.named_parameters()} for layer, _ in layers] for _ in range(copies)]
    products = []
    for number, batch in enumerate(batches):
        ids = batch.route()[1]
        hidden = torch.randn(ids.numel(), shape.intermediate, device="cuda", dtype=torch.bfloat16)
        for (layer, matrix), state, rows in zip(layers, states[number % copies], (batch.x, hidden), strict=True):
            products.append(_product(layer, state, rows, ids))
            if number == 0:
                expected = (rows.float() @ matrix).repeat_interleave(ids.numel() // len(rows), 0)
                checked("Humming", products[-1]().reshape(expected.shape), expected)
    return 2 * torch_graph_us(products)
