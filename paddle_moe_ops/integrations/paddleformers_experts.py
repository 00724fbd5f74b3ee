"""Checks and describes PaddleFormers' forms of experts, without reading a weight."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import paddle

from paddle_moe_ops._paddle.dtypes import FLOATS, dtype_name
from paddle_moe_ops._paddle.private import OPTIMIZER_SETTINGS, as_parameter
from paddle_moe_ops.integrations.recognition import (
    MLPS,
    OWN_FORWARD,
    UnsupportedError,
    activation_name,
    forward_owner,
    is_plain_linear,
    mlp_activation,
    paddleformers_classes,
    require,
    require_no_hooks,
)
from paddle_moe_ops.integrations.state_entries import Source, halves
from paddle_moe_ops.ops.activations import Activation


class Form(NamedTuple):
    """How a block holds its experts. A stack is w1, w2, w1_bias or w2_bias."""

    originals: Mapping[str, list[paddle.Tensor]]  # by stack: itself, or each expert's run of column blocks in turn
    shapes: Mapping[str, list[int]]  # by stack
    sources: Mapping[str, Source]  # by the original keys
    activation: str | Activation
    adapters: Mapping[str, paddle.nn.Layer]  # LoRAModel's layers, by their names among the experts
    base: type | None = None  # MoeExpertsBase, if they are already stacked and this PaddleFormers has it
    dense_weights: bool = False  # forward gets a weight for every expert, not only for the chosen ones

    def stack(self, name: str) -> paddle.Tensor:
        tensors = self.originals[name]
        if tensors[0].shape == self.shapes[name]:
            interleaved = any(source.interleaved for source in self.sources.values() if source.parameter == name)
            return as_parameter(halves(tensors[0].detach()) if interleaved else tensors[0], tensors[0])
        run = len(tensors) // self.shapes[name][0]
        with paddle.no_grad():
            stack = paddle.stack([paddle.concat(tensors[at : at + run], -1) for at in range(0, len(tensors), run)])
        return as_parameter(stack, tensors[0])


def read_experts(experts: paddle.nn.Layer) -> Form:
    if isinstance(experts, paddle.nn.LayerList):
        return _read_mlp_list(experts)
    owner = forward_owner(experts)
    require(owner in ("MoeExperts", "LoRAMoeExperts", "GptOssExperts"), OWN_FORWARD)
    gpt_oss, activation = owner == "GptOssExperts", _stacked_activation(experts)
    sources = {"gate_up_proj": Source("w1", interleaved=gpt_oss), "down_proj": Source("w2")}
    if gpt_oss:
        sources |= {"gate_up_proj_bias": Source("w1_bias", interleaved=True), "down_proj_bias": Source("w2_bias")}
    adapters = {"": experts} if owner == "LoRAMoeExperts" else {}
    _require_plain(experts, list(sources), [f"{key}_lora_" for key in sources if adapters])
    originals = {source.parameter: [getattr(experts, key)] for key, source in sources.items()}
    shapes = {name: tensors[0].shape for name, tensors in originals.items()}
    base = paddleformers_classes(experts).get("MoeExpertsBase")
    return Form(originals, shapes, sources, activation, adapters, base, dense_weights=gpt_oss)


def _stacked_activation(experts: paddle.nn.Layer) -> str | Activation:
    if forward_owner(experts) != "GptOssExperts":
        return activation_name(experts.act_fn)
    try:
        return Activation("swiglu_clamped", limit=experts.limit, alpha=experts.alpha)
    except ValueError as error:
        raise UnsupportedError(f"its {error}") from error


def _read_mlp_list(experts: Sequence[paddle.nn.Layer]) -> Form:
    """A list of PaddleFormers' MLP, with the gate and up projections fused or apart."""
    require(all(mlp is not None for mlp in experts), "some of its experts are on other ranks")
    first, sources, adapters = experts[0], {}, {}
    for number, mlp in enumerate(experts):
        require(forward_owner(mlp) in MLPS, f"experts.{number} has a forward of its own")
        require(not getattr(mlp, "moe_dropout_prob", 0), "its experts use dropout (moe_dropout_prob)")
    activation, *others = {mlp_activation(mlp) for mlp in experts}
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
            require("forward" not in vars(linear), f"experts.{number}.{name} has a forward of its own")
            if forward_owner(linear) == "LoRALinear":
                adapters[f"{number}.{name}"] = linear
            else:
                kind = type(linear).__name__
                require(is_plain_linear(linear), f"experts.{number}.{name} is a {kind} but must be a plain Linear")
            for key, parameter in (("weight", stack), ("bias", f"{stack}_bias")):
                if getattr(linear, key) is not None:
                    sources[f"{number}.{name}.{key}"] = Source(parameter, (number, ..., columns))
                    parts.setdefault(parameter, []).append(getattr(linear, key))
    _require_plain(experts, list(sources), [f"{name}.lora_" for name in adapters])
    for tensors in parts.values():
        require(len({tensor.stop_gradient for tensor in tensors}) == 1, "only some of its experts' weights are frozen")
        require(len({id(tensor) for tensor in tensors}) == len(tensors), "its experts share weights")
        for name in OPTIMIZER_SETTINGS:
            same = all(getattr(tensor, name) == getattr(tensors[0], name) for tensor in tensors)
            require(same, f"its experts' weights differ in {name}")
    for stack in ("w1", "w2"):
        require(len(parts.get(f"{stack}_bias", [])) in (0, len(parts[stack])), "only some of its experts have biases")
    count, hidden = len(experts), parts["w2"][0].shape[1]
    shapes = {"w1": [count, hidden, 2 * width], "w2": [count, width, hidden]}
    shapes |= {f"{stack}_bias": shape[::2] for stack, shape in shapes.items() if f"{stack}_bias" in parts}
    require(parts["w2"][0].shape[0] == width, "its experts are split by tensor parallelism")
    return Form(parts, shapes, sources, activation, adapters)


def _require_plain(experts: paddle.nn.Layer, keys: list[str], adapter_stems: list[str]) -> None:
    state = experts.state_dict()
    adapters = {stem + factor for stem in adapter_stems for factor in ("A", "B", "AB")}
    others = sorted(set(state) - set(keys) - adapters)
    require(not others, f"its experts also hold {', '.join(others[:3])}, which would be lost")
    dtype, *others = {dtype_name(state[key]) for key in keys}
    require(not others, "its experts differ in dtype")
    require(dtype in FLOATS, f"its experts are {dtype} but must be float32, float16 or bfloat16")
    require_no_hooks(experts, "its experts")
