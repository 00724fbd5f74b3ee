"""What fused_moe computes."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from paddle_moe_ops.reference.activations import activate
from paddle_moe_ops.reference.scaled import as_multiplied, float_tokens

Formats = tuple[str | None, str | None]
Lora = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float]  # a1, b1, a2, b2 and their scale


def adapter_updates(lora: Lora, expert: int) -> tuple[np.ndarray, np.ndarray]:
    """What stands to be added to the expert's w1 and w2."""
    a1, b1, a2, b2 = (factor[expert].astype(np.float64) for factor in lora[:4])
    return lora[4] * a1 @ b1, lora[4] * a2 @ b2


def fused_moe(
    x: np.ndarray,
    w1: np.ndarray,
    w2: np.ndarray,
    topk_weights: np.ndarray,
    topk_ids: np.ndarray,
    *,
    activation: Any = "silu",
    b1: np.ndarray | None = None,
    b2: np.ndarray | None = None,
    formats: Formats = (None, None),
    x_scale: np.ndarray | None = None,
    smooth_scale: np.ndarray | None = None,
    out_dtype: DTypeLike | None = None,
    lora: Lora | None = None,
) -> np.ndarray:
    """Return float64. Weights are widened one expert at a time, and only where a token chose it.

    w1 and w2 are dequantised. `formats` names what they were, since w8a8 and fp8 quantise their inputs too; the
    adapters take those inputs as they were.
    """
    tokens = float_tokens(x, x_scale, formats[0])
    ids = topk_ids.reshape(-1, topk_ids.shape[-1])
    weights = topk_weights.reshape(ids.shape).astype(np.float64)
    y = np.zeros_like(tokens)
    for expert in np.unique(ids[(ids >= 0) & (ids < len(w1))]):
        rows = np.flatnonzero((ids == expert).any(-1))
        u = tokens[rows] @ w1[expert].astype(np.float64)
        if b1 is not None:
            u += b1[expert].astype(np.float64)
        if lora is not None:
            update1, update2 = adapter_updates(lora, expert)
            u += x.reshape(tokens.shape)[rows].astype(np.float64) @ update1
        activated = activate(u, activation, gated=w1.shape[2] != w2.shape[1])
        factors = None if smooth_scale is None else smooth_scale[expert]
        result = as_multiplied(activated, formats[1], out_dtype or x.dtype, factors) @ w2[expert].astype(np.float64)
        if b2 is not None:
            result += b2[expert].astype(np.float64)
        if lora is not None:
            result += activated @ update2
        y[rows] += np.where(ids[rows] == expert, weights[rows], 0).sum(-1, keepdims=True) * result
    return y.reshape(x.shape)
