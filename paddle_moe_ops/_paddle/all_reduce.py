"""A sum over a group that works on every backend, and in a static graph."""

from typing import Any

import paddle
import paddle.distributed as dist

from paddle_moe_ops._paddle.dtypes import widened
from paddle_moe_ops._paddle.version import PADDLE_2

Group = Any  # paddle.distributed's class has no public name


def all_reduce(tensor: paddle.Tensor, group: Group) -> paddle.Tensor:
    """It may overwrite the tensor."""
    if 0 in tensor.shape:
        return tensor
    total = widened(tensor) if group.backend == "GLOO" else tensor  # gloo adds float16 wrongly
    if paddle.in_dynamic_mode():
        dist.all_reduce(total, group=group)
    elif PADDLE_2:
        raise ValueError("a sharded layer enters a static graph only under Paddle 3; run it eagerly")
    else:  # where dist.all_reduce takes no group
        total = paddle._C_ops.all_reduce(total, group.id, dist.ReduceOp.SUM)
    return total if total.dtype == tensor.dtype else total.astype(tensor.dtype)
