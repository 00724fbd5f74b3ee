"""The communication that a sharded layer needs, on any backend, and its gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.all_reduce import Group
from paddle_moe_ops._paddle.amp import no_auto_cast
from paddle_moe_ops._paddle.py_layer import apply_guarded
from paddle_moe_ops.distributed import gloo

Map = Callable[[paddle.Tensor], paddle.Tensor]


def all_to_all(rows: paddle.Tensor, sent: list[int], received: list[int], group: Group) -> paddle.Tensor:
    """Send each rank its run of rows, and return those that arrive, by rank. The lists hold the runs' lengths."""
    if group.backend == "GLOO":
        return gloo.all_to_all(rows, sent, received, group)
    # Paddle's NCCL group refuses an empty tensor, and in 2.6 slices out empty runs too. So these carry a row of zeros.
    outgoing, incoming = ([max(length, 1) for length in lengths] for lengths in (sent, received))
    result = paddle.empty([sum(incoming), *rows.shape[1:]], rows.dtype)
    dist.alltoall_single(
        out_tensor=result, in_tensor=_padded(rows, sent), in_split_sizes=outgoing, out_split_sizes=incoming, group=group
    )
    if all(received):
        return result
    runs = [run for run, length in zip(result.split(incoming), received, strict=True) if length]
    return paddle.concat(runs) if runs else paddle.empty([0, *rows.shape[1:]], rows.dtype)


def _padded(rows: paddle.Tensor, lengths: list[int]) -> paddle.Tensor:
    if all(lengths):
        return rows
    runs = iter(rows.split([*filter(None, lengths)]) if any(lengths) else ())
    zeros = paddle.zeros([1, *rows.shape[1:]], rows.dtype)
    return paddle.concat([next(runs) if length else zeros for length in lengths])


def _view(tensor: paddle.Tensor) -> paddle.Tensor:
    """A PyLayer that returned its input, even detached, would be taken to have changed it."""
    if 0 in tensor.shape:
        return paddle.empty(tensor.shape, tensor.dtype)
    return host.rows(host.contiguous(tensor), 0, tensor.shape[0])


class _Linear(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        context: Any, witness: object, function: Map, transpose: Map, *tensors: paddle.Tensor
    ) -> tuple[paddle.Tensor, ...]:
        context.witness, context.transpose = witness, transpose
        results = tuple(function(_view(tensor)) for tensor in tensors)
        # Under paddle.grad, Paddle 2 crashes where it should make the zeros for an unused result.
        context.set_materialize_grads(False)
        context.forms = [(result.shape, result.dtype) for result in results]
        return results

    @staticmethod
    def backward(context: Any, *gradients: paddle.Tensor | None) -> tuple[paddle.Tensor, ...]:
        with no_auto_cast():
            pairs = zip(gradients, context.forms, strict=True)
            return tuple(context.transpose(paddle.zeros(*form) if given is None else given) for given, form in pairs)


def apply_linear(function: Map, transpose: Map, *tensors: paddle.Tensor) -> Sequence[paddle.Tensor]:
    """Apply a linear function to each tensor, and its transpose to their gradients.

    Those that want a gradient share one node, so that every rank's backward pass communicates in the same order.
    """
    with no_auto_cast():
        if not paddle.in_dynamic_mode() or not paddle.is_grad_enabled():
            return [*map(function, tensors)]
        trained = [tensor for tensor in tensors if not tensor.stop_gradient]
        results = iter(apply_guarded(_Linear, "a sharded layer", function, transpose, *trained) if trained else ())
        return [function(tensor) if tensor.stop_gradient else next(results) for tensor in tensors]
