"""The router and the shared expert of an MoE layer."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from paddle_moe_ops._paddle.amp import no_auto_cast
from paddle_moe_ops._paddle.calls import too_empty
from paddle_moe_ops._paddle.dtypes import FLOATS, dtype_name, widened
from paddle_moe_ops._paddle.layer import ExactBufferLayer
from paddle_moe_ops._paddle.tracing import full_like, traced_whole
from paddle_moe_ops.formats import QuantizedWeight
from paddle_moe_ops.nn.axes import QUANTIZABLE
from paddle_moe_ops.nn.matrices import ExpertMatrices, Weight
from paddle_moe_ops.nn.row_order import checked_order, pairs_in_order, sum_pairs
from paddle_moe_ops.nn.stored import require_like
from paddle_moe_ops.ops.activations import Activation, name_and_bits
from paddle_moe_ops.ops.arguments import require_tensors
from paddle_moe_ops.ops.fused_call import Options, run_fused_moe
from paddle_moe_ops.ops.route import route
from paddle_moe_ops.ops.signature import Tensors

_FACTORS = tuple(name for name in Tensors._fields if name.startswith("lora_"))


def create_matrix(
    layer: paddle.nn.Layer, name: str, shape: Sequence[int], attr: paddle.ParamAttr, dtype: str
) -> paddle.Tensor:
    """Xavier-uniform by the last two axes: Paddle would take a stack of matrices for a convolution's filter."""
    attr = copy.copy(attr)
    attr.name = attr.name and f"{attr.name}.{name}"
    limit = (6 / (shape[-2] + shape[-1])) ** 0.5
    return layer.create_parameter(shape, attr, dtype, default_initializer=paddle.nn.initializer.Uniform(-limit, limit))


class Router(ExactBufferLayer):
    """Tokens to float32 logits, whatever the weights' dtype: 16 bits would tie experts that differ."""

    def __init__(
        self, hidden_size: int, num_experts: int, has_bias: bool, attr: paddle.ParamAttr, dtype: str, keeps_dtype: bool
    ) -> None:
        super().__init__(dtype, exact_parameters=keeps_dtype)
        self.weight = create_matrix(self, "router.weight", [hidden_size, num_experts], attr, dtype)
        self.bias = self.create_parameter([num_experts], dtype=dtype, is_bias=True) if has_bias else None

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return router_logits(x, self.weight, self.bias)


class SharedExpert(ExpertMatrices):
    """An expert that every token visits, weighted by sigmoid(x @ gate) if it has a gate."""

    num_experts, b1 = 1, None  # calibration treats it as a layer of one expert

    def __init__(
        self,
        w1_shape: list[int],
        w2_shape: list[int],
        activation: str | Activation,
        has_gate: bool,
        attr: paddle.ParamAttr,
        dtype: str,
    ) -> None:
        super().__init__(activation, dtype)
        self.hidden_size, self.gated = w1_shape[0], w1_shape[1] != w2_shape[0]
        self._shapes = {"w1": w1_shape, "w2": w2_shape, "row_order": [1, w1_shape[0]]}
        self.w1 = create_matrix(self, "shared.w1", w1_shape, attr, dtype)
        self.w2 = create_matrix(self, "shared.w2", w2_shape, attr, dtype)
        self.gate = create_matrix(self, "shared.gate", [w1_shape[0], 1], attr, dtype) if has_gate else None

    def forward(self, x: paddle.Tensor, routed: paddle.Tensor, lora: Any = None, gate: Any = None) -> paddle.Tensor:
        """Return `routed` plus this expert's result. `lora` is a LoRA for one expert, and `gate` replaces its own."""
        (name, bits), (w1_format, w2_format) = name_and_bits(self.activation), self.op_formats()
        options = Options(name, bits, w1_format, w2_format, *((None, lora[4]) if lora else ()))
        gate, factors = self.gate if gate is None else gate, lora[:4] if lora else ()
        return _add_shared(routed, x, self.w1, self.w2, gate, self.row_order, options, *factors)

    def expert_tensors(self) -> dict[str, Weight]:
        """w1 and w2, each with an expert axis."""
        return {name: _stacked(self._weight(name)) for name in QUANTIZABLE}

    def adopt(self, weights: Mapping[str, Weight]) -> None:
        """Take over the memory of "shared.w1" and "shared.w2", and copy any "shared.row_order"."""
        for name in QUANTIZABLE:
            weight = weights[f"shared.{name}"]
            shape = self._stack_shape(name) if isinstance(weight, QuantizedWeight) else self._shapes[name]
            require_like(f"shared.{name}", weight, shape, self.dtype)
            self._adopt(name, weight)
        if (order := weights.get("shared.row_order")) is not None:
            order = checked_order("shared.row_order", order, self._formats["w1"], self._shapes["row_order"])
        self._set_companion("row_order", order)


def check_tokens(x: paddle.Tensor, hidden_size: int) -> None:
    """matmul's own errors would not name the argument, and an op's come only when a graph runs."""
    require_tensors(x=x)
    if dtype_name(x) not in FLOATS:
        raise ValueError(f"x is {dtype_name(x)} but must be float32, float16 or bfloat16")
    if not x.shape or x.shape[-1] not in (hidden_size, -1):
        raise ValueError(f"x has shape {list(x.shape)} but must have shape [..., {hidden_size}]")


@traced_whole
def router_logits(x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor | None) -> paddle.Tensor:
    check_tokens(x, weight.shape[0])
    if too_empty(x):
        return paddle.empty([*x.shape[:-1], weight.shape[1]], "float32")
    with no_auto_cast():
        logits = paddle.matmul(widened(x), widened(weight))
        return logits if bias is None else logits + widened(bias)


def shared_routing(x: paddle.Tensor, gate: paddle.Tensor | None) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The weights and ids that send every token to expert 0."""
    with no_auto_cast():
        if gate is not None:
            return route(router_logits(x, gate, None), 1, scoring="sigmoid", renormalize=False)
        ids = full_like(x[..., :1], 0, paddle.int32)
        return full_like(ids, 1, paddle.float32), ids


def _stacked(weight: Weight) -> Weight:
    if isinstance(weight, QuantizedWeight) or dtype_name(weight) == "uint8":
        return weight
    with no_auto_cast():
        return weight.reshape([1, *weight.shape])


@traced_whole
def _add_shared(
    routed: paddle.Tensor,
    x: paddle.Tensor,
    w1: paddle.Tensor,
    w2: paddle.Tensor,
    gate: paddle.Tensor | None,
    order: paddle.Tensor | None,
    options: Options,
    *factors: paddle.Tensor,
) -> paddle.Tensor:
    if too_empty(x):
        return routed
    tensors = Tensors(x, _stacked(w1), _stacked(w2), *shared_routing(x, gate))
    tensors = tensors._replace(**dict(zip(_FACTORS, factors, strict=False)))
    if order is None:
        shared = run_fused_moe(tensors, options)
    else:
        shared = sum_pairs(run_fused_moe(pairs_in_order(tensors, order), options))
    with no_auto_cast():
        return paddle.add_n([routed, shared])  # unlike add, it takes 16 bits on the CPU
