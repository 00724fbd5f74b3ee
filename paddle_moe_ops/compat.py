"""Functions that Paddle has removed, argument for argument."""

import math

import paddle

from paddle_moe_ops._paddle.calls import too_empty
from paddle_moe_ops._paddle.dtypes import FLOATS, dtype_name
from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops.formats import FORMATS, GROUP_ROWS
from paddle_moe_ops.nn.parts import router_logits
from paddle_moe_ops.ops.arguments import choice, flag, integer, require_tensors
from paddle_moe_ops.ops.fused_call import Options, run_fused_moe
from paddle_moe_ops.ops.route import MAX_TOP_K, route
from paddle_moe_ops.ops.shuffle import shuffled
from paddle_moe_ops.ops.signature import Tensors

__all__ = ["fused_moe"]

_QUANT_METHODS = {"None": None, "weight_only_int8": "wint8", "weight_only_int4": "wint4"}


@traced_whole
def fused_moe(
    x: paddle.Tensor,
    gate_weight: paddle.Tensor,
    ffn1_weight: paddle.Tensor,
    ffn2_weight: paddle.Tensor,
    ffn1_bias: paddle.Tensor | None = None,
    ffn1_scale: paddle.Tensor | None = None,
    ffn2_bias: paddle.Tensor | None = None,
    ffn2_scale: paddle.Tensor | None = None,
    quant_method: str = "None",
    moe_topk: int = 2,
    norm_topk_prob: bool = True,
    group_moe: bool = False,
) -> paddle.Tensor:
    """`paddle.incubate.nn.functional.fused_moe` of Paddle 3.0: a softmax router and gated SiLU experts.

    Args:
        x: [..., H] in float32, float16 or bfloat16.
        gate_weight: [H, E], the router's matrix.
        ffn1_weight: [E, H, 2I], gate first. If quantised, each expert's int8 bytes from `weight_quantize`.
        ffn2_weight: [E, I, H], likewise.
        ffn1_bias: [E, 1, 2I].
        ffn1_scale: [E, 2I], for quantised weights.
        ffn2_bias: [E, 1, H].
        ffn2_scale: [E, H], for quantised weights.
        quant_method: "None", "weight_only_int8" or "weight_only_int4".
        moe_topk: experts per token.
        norm_topk_prob: divide the chosen scores by their sum.
        group_moe: cut the experts into `moe_topk` equal runs, take a softmax in each, and choose each one's best.

    Returns:
        A tensor of x's shape and dtype.
    """
    require_tensors(x=x, gate_weight=gate_weight, ffn1_weight=ffn1_weight, ffn2_weight=ffn2_weight)
    choice("quant_method", quant_method, list(_QUANT_METHODS))
    if len(gate_weight.shape) != 2 or dtype_name(gate_weight) not in FLOATS:
        found = f"{dtype_name(gate_weight)} of shape {list(gate_weight.shape)}"
        raise ValueError(f"gate_weight is {found} but must be the router's float matrix, of shape [hidden, experts]")
    experts = gate_weight.shape[1]
    top_k = integer("moe_topk", moe_topk, 1, min(experts, MAX_TOP_K))
    renormalize, grouped = flag("norm_topk_prob", norm_topk_prob), flag("group_moe", group_moe)
    if grouped and experts % top_k:
        raise ValueError(f"moe_topk is {top_k} but must divide the {experts} experts, since group_moe is True")
    w1, w1_format = _weight("ffn1", ffn1_weight, ffn1_scale, quant_method, experts)
    w2, w2_format = _weight("ffn2", ffn2_weight, ffn2_scale, quant_method, experts)
    b1, b2 = _bias("ffn1_bias", ffn1_bias), _bias("ffn2_bias", ffn2_bias)

    logits = router_logits(x, gate_weight, None)
    if grouped and not too_empty(logits):
        weights, ids = _route_in_runs(logits, top_k, renormalize)
    else:
        weights, ids = route(logits, top_k, renormalize=renormalize)
    return run_fused_moe(Tensors(x, w1, w2, weights, ids, b1, b2), Options("silu", [], w1_format, w2_format))


def _route_in_runs(logits: paddle.Tensor, runs: int, renormalize: bool) -> tuple[paddle.Tensor, paddle.Tensor]:
    experts = logits.shape[-1]
    weights, ids = route(paddle.stack(paddle.split(logits, runs, -1), -2), 1, renormalize=False)
    weights, ids = weights.squeeze(-1), ids.squeeze(-1) + paddle.arange(0, experts, experts // runs, "int32")
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids


def _weight(
    stem: str, weight: paddle.Tensor, scale: paddle.Tensor | None, quant_method: str, experts: int
) -> tuple[paddle.Tensor, list[int]]:
    """The tensor and the format that `run_fused_moe` takes."""
    shape, format = list(weight.shape), _QUANT_METHODS[quant_method]
    if len(shape) != 3 or shape[0] != experts:
        raise ValueError(
            f"{stem}_weight has shape {shape} but must hold a matrix for each of gate_weight's {experts} experts"
        )
    wanted = ("int8", "uint8") if format else FLOATS
    if dtype_name(weight) not in wanted:
        raise ValueError(
            f"{stem}_weight is {dtype_name(weight)} but must be {' or '.join(wanted)} for quant_method {quant_method!r}"
        )
    if format is None:
        return weight, []

    require_tensors(**{f"{stem}_scale": scale})
    assert scale is not None
    columns = scale.shape[-1] if scale.shape else 0
    if (
        list(scale.shape) not in ([experts, columns], [experts, 1, columns])
        or columns < 1
        or dtype_name(scale) not in FLOATS
    ):
        found = f"{dtype_name(scale)} of shape {list(scale.shape)}"
        raise ValueError(f"{stem}_scale is {found} but must be floats of shape [{experts}, columns]")
    width = columns * FORMATS[format].qweight_rows // GROUP_ROWS
    rows = math.prod(shape[1:]) // max(width, 1)
    if columns % 4 or rows % GROUP_ROWS or not rows or shape[1:] not in ([rows, width], [width, rows]):
        raise ValueError(
            f"{stem}_weight has shape {shape} and {stem}_scale has {columns} columns, but {quant_method} needs shape "
            f"[{experts}, rows, {width}], with rows a multiple of {GROUP_ROWS} and columns one of 4"
        )
    op_attribute = list(FORMATS[format].layouts(rows, columns)[0].op_attribute)
    return shuffled(weight, scale, op_attribute), op_attribute


def _bias(name: str, bias: paddle.Tensor | None) -> paddle.Tensor | None:
    if bias is None:
        return None
    require_tensors(**{name: bias})
    shape = list(bias.shape)
    return bias.reshape([shape[0], shape[2]]) if len(shape) == 3 and shape[1] == 1 else bias
