"""Reads PaddleFormers' forms of experts. Each reader checks at once, and returns a function that does the copying."""

from collections.abc import Callable, Sequence
from functools import partial

import paddle
from paddle.incubate.nn import FusedLinear

from paddle_moe_ops.integrations.stacked_experts import Source, StackedExperts, halves

Builder = Callable[[], StackedExperts]


class UnsupportedError(ValueError):
    """Its message completes "cannot patch <layer>: "."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


def forward_owner(layer: paddle.nn.Layer) -> str | None:
    """The name of the class whose forward the layer runs, if that class is PaddleFormers'."""
    owner = next(cls for cls in type(layer).__mro__ if "forward" in vars(cls))
    return owner.__name__ if owner.__module__.startswith("paddleformers.") and "forward" not in vars(layer) else None


def read_moe_experts(experts: paddle.nn.Layer) -> Builder:
    """MoeExperts, which is already stacked."""
    stacks = {"w1": experts.gate_up_proj, "w2": experts.down_proj}
    sources = {"gate_up_proj": Source("w1"), "down_proj": Source("w2")}
    _require_only(experts, list(sources))
    return partial(StackedExperts, stacks, sources, _activation(experts.act_fn), dense_weights=False)


def read_gpt_oss_experts(experts: paddle.nn.Layer) -> Builder:
    require((experts.alpha, experts.limit) == (1.702, 7), "its alpha and limit must be 1.702 and 7")
    sources = {
        "gate_up_proj": Source("w1", interleaved=True),
        "down_proj": Source("w2"),
        "gate_up_proj_bias": Source("w1_bias", interleaved=True),
        "down_proj_bias": Source("w2_bias"),
    }
    _require_only(experts, list(sources))

    def build() -> StackedExperts:
        stacks = {}
        for key, source in sources.items():
            original = getattr(experts, key)
            stacks[source.parameter] = halves(original.detach()) if source.interleaved else original.detach()
            stacks[source.parameter].stop_gradient = original.stop_gradient
        return StackedExperts(stacks, sources, "swiglu_clamped", dense_weights=True)

    return build


def read_mlp_list(experts: Sequence[paddle.nn.Layer]) -> Builder:
    """A list of PaddleFormers' MLP, with the gate and up projections fused or apart."""
    require(all(mlp is not None for mlp in experts), "some of its experts are on other ranks")
    first, sources = experts[0], {}
    require(not getattr(first, "moe_dropout_prob", 0), "its experts use dropout (moe_dropout_prob)")
    activation = "silu" if first.fuse_swiglu else _activation(first.act_fn)
    width = first.intermediate_size
    projections = {"gate_proj": ("w1", slice(0, width)), "up_proj": ("w1", slice(width, None))}
    if first.fuse_up_gate:
        projections = {"up_gate_proj": ("w1", slice(None))}  # gate first, despite its name
    projections["down_proj"] = ("w2", slice(None))

    parts: dict[str, list[paddle.Tensor]] = {}
    for number, mlp in enumerate(experts):
        for name, (stack, columns) in projections.items():
            linear = getattr(mlp, name)
            require(
                type(linear) in (paddle.nn.Linear, FusedLinear) and not getattr(linear, "transpose_weight", False),
                f"experts.{number}.{name} is a {type(linear).__name__} but must be a plain Linear",
            )
            for key, parameter in (("weight", stack), ("bias", f"{stack}_bias")):
                if getattr(linear, key) is not None:
                    sources[f"{number}.{name}.{key}"] = Source(parameter, (number, ..., columns))
                    parts.setdefault(parameter, []).append(getattr(linear, key))
    _require_only(experts, list(sources))
    for tensors in parts.values():
        require(len({tensor.stop_gradient for tensor in tensors}) == 1, "only some of its experts' weights are frozen")
        require(len({tensor.dtype for tensor in tensors}) == 1, "its experts differ in dtype")

    def build() -> StackedExperts:
        stacks = {name: _stack(tensors, len(experts)) for name, tensors in parts.items()}
        return StackedExperts(stacks, sources, activation, dense_weights=False)

    return build


def _stack(tensors: list[paddle.Tensor], experts: int) -> paddle.Tensor:
    """`tensors` holds each expert's run of column blocks in turn."""
    run = len(tensors) // experts
    with paddle.no_grad():
        stack = paddle.stack([paddle.concat(tensors[start : start + run], -1) for start in range(0, len(tensors), run)])
    stack.stop_gradient = tensors[0].stop_gradient
    return stack


def _require_only(experts: paddle.nn.Layer, keys: list[str]) -> None:
    others = sorted(set(experts.state_dict()) - set(keys))
    require(not others, f"its experts also hold {', '.join(others[:3])}, which would be lost")


def _activation(function: paddle.nn.Layer) -> str:
    if type(function) is paddle.nn.GELU:
        return "gelu_tanh" if function._approximate in (True, "tanh") else "gelu"
    names = {paddle.nn.Silu: "silu", paddle.nn.ReLU: "relu"}
    require(type(function) in names, f"its activation is {type(function).__name__} but must be Silu, GELU or ReLU")
    return names[type(function)]
