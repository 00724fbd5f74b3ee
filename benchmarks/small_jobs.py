"""The small operators' benchmark jobs, and how their gradients are run, on either device."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

import paddle_moe_ops as pmo

EXPERTS, TOP_K = 64, 8
FEATURES, FEATURE_WIDTH = 27, 128


class Job(NamedTuple):
    name: str
    operator: str  # a function of this name exists here and in each peer's module; it returns a list
    inputs: list[paddle.Tensor]  # those with a gradient come first
    constants: tuple[int, ...]
    gradients: int
    gradient_reads_inputs: bool

    def ours(self) -> list[paddle.Tensor]:
        return OURS[self.operator](*self.inputs, *self.constants)

    def moved_bytes(self, outputs: Sequence[paddle.Tensor], gradient: bool) -> int:
        """With every input read once and every output written once."""
        tensors = [*outputs, *self.inputs]
        if gradient and self.gradient_reads_inputs:
            tensors += self.inputs[: self.gradients]
        return sum(int(np.prod(tensor.shape)) * tensor.element_size() for tensor in tensors)


OURS: dict[str, Callable[..., list[paddle.Tensor]]] = {
    "dispatch": lambda x, scores, k, capacity: [*pmo.moe_gate_dispatch(x, scores, None, k, capacity, True)[:2]],
    "combine": lambda x, weights, index: [pmo.moe_combine(x, weights, index)],
    "index_fill": lambda x, index, axis: [pmo.index_fill(x, index, axis, 1)],
    "dot_interaction": lambda x: [pmo.dot_interaction(x)],
}


def jobs(normal: Callable[..., paddle.Tensor], tokens: int, width: int) -> Iterator[Job]:
    """`normal(*shape)` makes a random tensor on the current device."""
    rng = np.random.default_rng(0)

    def job(name: str, operator: str, trained: list[Any], fixed: list[Any], *constants: int) -> Job:
        for tensor in trained:
            tensor.stop_gradient = False
        reads_inputs = operator in ("combine", "dot_interaction")
        return Job(name, operator, [*trained, *map(paddle.to_tensor, fixed)], constants, len(trained), reads_inputs)

    capacity = tokens * TOP_K // EXPERTS
    # No ties, which the peers break in other ways.
    ranks = rng.permuted(np.tile(np.arange(1, EXPERTS + 1, dtype="float32"), (tokens, 1)), axis=1)
    x, scores = normal(tokens, width), paddle.to_tensor(ranks / EXPERTS)
    weights, index = (out.numpy() for out in pmo.moe_gate_dispatch(x, scores, None, TOP_K, capacity, True)[1:3])
    yield job("moe_gate_dispatch", "dispatch", [x, scores], [], TOP_K, capacity)
    rows = normal(EXPERTS * capacity, width)
    yield job("moe_combine", "combine", [rows, paddle.to_tensor(weights)], [index.T.copy()])
    for axis, length in enumerate((2 * tokens, width)):
        quarter = rng.permutation(length)[: length // 4]
        yield job(f"index_fill, axis {axis}", "index_fill", [normal(2 * tokens, width)], [quarter], axis)
    yield job("dot_interaction", "dot_interaction", [normal(8 * tokens, FEATURES, FEATURE_WIDTH)], [])


class _Supply(paddle.autograd.PyLayer):
    """Hands ready gradients to the outputs. paddle.grad would first copy them, which takes as long as the kernels."""

    @staticmethod
    def forward(ctx: Any, *outputs: paddle.Tensor, gradients: Callable[[], Sequence[paddle.Tensor]]) -> paddle.Tensor:
        ctx.supplied = gradients  # a function, since tensors would count as inputs
        return paddle.to_tensor([0.0], place=paddle.CPUPlace())

    @staticmethod
    def backward(ctx: Any, _: paddle.Tensor) -> tuple[paddle.Tensor, ...]:
        return tuple(gradient.detach() for gradient in ctx.supplied())


def backward_pass(job: Job, outputs: Sequence[paddle.Tensor], gradients: Sequence[paddle.Tensor]) -> Callable[[], Any]:
    """A call, which can be repeated, that takes the outputs' gradients to the inputs'."""
    end = _Supply.apply(*outputs, gradients=lambda: gradients)
    seed = paddle.to_tensor([1.0], place=paddle.CPUPlace())  # on the GPU, its copy would be timed with the kernels
    return lambda: paddle.grad([end], job.inputs[: job.gradients], [seed], retain_graph=True)
