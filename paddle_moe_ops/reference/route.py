"""What route computes."""

import numpy as np
from numpy.typing import ArrayLike


def sigmoid(z: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -z))


def score(logits: np.ndarray, scoring: str) -> np.ndarray:
    if scoring == "softmax":
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)
    return {"sigmoid": sigmoid(logits), "none": logits}[scoring]


def _best(values: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-values, axis=-1, kind="stable")[..., :count]


def route(
    logits: ArrayLike,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: ArrayLike | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
    scale: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Return float64 weights and int32 ids, for finite logits."""
    logits = np.asarray(logits).astype(np.float64)
    scores = score(logits, scoring)
    ranks = scores if bias is None else scores + np.asarray(bias).astype(np.float64)
    if bias is None and num_groups == 1:
        ranks = logits  # the same order, with no ties by underflow
    if num_groups > 1:
        groups = ranks.reshape(*ranks.shape[:-1], num_groups, ranks.shape[-1] // num_groups)
        kept = np.zeros(groups.shape[:-1], bool)
        counted = {"top2": 2, "max": 1}[group_score]
        np.put_along_axis(kept, _best(np.sort(groups)[..., -counted:].sum(-1), top_groups), True, -1)
        ranks = np.where(kept[..., None], groups, -np.inf).reshape(ranks.shape)
    ids = _best(ranks, top_k)
    weights = np.take_along_axis(scores, ids, -1)
    if renormalize:
        total = weights.sum(-1, keepdims=True)
        weights = weights / (np.maximum(total, 1e-12) if scoring == "softmax" else total + 1e-20)
    return weights * scale, ids.astype(np.int32)
