"""DLRM's feature interaction."""

import paddle

from paddle_moe_ops._paddle.calls import absent, call, export_options
from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops.ops.arguments import require_tensors


@traced_whole
def dot_interaction(x: paddle.Tensor, bottom_mlp: paddle.Tensor | None = None) -> paddle.Tensor:
    """Return each sample's first feature, then the dot products of features (1, 0), (2, 0), (2, 1), (3, 0), ...

    Args:
        x: [batch, m, d] in float32, float16, bfloat16 or float64.
        bottom_mlp: [batch, d]. If given, it fills the first d outputs instead of `x[:, 0]`, and gets their gradient.

    Returns:
        [batch, d + m * (m - 1) / 2] in x's dtype.
    """
    require_tensors(x=x)
    if bottom_mlp is None:
        return call("pmo_dot_interaction", x, absent(x), False, export_options(x))[0]
    require_tensors(bottom_mlp=bottom_mlp)
    return call("pmo_dot_interaction", x, bottom_mlp, True, export_options(x))[0]
