"""Reads PaddleFormers' forms of experts. Each reader checks at once, and returns a function that does the copying."""

from collections.abc import Callable, Sequence
from functools import partial

import paddle
from paddle.incubate.nn import FusedLinear

from paddle_moe_ops._paddle.dtypes import FLOATS, dtype_name
from paddle_moe_ops._paddle.private import OPTIMIZER_SETTINGS, approximates_by_tanh, as_parameter, has_forward_hooks
from paddle_moe_ops.integrations.stacked_experts import StackedExperts
from paddle_moe_ops.integrations.state_entries import Source, halves
from paddle_moe_ops.ops.activations import Activation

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
    originals = {"w1": experts.gate_up_proj, "w2": experts.down_proj}
    sources = {"gate_up_proj": Source("w1"), "down_proj": Source("w2")}
    _require_plain(experts, list(sources))
    stacks = {name: as_parameter(original, original) for name, original in originals.items()}
    return partial(StackedExperts, stacks, sources, _activation(experts.act_fn), dense_weights=False)


def read_gpt_oss_experts(experts: paddle.nn.Layer) -> Builder:
    try:
        activation = Activation("swiglu_clamped", limit=experts.limit, alpha=experts.alpha)
    except ValueError as error:
        raise UnsupportedError(f"its {error}") from error
    sources = {
        "gate_up_proj": Source("w1", interleaved=True),
        "down_proj": Source("w2"),
        "gate_up_proj_bias": Source("w1_bias", interleaved=True),
        "down_proj_bias": Source("w2_bias"),
    }
    _require_plain(experts, list(sources))

    def build() -> StackedExperts:
        stacks = {}
        for key, source in sources.items():
            original = getattr(experts, key)
            stack = halves(original.detach()) if source.interleaved else original
            stacks[source.parameter] = as_parameter(stack, original)
        return StackedExperts(stacks, sources, activation, dense_weights=True)

    return build


def read_mlp_list(experts: Sequence[paddle.nn.Layer]) -> Builder:
    """A list of PaddleFormers' MLP, with the gate and up projections fused or apart."""
    require(all(mlp is not None for mlp in experts), "some of its experts are on other ranks")
    first, sources = experts[0], {}
    for number, mlp in enumerate(experts):
        require(forward_owner(mlp) in ("MLP", "Ernie4_5_MoeMLP"), f"experts.{number} has a forward of its own")
        require(not getattr(mlp, "moe_dropout_prob", 0), "its experts use dropout (moe_dropout_prob)")
    activation, *others = {"silu" if mlp.fuse_swiglu else _activation(mlp.act_fn) for mlp in experts}
    require(not others, "its experts differ in activation")
    require(len({(mlp.intermediate_size, mlp.fuse_up_gate) for mlp in experts}) == 1, "its experts differ in shape")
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
            require("forward" not in vars(linear), f"experts.{number}.{name} has a forward of its own")
            for key, parameter in (("weight", stack), ("bias", f"{stack}_bias")):
                if getattr(linear, key) is not None:
                    sources[f"{number}.{name}.{key}"] = Source(parameter, (number, ..., columns))
                    parts.setdefault(parameter, []).append(getattr(linear, key))
    _require_plain(experts, list(sources))
    for tensors in parts.values():
        require(len({tensor.stop_gradient for tensor in tensors}) == 1, "only some of its experts' weights are frozen")
        require(len({id(tensor) for tensor in tensors}) == len(tensors), "its experts share weights")
        for name in OPTIMIZER_SETTINGS:
            same = all(getattr(tensor, name) == getattr(tensors[0], name) for tensor in tensors)
            require(same, f"its experts' weights differ in {name}")
    for stack in ("w1", "w2"):
        require(len(parts.get(f"{stack}_bias", [])) in (0, len(parts[stack])), "only some of its experts have biases")

    def build() -> StackedExperts:
        stacks = {name: _stack(tensors, len(experts)) for name, tensors in parts.items()}
        return StackedExperts(stacks, sources, activation, dense_weights=False)

    return build


def _stack(tensors: list[paddle.Tensor], experts: int) -> paddle.Tensor:
    """`tensors` holds each expert's run of column blocks in turn."""
    run = len(tensors) // experts
    with paddle.no_grad():
        stack = paddle.stack([paddle.concat(tensors[start : start + run], -1) for start in range(0, len(tensors), run)])
    return as_parameter(stack, tensors[0])


def _require_plain(experts: paddle.nn.Layer, keys: list[str]) -> None:
    state = experts.state_dict()
    others = sorted(set(state) - set(keys))
    require(not others, f"its experts also hold {', '.join(others[:3])}, which would be lost")
    dtype, *others = {dtype_name(tensor) for tensor in state.values()}
    require(not others, "its experts differ in dtype")
    require(dtype in FLOATS, f"its experts are {dtype} but must be float32, float16 or bfloat16")
    require_no_hooks(experts, "its experts")


def require_no_hooks(layer: paddle.nn.Layer, name: str) -> None:
    hooked = any(map(has_forward_hooks, layer.sublayers(include_self=True)))
    require(not hooked, f"a forward hook on {name} would no longer run")


def _activation(function: paddle.nn.Layer) -> str:
    if type(function) is paddle.nn.GELU:
        return "gelu_tanh" if approximates_by_tanh(function) else "gelu"
    names = {paddle.nn.Silu: "silu", paddle.nn.ReLU: "relu"}
    require(type(function) in names, f"its activation is {type(function).__name__} but must be Silu, GELU or ReLU")
    return names[type(function)]
