"""Quantises one layer of a checkpoint, and measures what that does to its output."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.load import load_layer
from paddle_moe_ops.checkpoint.projections import packed_name
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from paddle_moe_ops.nn import MoE
from paddle_moe_ops.nn.encoding import EncodingOptions
from paddle_moe_ops.nn.quantizing import SHARED, adopt_quantized, quantize_experts

PROBE_TOKENS = 128


@paddle.no_grad()
def encode_layer(
    stored: StoredLayer, formats: Mapping[str, str], options: EncodingOptions, inputs: np.ndarray | None
) -> tuple[dict[str, np.ndarray], float]:
    """The packed tensors of the weights that `formats` names, and the relative error of the experts' output.

    The shared expert's output counts only if it is converted.
    """
    layer = load_layer(MoE, stored)
    if not any(name.startswith(SHARED) for name in formats):
        layer.shared = None
    try:
        quantized = quantize_experts(layer, formats, inputs, options)
    except ValueError as error:
        file = stored.projections["w1"].entries[0].file
        raise CheckpointError(file.path, f"cannot quantise layer {stored.number}: {error}") from error
    tensors: dict[str, np.ndarray] = {}
    for name in formats:
        packed = quantized[name].to(paddle.CPUPlace()).to_packed()
        if name == "w2":
            packed["smooth_scale"] = quantized.get("smooth_scale")
        tensors |= _by_expert(packed, stored.packed_stem(name))
    return tensors, _output_error(layer, quantized, _probe(layer, inputs, stored.dtype))


def _by_expert(packed: Mapping[str, Any], stem: str) -> dict[str, np.ndarray]:
    return {
        packed_name(stem, expert, name): values
        for name, tensor in packed.items()
        if isinstance(tensor, paddle.Tensor)
        for expert, values in enumerate(host.as_array(tensor))
    }


def _probe(layer: MoE, states: np.ndarray | None, dtype: str) -> paddle.Tensor:
    """Tokens from all over the calibration states, or else random ones."""
    if states is None:
        states = np.random.default_rng(0).standard_normal((PROBE_TOKENS, layer.hidden_size), np.float32)
    rows = np.unique(np.linspace(0, len(states) - 1, PROBE_TOKENS + 2).astype(int)[1:-1])
    return host.as_tensor(states[rows].astype(host.numpy_type(dtype)), paddle.get_device())


def _output_error(layer: MoE, quantized: Mapping[str, Any], x: paddle.Tensor) -> float:
    original = layer(x)
    adopt_quantized(layer, quantized)
    changed = layer(x)
    original, changed = (host.as_array(y).astype(np.float64) for y in (original, changed))
    return float(np.linalg.norm(changed - original) / (np.linalg.norm(original) or 1))
