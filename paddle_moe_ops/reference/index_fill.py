"""What index_fill and its gradient compute."""

import numpy as np
from numpy.typing import ArrayLike


def _filled(shape: tuple[int, ...], index: np.ndarray, axis: int) -> np.ndarray:
    mask = np.zeros(shape, bool)
    np.moveaxis(mask, axis, 0)[index[(index >= -shape[axis]) & (index < shape[axis])]] = True
    return mask


def index_fill(x: np.ndarray, index: np.ndarray, axis: int, value: ArrayLike) -> np.ndarray:
    """Only copies, so the result keeps x's dtype."""
    out = x.copy()
    out[_filled(x.shape, index, axis)] = value
    return out


def index_fill_grad(index: np.ndarray, axis: int, out_grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient of x, in out_grad's dtype, and that of the value, summed in 64 bits."""
    wide = {"b": np.int64, "i": np.int64, "u": np.int64, "c": np.complex128}.get(out_grad.dtype.kind, np.float64)
    value_grad = out_grad[_filled(out_grad.shape, index, axis)].astype(wide).sum()
    return index_fill(out_grad, index, axis, 0), np.asarray(value_grad)
