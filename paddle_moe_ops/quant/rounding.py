"""Encodes wint4, wint8, w8a8 and fp8: a scale from the largest magnitude, and then the nearest levels."""

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.formats.arrays import Packed
from paddle_moe_ops.formats.scaled import ScaledFormat
from paddle_moe_ops.formats.table import GROUP_ROWS


def encode(matrix: np.ndarray, format: ScaledFormat, group_size: int | None, metric: paddle.Tensor | None) -> Packed:
    feedback = None if metric is None else host.as_array(metric)
    groups = matrix.astype(np.float32).reshape(-1, GROUP_ROWS, matrix.shape[1])
    groups_a_scale = group_size // GROUP_ROWS if group_size else len(groups)
    largest = np.maximum.reduceat(np.abs(groups).max(axis=1), range(0, len(groups), groups_a_scale))
    scale = (largest / np.float32(format.largest_level)).astype(format.scale_type or matrix.dtype)
    steps = scale.astype(np.float32).repeat(groups_a_scale, axis=0)

    levels = np.empty(groups.shape, format.qweight_type)
    for group, (weights, step) in enumerate(zip(groups, steps, strict=False)):
        divisor = _divisor(step)
        if feedback is None:
            levels[group] = format.nearest_levels(weights / divisor)
            continue
        # GPTQ's feedback: each row aims to cancel the errors of those before it, which replace them in `groups`.
        first = group * GROUP_ROWS
        targets = weights + feedback[group, :first].T @ groups.reshape(matrix.shape)[:first]
        for row in range(GROUP_ROWS):
            target = targets[row] + feedback[group, first : first + row, row] @ weights[:row]
            levels[group, row] = format.nearest_levels(target / divisor)
            weights[row] -= levels[group, row].astype(np.float32) * step
    return {"qweight": format.pack_levels(levels.reshape(matrix.shape)), "scale": scale if group_size else scale[0]}


def rounded_rows(rows: np.ndarray, format: ScaledFormat) -> np.ndarray:
    """What is left of [n, K] once each row has been quantised with a scale of its own, in float32."""
    with np.errstate(all="ignore"):  # a row that is not finite becomes NaN
        rows = rows.astype(np.float32, copy=False)
        steps = np.abs(rows).max(axis=1, keepdims=True) / np.float32(format.largest_level)
        return format.nearest_levels(rows / _divisor(steps)).astype(np.float32) * steps


def _divisor(steps: np.ndarray) -> np.ndarray:
    """A step of zero gives level 0."""
    return np.where(steps > 0, steps, np.float32(np.inf))
