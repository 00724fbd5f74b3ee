"""Encodes the formats of levels and scales: the format fits the scales, and each weight takes the nearest level."""

from typing import cast

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.formats.arrays import Packed
from paddle_moe_ops.formats.integers import WeightOnlyFormat
from paddle_moe_ops.formats.rounded import RoundedFormat, divisors, regrouped
from paddle_moe_ops.formats.scaled import ScaledFormat
from paddle_moe_ops.formats.table import GROUP_ROWS


def encode(
    matrix: np.ndarray,
    format: RoundedFormat,
    group_size: int | None,
    metric: paddle.Tensor | None,
    zero_point: bool = False,
) -> Packed:
    integers = cast(WeightOnlyFormat, format)  # only they have zero points
    arrays = (integers.fit_zero_points if zero_point else format.fit_scales)(matrix, group_size)
    steps = format.steps(arrays, *matrix.shape)
    run, divided_by = len(matrix) // len(steps), divisors(steps)
    zero_points = regrouped(arrays["zero_point"], len(matrix), run) if zero_point else np.zeros(len(steps), np.int8)

    def nearest(values: np.ndarray, row: int) -> np.ndarray:
        ratios = values / divided_by[row // run]
        return integers.nearest_levels(ratios, zero_points[row // run]) if zero_point else format.nearest_levels(ratios)

    weights = matrix.astype(np.float32)
    if metric is None:
        levels = [nearest(weights[row : row + run], row) for row in range(0, len(weights), run)]
        return {"qweight": format.pack_levels(np.concatenate(levels)), **arrays}

    # GPTQ's feedback: each row aims to cancel the errors of those before it, which replace them in `weights`.
    levels = []
    for first, feedback in zip(range(0, len(weights), GROUP_ROWS), host.as_array(metric), strict=True):
        targets = weights[first : first + GROUP_ROWS] + feedback[:first].T @ weights[:first]
        for row, target in enumerate(targets, first):
            levels.append(nearest(target + feedback[first:row, row - first] @ weights[first:row], row))
            weights[row] -= (levels[-1].astype(np.float32) - zero_points[row // run]) * steps[row // run]
    return {"qweight": format.pack_levels(np.stack(levels)), **arrays}


def rounded_rows(rows: np.ndarray, format: ScaledFormat) -> np.ndarray:
    """What is left of [n, K] once each row has been quantised with a scale of its own, in float32."""
    with np.errstate(all="ignore"):  # a row that is not finite becomes NaN
        rows = rows.astype(np.float32, copy=False)
        steps = np.abs(rows).max(axis=1, keepdims=True) / np.float32(format.largest_level)
        return format.nearest_levels(rows / divisors(steps)).astype(np.float32) * steps
