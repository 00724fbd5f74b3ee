"""`fused_moe` with gradients for the column scales of its weights. It runs eagerly, on the CPU."""

from typing import Any

import paddle

from paddle_moe_ops._paddle.calls import absent, call
from paddle_moe_ops.ops.arguments import constant
from paddle_moe_ops.ops.fused_call import Options, attributes_of
from paddle_moe_ops.ops.signature import FUSED_MOE, Tensors


def fused_moe_with_scales(
    tensors: Tensors, options: Options, log1: paddle.Tensor, log2: paddle.Tensor
) -> paddle.Tensor:
    """`log1` and `log2`, float32 [E, N], get the gradients of the logarithms of w1's and w2's column scales.

    Their values are not read: the scales are those in the weights. Of the tensors, x and topk_weights get gradients.
    """
    attributes = attributes_of(options)._replace(wanted_gradients=1)[: len(FUSED_MOE.attributes)]
    inputs = [absent(tensors.x) if tensor is None else constant(tensor) for tensor in tensors[: len(FUSED_MOE.inputs)]]
    return _WithScales.apply((inputs, attributes), tensors.x, tensors.topk_weights, log1, log2)


class _WithScales(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, arguments: tuple[Any, Any], *differentiable: paddle.Tensor) -> paddle.Tensor:
        context.inputs, context.attributes = arguments
        context.wanted = [not tensor.stop_gradient for tensor in differentiable]
        y, context.preactivation = call("pmo_fused_moe", *context.inputs, *context.attributes)
        return y

    @staticmethod
    def backward(context: Any, y_grad: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        gradients = call("pmo_scales_backward", *context.inputs, context.preactivation, y_grad, *context.attributes)
        return tuple(gradient if wanted else None for gradient, wanted in zip(gradients, context.wanted, strict=True))
