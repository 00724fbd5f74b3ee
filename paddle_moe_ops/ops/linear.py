"""A whole model's dense products. Paddle has no 16-bit matmul on the CPU."""

import paddle

from paddle_moe_ops._paddle.calls import call, call_for_results, wanted_gradients
from paddle_moe_ops._paddle.dtypes import widened
from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops.ops.arguments import require_tensors


@traced_whole
def linear(x: paddle.Tensor, w: paddle.Tensor) -> paddle.Tensor:
    """float32 x [..., K] times the transpose of w [N, K], which may have 16 bits, as float32 [..., N].

    Eagerly on the CPU, a w that needs no gradient is read in place. A GPU multiplies in w's dtype.
    """
    require_tensors(x=x, w=w)
    eager = paddle.in_dynamic_mode()
    if eager and w.place.is_cpu_place():
        if (gradients := wanted_gradients(x, w)) < 0b10:
            return (call if gradients else call_for_results)("pmo_linear", x, w)[0]
    elif eager or paddle.get_device() != "cpu":
        return widened(paddle.matmul(x.astype(w.dtype), w, transpose_y=True))
    return paddle.matmul(x, widened(w), transpose_y=True)
