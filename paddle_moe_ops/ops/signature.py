"""The inputs and attributes of the op pmo_fused_moe. Exported graphs hold their names and order, so those are frozen.

The build loads this file by itself, and renders from it the op's registration and the same two records in C++. So it
imports nothing of ours or Paddle's.
"""

from typing import Annotated, Any, NamedTuple

Differentiable = Annotated[Any, "a tensor that has a gradient"]
Constant = Annotated[Any, "a tensor that has none"]


class Tensors(NamedTuple):
    """`fused_moe` says what each means. One with a default is optional."""

    x: Differentiable
    w1: Differentiable  # or a quantised weight's data
    w2: Differentiable
    topk_weights: Differentiable
    topk_ids: Constant
    b1: Differentiable = None
    b2: Differentiable = None
    expert_mask: Constant = None
    num_tokens: Constant = None
    x_scale: Constant = None
    smooth_scale: Constant = None


class Attributes(NamedTuple):
    activation: int  # its id
    w1_format: list[int]  # [id, layout version, K, N], or empty for a plain tensor
    w2_format: list[int]
    out_dtype: int  # 0 for the dtype of x, or 1 + a DType
    # A bit for each of DIFFERENTIABLE. With none, no pre-activation is kept; a backward pass through such a graph
    # computes it again, and gives every gradient.
    wanted_gradients: int
    # 16 if x was exported in 16 bits, else 0; then the float32 bits of the activation's parameters. It may end early.
    options: list[int]


DIFFERENTIABLE = tuple(name for name, kind in Tensors.__annotations__.items() if kind == Differentiable)
OPTIONAL = tuple(Tensors._field_defaults)
