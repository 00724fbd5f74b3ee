"""Encodes wint4, wint8, w8a8 and fp8: a scale from the largest magnitude, and then the nearest levels."""

import numpy as np

from paddle_moe_ops.quant import paddle_order
from paddle_moe_ops.quant.formats import GROUP_ROWS, ScaledFormat, WeightOnlyFormat
from paddle_moe_ops.reference.scaled import LARGEST_LEVEL

_JUST_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))  # adding 0.5 would round this very number up


def encode(
    matrix: np.ndarray, format: ScaledFormat, group_size: int | None, metric: np.ndarray | None
) -> dict[str, np.ndarray]:
    """The public arrays of [K, N] weights. `metric` is that of kernels/quantize/quantize.h."""
    groups = matrix.astype(np.float32).reshape(-1, GROUP_ROWS, matrix.shape[1])
    groups_a_scale = group_size // GROUP_ROWS if group_size else len(groups)
    largest = np.maximum.reduceat(np.abs(groups).max(axis=1), range(0, len(groups), groups_a_scale))
    scale = largest / np.float32(LARGEST_LEVEL[format.name])
    if isinstance(format, WeightOnlyFormat):  # Paddle divides by the scale that it stores
        scale = scale.astype(matrix.dtype)
    steps = scale.astype(np.float32).repeat(groups_a_scale, axis=0)

    levels = np.empty(groups.shape, format.qweight_type)
    for group, (weights, step) in enumerate(zip(groups, steps, strict=False)):
        divisor = np.where(step > 0, step, np.float32(np.inf))
        if metric is None:
            levels[group] = _nearest(weights / divisor, format)
            continue
        # GPTQ's feedback: each row aims to cancel the errors of those before it, which replace them in `groups`.
        first = group * GROUP_ROWS
        targets = weights + metric[group, :first].T @ groups.reshape(matrix.shape)[:first]
        for row in range(GROUP_ROWS):
            target = targets[row] + metric[group, first : first + row, row] @ weights[:row]
            levels[group, row] = _nearest(target / divisor, format)
            weights[row] -= levels[group, row].astype(np.float32) * step

    qweight = levels.reshape(matrix.shape)
    if isinstance(format, WeightOnlyFormat):
        qweight = paddle_order.pack_levels(qweight, format.bits)
    return {"qweight": qweight, "scale": scale if group_size else scale[0]}


def _nearest(ratios: np.ndarray, format: ScaledFormat) -> np.ndarray:
    largest = LARGEST_LEVEL[format.name]
    ratios = ratios.clip(-largest, largest)
    if isinstance(format, WeightOnlyFormat):  # Paddle rounds ties away from zero
        ratios += np.copysign(_JUST_UNDER_HALF, ratios)
    elif format.name == "w8a8":
        ratios = np.rint(ratios)
    return ratios.astype(format.qweight_type)
