"""What the cases that run on every rank share.

A case communicates first and asserts afterwards, so that one rank's failure does not leave the others waiting.
"""

import functools
import itertools

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_moe_ops._paddle.version import PADDLE_2
from tests.distributed.launcher import free_port
from tests.support.layer_cases import HIDDEN
from tests.support.tensors import rounded, to_numpy, to_tensor

WAYS = list(itertools.product(("expert", "tensor"), ("split", "replicated")))
# The ranks' partial results are rounded before they are summed, which the whole layer's are not.
TOLERANCE = {"float32": 1e-5, "float16": 1.5e-3, "bfloat16": 1e-2}
CASES = {}
GROUP_NUMBERS, STORES = itertools.count(100), []


def case(*variants, paddle_2=True):
    def register(function):
        for variant in (variants or [()]) if paddle_2 or not PADDLE_2 else ():
            CASES["-".join([function.__name__, *variant])] = functools.partial(function, *variant)

    return register


def world():
    return dist.get_group()


def new_group(ranks):
    """On gloo, Paddle's own new_group races: every group posts its addresses under the same keys of one store."""
    ranks, ports, number = sorted(ranks), [], next(GROUP_NUMBERS)
    dist.all_gather_object(ports, free_port())
    if world().rank not in ranks or len(ranks) == 1:
        return dist.collective.Group(-1, number, ranks)
    rank = ranks.index(world().rank)
    STORES.append(paddle.base.core.TCPStore("127.0.0.1", ports[ranks[0]], rank == 0, len(ranks)))
    connections = paddle.base.core.ProcessGroupGloo.create(STORES[-1], rank, len(ranks), number)
    return dist.collective.Group(rank, number, ranks, connections)


def batches(counts, dtype="float32"):
    """Each rank's tokens, and the gradient of its result."""
    generator = np.random.default_rng(0)
    return [rounded(generator.standard_normal((2, count, HIDDEN)), dtype) for count in counts]


def step(model, batch, x_trains=True):
    x = to_tensor(batch[0], stop_gradient=not x_trains)
    y = model(x)
    y.backward(to_tensor(batch[1].astype(to_numpy(y).dtype)))
    found = {"y": y, "x": x.grad} | {name: weight.grad for name, weight in model.named_parameters()}
    return {name: to_numpy(tensor).copy() for name, tensor in found.items() if tensor is not None}
