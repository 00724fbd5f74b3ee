"""Carries one batch of tokens to the ranks that work on them, and their results back."""

from typing import NamedTuple

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.all_reduce import Group
from paddle_moe_ops._paddle.calls import call
from paddle_moe_ops._paddle.dtypes import FLOATS, dtype_name
from paddle_moe_ops.distributed.collectives import all_to_all
from paddle_moe_ops.ops.combine import moe_combine


class Plan(NamedTuple):
    """As kernels/exchange/exchange.h has it. The tensors are None on a rank with no tokens."""

    tokens: paddle.Tensor | None  # [sent rows, or more] the token in each
    rows: paddle.Tensor | None  # [tokens, any width] each token's sent rows, and -1s
    counts: paddle.Tensor  # [ranks]


def plan_for_owners(ids: paddle.Tensor, experts: int, ranks: int) -> Plan:
    """Each token goes once to every rank that holds one of its experts."""
    if 0 in ids.shape:
        return Plan(None, None, host.as_tensor(np.zeros(ranks, np.int32), paddle.get_device()))
    return Plan(*call("pmo_plan_exchange", ids.reshape([-1, ids.shape[-1]]), experts, ranks))


def plan_for_all(tokens: int, ranks: int) -> Plan:
    """Each token goes to every rank."""
    ids = np.broadcast_to(np.arange(ranks, dtype=np.int32), (tokens, ranks))
    return plan_for_owners(host.as_tensor(ids, paddle.get_device()), ranks, ranks)


class Exchange:
    """Making one is collective, and is the only step that waits for the device. `collect` is `spread`'s transpose."""

    def __init__(self, plan: Plan, group: Group, x: paddle.Tensor, weights: paddle.Tensor) -> None:
        self._plan, self._group, self._token_axes = plan, group, x.shape[:-1]
        # Sent with the counts, because ranks that disagreed on these would hang or misread each other's bytes.
        facts = np.array([FLOATS.index(dtype_name(x)), not x.stop_gradient, not weights.stop_gradient], np.int32)
        ones = [1] * group.nranks
        outgoing = paddle.concat(
            [plan.counts.reshape([-1, 1]), host.as_tensor(np.tile(facts, (group.nranks, 1)), plan.counts.place)], 1
        )
        counts, dtypes, x_trains, weights_train = all_to_all(outgoing, ones, ones, group).numpy().T
        if len(set(dtypes)) > 1:
            names = ", ".join(FLOATS[dtype] for dtype in dtypes)
            raise ValueError(f"x is {names} on the group's ranks but must have one dtype, even where it is empty")
        self._sent, self._received = plan.counts.numpy().tolist(), counts.tolist()
        self.trained_anywhere = bool(x_trains.any()), bool(weights_train.any())

    def spread(self, tokens: paddle.Tensor) -> paddle.Tensor:
        """[..., width] for my tokens to [rows that I work on, width]."""
        width = tokens.shape[-1]
        if self._plan.tokens is None:
            rows = paddle.empty([0, width], tokens.dtype)
        else:
            rows = _gather(tokens.reshape([-1, width]), host.rows(self._plan.tokens, 0, sum(self._sent)))
        return all_to_all(rows, self._sent, self._received, self._group)

    def collect(self, rows: paddle.Tensor) -> paddle.Tensor:
        """Each of my tokens' sum of the rows that were made from it, in float32 and in a fixed order."""
        rows = all_to_all(rows, self._received, self._sent, self._group)
        shape = [*self._token_axes, rows.shape[-1]]
        if self._plan.rows is None:
            return paddle.empty(shape, rows.dtype)
        return _sum_rows(rows, self._plan.rows).reshape(shape)


def _gather(rows: paddle.Tensor, index: paddle.Tensor) -> paddle.Tensor:
    if dtype_name(rows) == "float16":  # which gather does not take on the CPU
        return _sum_rows(rows, index.reshape([-1, 1]))
    return paddle.gather(rows, index)


def _sum_rows(rows: paddle.Tensor, index: paddle.Tensor) -> paddle.Tensor:
    return moe_combine(rows, paddle.ones(index.shape, "float32"), index)
