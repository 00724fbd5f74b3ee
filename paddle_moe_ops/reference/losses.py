"""The router's auxiliary losses, for at least one token."""

import numpy as np

from paddle_moe_ops.reference.route import score


def load_balancing_loss(logits: np.ndarray, topk_ids: np.ndarray, *, scoring: str = "softmax") -> float:
    experts = logits.shape[-1]
    scores = score(logits.astype(np.float64), scoring).reshape(-1, experts)
    counts = np.bincount(topk_ids[(topk_ids >= 0) & (topk_ids < experts)], minlength=experts)
    return float(experts * (counts / counts.sum()) @ (scores / scores.sum(-1, keepdims=True)).mean(0))


def router_z_loss(logits: np.ndarray) -> float:
    return float(np.mean(np.logaddexp.reduce(logits.astype(np.float64), -1) ** 2))
