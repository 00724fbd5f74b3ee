"""What moe_combine and its gradient compute, in float64."""

import numpy as np


def moe_combine(x: np.ndarray, combine_weights: np.ndarray, scatter_index: np.ndarray) -> np.ndarray:
    x, weights = x.astype(np.float64), combine_weights.astype(np.float64)
    live = (scatter_index >= 0) & (scatter_index < len(x)) & (weights != 0)
    out = np.zeros((len(weights), x.shape[1]))
    np.add.at(out, np.nonzero(live)[0], weights[live][:, None] * x[scatter_index[live]])
    return out


def moe_combine_grad(
    x: np.ndarray, combine_weights: np.ndarray, scatter_index: np.ndarray, out_grad: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradients of x and combine_weights."""
    x, weights, out_grad = (array.astype(np.float64) for array in (x, combine_weights, out_grad))
    in_range = (scatter_index >= 0) & (scatter_index < len(x))
    live = in_range & (weights != 0)
    x_grad, weights_grad = np.zeros_like(x), np.zeros_like(weights)
    np.add.at(x_grad, scatter_index[live], weights[live][:, None] * out_grad[np.nonzero(live)[0]])
    weights_grad[in_range] = (x[scatter_index[in_range]] * out_grad[np.nonzero(in_range)[0]]).sum(1)
    return x_grad, weights_grad
