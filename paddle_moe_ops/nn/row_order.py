"""Experts whose w1 has its rows in an order of their own, as GPTQ's `desc_act` leaves them.

Row j of expert e's w1 multiplies channel `row_order[e, j]` of a token. The kernels know nothing of this, so each pair
of a token and an expert becomes a token of its own.
"""

from typing import Any

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.amp import no_auto_cast
from paddle_moe_ops._paddle.dtypes import widened
from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops.nn.stored import require_fit
from paddle_moe_ops.ops.signature import Tensors


def checked_order(name: str, order: Any, w1_format: str | None, shape: list[int]) -> np.ndarray:
    """An int32 [E, H] copy."""
    host.require_array(order, name)
    if not w1_format:
        raise ValueError(f"{name} is given, so w1 must be quantised")
    require_fit(name, order, shape, "int32")
    values = host.as_array(order).copy()
    if (np.sort(values) != np.arange(shape[1])).any():
        raise ValueError(f"{name} must list each of the {shape[1]} channels once for each expert")
    return values


def pairs_in_order(tensors: Tensors, order: paddle.Tensor, first_expert: int = 0) -> Tensors:
    """With an axis for a token's pairs. `order` is that of the experts from `first_expert` on."""
    tensors = Tensors(*tensors)  # SOT passes a plain tuple
    rows, weights, ids = _pairs(tensors.x, tensors.topk_weights, tensors.topk_ids, order, first_expert)
    a1 = None if tensors.lora_a1 is None else _rows_in_order(tensors.lora_a1, order)
    return Tensors(rows, *tensors[1:3], weights, ids, *tensors[5:11], a1, *tensors[12:])


@traced_whole
def _rows_in_order(matrices: paddle.Tensor, order: paddle.Tensor) -> paddle.Tensor:
    with no_auto_cast():
        return paddle.take_along_axis(matrices, order.unsqueeze(-1), 1)


@traced_whole
def sum_pairs(y: paddle.Tensor) -> paddle.Tensor:
    if 0 in y.shape:
        return y
    with no_auto_cast():
        return widened(y).sum(-2).astype(y.dtype)


@traced_whole
def _pairs(
    x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor, order: paddle.Tensor, first_expert: int
) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor]:
    if 0 in x.shape:
        return x, weights, ids
    with no_auto_cast():
        weights, ids = widened(weights).unsqueeze(-1), ids.unsqueeze(-1)
        # A pair of another rank's expert, or of none, adds nothing in any order.
        channels = paddle.gather_nd(order, (ids - first_expert).clip(0, order.shape[0] - 1))
        # With a copy for each pair, no two gradients land in one place, so the gather's backward pass is repeatable.
        copies = paddle.stack([widened(x)] * ids.shape[-2], -2)
        return paddle.take_along_axis(copies, channels, -1, broadcast=False).astype(x.dtype), weights, ids
