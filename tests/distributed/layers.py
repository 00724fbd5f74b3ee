"""Seeded layers for the tests of sharding."""

import numpy as np
import paddle

import paddle_moe_ops as pmo
from paddle_moe_ops._paddle.dtypes import dtype_name
from tests.support.layer_cases import EVERYTHING, HIDDEN
from tests.support.tensors import rounded, to_tensor

EXPERTS = 7  # which no degree under test divides


class Model(paddle.nn.Layer):
    def __init__(self, width=50, format=None, seed=0, top_k=3, experts=EXPERTS, quantize=None, rank=0, **options):
        super().__init__()
        self.moe = pmo.nn.MoE(HIDDEN, width, experts, top_k, **EVERYTHING | options)
        if rank:
            self.moe.add_lora(rank)
        generator = np.random.default_rng(seed)
        for tensor in self.state_dict().values():
            tensor.set_value(to_tensor(rounded(generator.normal(0, 1 / 8, tensor.shape), dtype_name(tensor))))
        if format:
            weights = self.moe.expert_weights()
            factors = to_tensor(generator.uniform(0.5, 2, (experts, width)).astype(np.float32))
            self.moe.set_expert_weights(
                *(pmo.quantize(weight, format, **quantize or {}) for weight in weights),
                smooth_scale=factors if format in ("w8a8", "fp8") else None,
            )

    def forward(self, x):
        return self.moe(x)


def part_of(name, whole, mode, rank, ranks, gated=True):
    """What a rank should hold of a whole array with this key."""
    name = name.removeprefix("moe.")
    axis = {"w1": -1, "b1": -1, "lora.b1": -1, "w2": 1, "lora.a2": 1, "smooth_scale": 1}.get(name)
    if mode == "expert" and (axis or name in ("b2", "lora.a1", "lora.b2")):
        axis = 0
    if axis is None:
        return whole
    halves = np.split(whole, 2 if gated and axis == -1 else 1, axis)
    size = halves[0].shape[axis]
    return np.concatenate(
        [half.take(range(rank * size // ranks, (rank + 1) * size // ranks), axis) for half in halves], axis
    )
