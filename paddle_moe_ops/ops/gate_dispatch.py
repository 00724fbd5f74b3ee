"""Copying tokens into their experts' queues, which have a capacity."""

import paddle

from paddle_moe_ops._paddle.calls import call, export_options
from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops.ops.arguments import constant, flag, integer, require_tensors
from paddle_moe_ops.ops.route import MAX_TOP_K


@traced_whole
def moe_gate_dispatch(
    x: paddle.Tensor,
    gate_logits: paddle.Tensor,
    corr_bias: paddle.Tensor | None,
    k: int,
    capacity: int,
    use_pad: bool,
    name: str | None = None,
) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor, paddle.Tensor, paddle.Tensor]:
    """Choose `k` experts for each token and copy it into their queues, dropping what exceeds `capacity`.

    Args:
        x: [S, H] in float32, float16, bfloat16 or float64.
        gate_logits: [S, E] float32 scores, used as they are: no softmax is applied.
        corr_bias: [E] float32, added to the scores for choosing only; or None.
        k: experts per token.
        capacity: the most tokens that an expert keeps.
        use_pad: give each expert `capacity` rows, and queue every first choice before any second one.
            Otherwise each pair has a row, and queues are in token order.
        name: ignored.

    Returns:
        y: [E * capacity, H] with `use_pad`, else [S * k, H]. Rows that no kept pair fills are zero.
        combine_weights: [S, k] float32, the chosen scores; 0 if dropped.
        scatter_index: [k, S] int32, each pair's row in y; 0 if dropped.
        expert_offset: [E] int64, the running count of pairs by expert, before dropping.
        expert_id: [S, k] int32, best first.
    """
    require_tensors(x=x, gate_logits=gate_logits)
    if corr_bias is not None:
        require_tensors(corr_bias=corr_bias)
        if 0 in corr_bias.shape:  # the op would take it for an absent one
            raise ValueError(f"corr_bias has shape {list(corr_bias.shape)} but must have one value for each expert")
        corr_bias = constant(corr_bias)
    y, combine_weights, *integers = call(
        "pmo_moe_gate_dispatch",
        x,
        gate_logits,
        corr_bias,
        integer("k", k, 1, MAX_TOP_K),
        integer("capacity", capacity),
        flag("use_pad", use_pad),
        export_options(x),
    )
    for tensor in integers:
        tensor.stop_gradient = True
    scatter_index, expert_offset, expert_id, _ = integers
    return y, combine_weights, scatter_index, expert_offset, expert_id
