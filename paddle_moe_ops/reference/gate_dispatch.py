"""What moe_gate_dispatch and its gradient compute."""

from typing import NamedTuple

import numpy as np


class Dispatched(NamedTuple):
    y: np.ndarray
    combine_weights: np.ndarray
    scatter_index: np.ndarray
    expert_offset: np.ndarray
    expert_id: np.ndarray
    kept: np.ndarray  # [S, k] bool; not among the operator's outputs


def moe_gate_dispatch(
    x: np.ndarray, gate_logits: np.ndarray, corr_bias: np.ndarray | None, k: int, capacity: int, use_pad: bool
) -> Dispatched:
    """Only copies and compares, so every result keeps its input's dtype."""
    tokens, experts = gate_logits.shape
    ranks = gate_logits if corr_bias is None else gate_logits + corr_bias
    ids = np.argsort(-np.where(np.isnan(ranks), -np.inf, ranks), axis=1, kind="stable")[:, :k]
    counts = np.bincount(ids.ravel(), minlength=experts)
    places = np.zeros_like(ids)
    in_queue_order = np.transpose if use_pad else np.asarray
    for expert in range(experts):
        in_queue_order(places)[in_queue_order(ids) == expert] = np.arange(counts[expert])
    kept = places < capacity
    rows = places + (ids * capacity if use_pad else (np.cumsum(counts) - counts)[ids])
    y = np.zeros((experts * capacity if use_pad else tokens * k, x.shape[1]), x.dtype)
    y[rows[kept]] = x[np.nonzero(kept)[0]]
    weights = np.where(kept, np.take_along_axis(gate_logits, ids, 1), 0)
    scatter_index = np.where(kept, rows, 0).T.astype(np.int32)
    return Dispatched(y, weights, scatter_index, np.cumsum(counts), ids.astype(np.int32), kept)


def moe_gate_dispatch_grad(
    dispatched: Dispatched, y_grad: np.ndarray, weights_grad: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the float64 gradients of x and gate_logits."""
    kept = dispatched.kept
    x_grad = np.where(kept[..., None], y_grad[dispatched.scatter_index.T].astype(np.float64), 0).sum(1)
    logits_grad = np.zeros((len(kept), len(dispatched.expert_offset)))
    np.put_along_axis(logits_grad, dispatched.expert_id, np.where(kept, weights_grad, 0), 1)
    return x_grad, logits_grad
