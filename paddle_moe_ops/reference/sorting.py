"""What moe_sorting computes."""

import numpy as np

from paddle_moe_ops.reference.local_ids import local_ids


def moe_sorting(
    topk_ids: np.ndarray,
    topk_weights: np.ndarray,
    num_experts: int,
    block_m: int,
    *,
    expert_mask: np.ndarray | None = None,
    num_tokens: int | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    top_k = topk_ids.shape[-1]
    ids = local_ids(topk_ids, num_experts, expert_mask, num_tokens).reshape(-1, top_k)
    count = len(ids) if num_tokens is None else min(max(num_tokens, 0), len(ids))
    entries = ids.size + num_experts * block_m - min(top_k, num_experts)
    token_ids = np.full(entries, count | top_k << 24, np.uint32)
    weights, expert_ids = np.zeros(entries, np.float32), np.full(-(-entries // block_m), -1, np.int32)
    used = 0
    for expert in np.unique(ids[ids >= 0]):
        tokens, slots = np.nonzero(ids == expert)
        token_ids[used:][: len(tokens)] = tokens | slots << 24
        weights[used:][: len(tokens)] = topk_weights.reshape(ids.shape)[tokens, slots]
        blocks = -(-len(tokens) // block_m)
        expert_ids[used // block_m :][:blocks] = expert
        used += blocks * block_m
    return token_ids.view(np.int32), weights, expert_ids, np.array([used], np.int32)
