"""Summing each token's expert rows."""

import paddle

from paddle_moe_ops._paddle.calls import call, export_options
from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops.ops.arguments import constant, require_tensors


@traced_whole
def moe_combine(
    x: paddle.Tensor, combine_weights: paddle.Tensor, scatter_index: paddle.Tensor, name: str | None = None
) -> paddle.Tensor:
    """Return `sum over j of combine_weights[t, j] * x[scatter_index[t, j]]`, [S, H] in x's dtype.

    A pair adds nothing if its weight is zero or its index is out of range.

    Args:
        x: [R, H] in float32, float16, bfloat16 or float64.
        combine_weights: [S, k] in float32 or x's dtype.
        scatter_index: [S, k] int32, the transpose of what `moe_gate_dispatch` returns.
        name: ignored.
    """
    require_tensors(x=x, combine_weights=combine_weights, scatter_index=scatter_index)
    return call("pmo_moe_combine", x, combine_weights, constant(scatter_index), export_options(x))[0]
