"""What dot_interaction and its gradient compute, in float64."""

import numpy as np


def dot_interaction(x: np.ndarray, bottom_mlp: np.ndarray | None = None) -> np.ndarray:
    x = x.astype(np.float64)
    rows, columns = np.tril_indices(x.shape[1], -1)
    lead = x[:, 0] if bottom_mlp is None else bottom_mlp.astype(np.float64)
    return np.concatenate([lead, (x @ x.transpose(0, 2, 1))[:, rows, columns]], 1)


def dot_interaction_grad(x: np.ndarray, bottom_mlp: np.ndarray | None, out_grad: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the gradient of x, and that of bottom_mlp if it is given."""
    x, out_grad = x.astype(np.float64), out_grad.astype(np.float64)
    batch, count, width = x.shape
    rows, columns = np.tril_indices(count, -1)
    symmetric = np.zeros((batch, count, count))
    symmetric[:, rows, columns] = symmetric[:, columns, rows] = out_grad[:, width:]
    x_grad = symmetric @ x
    if bottom_mlp is not None:
        return x_grad, out_grad[:, :width]
    x_grad[:, 0] += out_grad[:, :width]
    return (x_grad,)
