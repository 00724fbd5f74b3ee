"""Choosing each token's experts."""

import warnings

import paddle

from paddle_moe_ops._paddle.calls import call, call_for_results, wanted_gradients
from paddle_moe_ops._paddle.dtypes import widened
from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops.ops.arguments import choice, constant, finite, flag, integer, require_tensors

SCORINGS = ("softmax", "sigmoid", "none")  # in the order of Scoring in kernels/route/route.h
GROUP_SCORES = ("top2", "max")  # in the order of GroupScore
MAX_EXPERTS = 1024
MAX_TOP_K = 32


@traced_whole
def route(
    logits: paddle.Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: paddle.Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
    scale: float = 1.0,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Choose `top_k` experts for each token, best first; ties go to the lower number.

    Args:
        logits: [..., E] in float32, float16 or bfloat16. The arithmetic is float32.
        top_k: experts per token.
        scoring: "softmax", "sigmoid" or "none", which turns logits into scores.
        renormalize: divide the chosen scores by their sum.
        bias: [E], added to the scores for choosing only.
        num_groups: cut the experts into this many equal runs.
        top_groups: choose within this many best runs.
        group_score: rank a run by the sum of its two best ("top2"), or by its best ("max").
        scale: multiplies the weights last.

    Returns:
        weights (float32) and ids (int32), both [..., top_k].
    """
    require_tensors(logits=logits)
    checked = checked_options(top_k, scoring, renormalize, num_groups, top_groups, group_score, scale)
    weights, ids = run_route(logits, bias, *checked)
    if top_k == 1 and renormalize and wanted_gradients(logits):
        warn_of_constant_weights()
    return weights, ids


def run_route(
    logits: paddle.Tensor, bias: paddle.Tensor | None, top_k: int, options: list[int], scale: float
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Given what `checked_options` returns."""
    if bias is not None:
        require_tensors(bias=bias)
        bias = widened(constant(bias))
    options, group_rule = options[:-1], options[-1]  # SOT drops an item of `*options, group_rule`
    # Earlier releases run a graph only if its last attribute is empty.
    arguments = logits, bias, top_k, *options, scale, [group_rule] if group_rule else []
    weights, ids = (call if wanted_gradients(logits) else call_for_results)("pmo_route", *arguments)
    ids.stop_gradient = True
    return weights, ids


def checked_options(
    top_k: int, scoring: str, renormalize: bool, num_groups: int, top_groups: int, group_score: str, scale: float
) -> tuple[int, list[int], float]:
    """top_k, the next five as the ops take them, and scale."""
    options = [
        choice("scoring", scoring, SCORINGS),
        flag("renormalize", renormalize),
        integer("num_groups", num_groups, 1, MAX_EXPERTS),
        integer("top_groups", top_groups, 1, num_groups),
        choice("group_score", group_score, GROUP_SCORES),
    ]
    return integer("top_k", top_k, 1, MAX_TOP_K), options, finite("scale", scale)


def warn_of_constant_weights() -> None:
    warnings.warn(
        "with top_k=1, renormalize=True makes every routing weight the same, so the router gets no gradient "
        "through them; pass renormalize=False",
        stacklevel=3,
    )
