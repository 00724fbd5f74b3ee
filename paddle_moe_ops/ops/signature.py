"""The inputs and attributes of the fused ops. Exported graphs hold their names and order, so those are frozen.

The build loads this file by itself, and renders from it the ops' registrations and the same two records in C++. So it
imports nothing of ours or Paddle's.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

Differentiable = Annotated[Any, "a tensor that has a gradient"]
Constant = Annotated[Any, "a tensor that has none"]


class Tensors(NamedTuple):
    """`fused_moe` and `nn.MoE` say what each means. One with a default is optional."""

    x: Differentiable
    w1: Differentiable  # or a quantised weight's data
    w2: Differentiable
    topk_weights: Differentiable  # these two are absent if there is a router
    topk_ids: Constant
    b1: Differentiable = None
    b2: Differentiable = None
    expert_mask: Constant = None
    num_tokens: Constant = None
    x_scale: Constant = None
    smooth_scale: Constant = None
    # The rest are pmo_moe_block's alone.
    lora_a1: Differentiable = None
    lora_b1: Differentiable = None
    lora_a2: Differentiable = None
    lora_b2: Differentiable = None
    router_weight: Differentiable = None
    router_bias: Differentiable = None
    selection_bias: Constant = None
    token_mask: Constant = None
    shared_w1: Differentiable = None
    shared_w2: Differentiable = None
    shared_gate: Differentiable = None
    router_x: Differentiable = None  # what the router and the shared gate read in place of x, as under auto_cast


class Attributes(NamedTuple):
    activation: int  # its id
    w1_format: Sequence[int]  # [id, layout version, K, N], or empty for a plain tensor
    w2_format: Sequence[int]
    out_dtype: int  # 0 for the dtype of x, or 1 + a DType
    # A bit for each of DIFFERENTIABLE. With none, no pre-activation is kept; a backward pass through such a graph
    # computes it again, and gives every gradient.
    wanted_gradients: int
    # 16 if x was exported in 16 bits, else 0; then the float32 bits of the activation's parameters. It may end early.
    options: Sequence[int]
    # The rest are pmo_moe_block's alone. A later release may add to the ends of the last two.
    shared_w1_format: Sequence[int] = ()
    shared_w2_format: Sequence[int] = ()
    top_k: int = 0  # with no router, only the shape of an empty gradient depends on it
    # With a router: scoring, renormalize, num_groups, top_groups, group_score, and whether Counts is wanted.
    routing: Sequence[int] = ()
    numbers: Sequence[float] = ()  # the routing's scale, and the adapters'


DIFFERENTIABLE = tuple(name for name, kind in Tensors.__annotations__.items() if kind == Differentiable)
# The backward pass does not take these, so they may be changed in place before it.
UNKEPT = ("selection_bias", "token_mask")


class Op(NamedTuple):
    """It takes the first few fields of each record."""

    name: str
    inputs: tuple[str, ...]
    optional: tuple[str, ...]
    attributes: tuple[str, ...]
    gradient_inputs: tuple[str, ...]  # what its backward pass takes of its results and their gradients


FUSED_MOE = Op(
    "pmo_fused_moe", Tensors._fields[:11], Tensors._fields[5:11], Attributes._fields[:6], ("preactivation", "y_grad")
)
MOE_BLOCK = Op(
    "pmo_moe_block",
    Tensors._fields,
    Tensors._fields[3:],
    Attributes._fields,
    (
        "logits",
        "weights",
        "ids",
        "preactivation",
        "shared_preactivation",
        "lows",
        "y_grad",
        "logits_grad",
        "weights_grad",
    ),
)
