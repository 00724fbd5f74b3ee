"""CK-tile's moe_sorting."""

import paddle

from paddle_moe_ops._paddle.calls import call_without_gradient
from paddle_moe_ops._paddle.dtypes import widened
from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops.ops.arguments import constant, integer, optional_constant, require_tensors
from paddle_moe_ops.ops.route import MAX_EXPERTS


@traced_whole
def moe_sorting(
    topk_ids: paddle.Tensor,
    topk_weights: paddle.Tensor,
    num_experts: int,
    block_m: int,
    *,
    expert_mask: paddle.Tensor | None = None,
    num_tokens: paddle.Tensor | None = None,
) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor, paddle.Tensor]:
    """List each expert's pairs by rising token, padded to a multiple of `block_m`, for a grouped kernel of your own.

    Args:
        topk_ids: [..., k] in int32 or int64, for S tokens in all. An id outside [0, E) is left out.
        topk_weights: [..., k] in float32 or a 16-bit float. It gets no gradient.
        num_experts: E, the number of all experts.
        block_m: B, the entries in a block.
        expert_mask: [E], as in `fused_moe`.
        num_tokens: [1], as in `fused_moe`; the padding then holds it in place of S.

    Returns:
        With N = S k + E B - min(k, E):
        sorted_token_ids: [N] int32, token | slot << 24. Padding is S | k << 24.
        sorted_weights: [N] float32. Padding is 0.
        sorted_expert_ids: [ceil(N / B)] int32, each block's local expert; -1 after the used blocks.
        num_sorted_tiles: [1] int32, the number of used entries with their padding.
    """
    require_tensors(topk_ids=topk_ids, topk_weights=topk_weights)
    token_ids, weights, expert_ids, used = call_without_gradient(
        "pmo_moe_sorting",
        constant(topk_ids),
        constant(widened(topk_weights)),
        optional_constant("expert_mask", expert_mask),
        optional_constant("num_tokens", num_tokens),
        integer("num_experts", num_experts, 1, MAX_EXPERTS),
        integer("block_m", block_m),
        [],
    )
    return token_ids, weights, expert_ids, used
