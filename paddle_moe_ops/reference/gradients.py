"""The gradients of route and fused_moe."""

from typing import Any

import numpy as np

from paddle_moe_ops.reference.activations import activate, activate_grad
from paddle_moe_ops.reference.fused_moe import Formats, Lora, adapter_updates
from paddle_moe_ops.reference.route import score, sigmoid
from paddle_moe_ops.reference.scaled import float_tokens


def route_grad(
    logits: np.ndarray,
    ids: np.ndarray,
    weights_grad: np.ndarray,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
) -> np.ndarray:
    """Return the float64 gradient of the logits, given the experts that were chosen."""
    scores = score(logits.astype(np.float64), scoring)
    chosen, chosen_grad = np.take_along_axis(scores, ids, -1), weights_grad.astype(np.float64) * scale
    if renormalize:
        total = chosen.sum(-1, keepdims=True)
        floored = (total < 1e-12) & (scoring == "softmax")
        total = np.maximum(total, 1e-12) if scoring == "softmax" else total + 1e-20
        chosen_grad = (chosen_grad - ~floored * (chosen_grad * chosen / total).sum(-1, keepdims=True)) / total
    scores_grad = np.zeros_like(scores)
    np.put_along_axis(scores_grad, ids, chosen_grad, -1)
    if scoring == "softmax":
        return scores * (scores_grad - (scores_grad * scores).sum(-1, keepdims=True))
    return scores_grad * scores * sigmoid(-logits.astype(np.float64)) if scoring == "sigmoid" else scores_grad


def fused_moe_grad(
    x: np.ndarray,
    w1: np.ndarray,
    w2: np.ndarray,
    topk_weights: np.ndarray,
    topk_ids: np.ndarray,
    y_grad: np.ndarray,
    *,
    activation: Any = "silu",
    b1: np.ndarray | None = None,
    b2: np.ndarray | None = None,
    formats: Formats = (None, None),
    x_scale: np.ndarray | None = None,
    smooth_scale: np.ndarray | None = None,
    lora: Lora | None = None,
) -> dict[str, np.ndarray]:
    """Return the float64 gradient of x, w1, w2, topk_weights, each bias given and any "lora.a1" and so on, by name.

    They pass straight through the quantisation of an 8-bit product's input.
    """
    inputs = {"x": x, "w1": w1, "w2": w2, "topk_weights": topk_weights, "b1": b1, "b2": b2}
    inputs |= dict(zip(("lora.a1", "lora.b1", "lora.a2", "lora.b2"), lora[:4] if lora else (), strict=False))
    grads = {name: np.zeros(value.shape) for name, value in inputs.items() if value is not None}
    hidden, top_k, gated = x.shape[-1], topk_ids.shape[-1], w1.shape[2] != w2.shape[1]
    ids, all_tokens = topk_ids.ravel(), float_tokens(x, x_scale, formats[0])
    for expert in np.unique(ids[(ids >= 0) & (ids < len(w1))]):
        pairs = np.flatnonzero(ids == expert)
        tokens, upstream = all_tokens[pairs // top_k], y_grad.reshape(-1, hidden)[pairs // top_k].astype(np.float64)
        first, second = w1[expert].astype(np.float64), w2[expert].astype(np.float64)
        update1, update2 = (0 * first, 0 * second) if lora is None else adapter_updates(lora, expert)
        exact_tokens = tokens if lora is None else x.reshape(-1, hidden)[pairs // top_k].astype(np.float64)
        u = tokens @ first + exact_tokens @ update1 + (0 if b1 is None else b1[expert].astype(np.float64))
        factors = 1 if smooth_scale is None else smooth_scale[expert].astype(np.float64)
        activated = activate(u, activation, gated)
        result = activated * factors @ second + activated @ update2
        result += 0 if b2 is None else b2[expert].astype(np.float64)

        result_grad = upstream * topk_weights.ravel()[pairs, None].astype(np.float64)
        u_grad = activate_grad(u, result_grad @ second.T * factors + result_grad @ update2.T, activation, gated)
        grads["topk_weights"].ravel()[pairs] = (upstream * result).sum(-1)
        np.add.at(grads["x"].reshape(-1, hidden), pairs // top_k, u_grad @ (first + update1).T)
        grads["w1"][expert], grads["w2"][expert] = tokens.T @ u_grad, (activated * factors).T @ result_grad
        if lora is not None:
            for product, update_grad in ((1, exact_tokens.T @ u_grad), (2, activated.T @ result_grad)):
                a, b = (factor[expert].astype(np.float64) for factor in (lora[:2] if product == 1 else lora[2:4]))
                grads[f"lora.a{product}"][expert] = lora[4] * update_grad @ b.T
                grads[f"lora.b{product}"][expert] = lora[4] * a.T @ update_grad
        if b1 is not None:
            grads["b1"][expert] = u_grad.sum(0)
        if b2 is not None:
            grads["b2"][expert] = result_grad.sum(0)
    return grads
