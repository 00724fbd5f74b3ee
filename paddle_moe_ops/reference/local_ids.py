"""What expert_mask and num_tokens mean."""

import numpy as np


def local_ids(
    topk_ids: np.ndarray, experts: int, expert_mask: np.ndarray | None = None, num_tokens: int | None = None
) -> np.ndarray:
    """Each pair's number among the first `experts` marked experts, or -1."""
    marked = np.arange(experts) if expert_mask is None else np.flatnonzero(expert_mask)[:experts]
    ids = np.where(np.isin(topk_ids, marked), np.searchsorted(marked, topk_ids), -1).reshape(-1, topk_ids.shape[-1])
    if num_tokens is not None:
        ids[max(num_tokens, 0) :] = -1
    return ids.reshape(topk_ids.shape).astype(np.int32)
