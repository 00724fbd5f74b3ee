"""Turns the covariance of a matrix's inputs into the metric that the encoder's error feedback reads."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.dtypes import stored_type
from paddle_moe_ops._paddle.host import Array
from paddle_moe_ops.formats.arrays import FLOAT_TYPES, require_finite
from paddle_moe_ops.formats.base import Format
from paddle_moe_ops.formats.layout import ROW_AT
from paddle_moe_ops.formats.table import GROUP_ROWS
from paddle_moe_ops.formats.trellis import ROTATION

Hessian: TypeAlias = Array | Callable[[int], Array]
DAMPING = 0.05  # of the mean diagonal: keeps the feedback from piling error into directions that the inputs lack
ASYMMETRY = 0.02  # of the largest entry: room for sums made in 16 bits


def row_order(rows: int, k_order: str) -> np.ndarray:
    """The row that each position holds."""
    return np.arange(rows).reshape(-1, GROUP_ROWS)[:, ROW_AT[k_order]].ravel()


def metric_of(hessian: Array, name: str, rows: int, format: Format, k_order: str = "natural") -> paddle.Tensor | None:
    """`metric` of kernels/quantize/quantize.h, for the rows as the format stores them. None for all zeros."""
    matrix = _checked(hessian, name, rows)
    if not matrix.any():
        return None
    matrix.flat[:: rows + 1] += DAMPING * matrix.diagonal().mean()
    if format.forms[0].rotation:
        matrix = (ROTATION.T @ matrix.reshape(-1, GROUP_ROWS, rows)).reshape(-1, GROUP_ROWS) @ ROTATION
    if k_order != "natural":
        matrix = matrix.take(row_at := row_order(rows, k_order), 0).take(row_at, 1)
    try:  # Cholesky's factor of the reversed matrix, reversed, is the upper triangular R with R @ R.T == matrix
        factor = np.linalg.cholesky(matrix.reshape(rows, rows)[::-1, ::-1]).astype(np.float32)[::-1, ::-1]
    except np.linalg.LinAlgError:
        raise ValueError(f"{name} has a negative eigenvalue but must be a covariance, such as x.T @ x") from None
    diagonal = factor.diagonal()
    metric = factor / diagonal
    np.fill_diagonal(metric, diagonal**2)
    return host.as_tensor(metric.reshape(rows, -1, GROUP_ROWS).swapaxes(0, 1), paddle.CPUPlace())


def finite_floats(value: Array, name: str) -> np.ndarray:
    array = host.as_array(value)
    array = array.view(stored_type(array.dtype))
    if array.dtype not in (*FLOAT_TYPES, np.float64):
        raise TypeError(f"{name} is {array.dtype} but must be float64, float32, float16 or bfloat16")
    require_finite(array, name)
    return array


def _checked(hessian: Array, name: str, rows: int) -> np.ndarray:
    """A symmetric float32 copy whose largest entry is 1, or zeros."""
    host.require_array(hessian, name)
    if list(hessian.shape) != [rows, rows]:
        raise ValueError(f"{name} has shape {list(hessian.shape)} but must have shape {[rows, rows]}, that is [K, K]")
    matrix = finite_floats(hessian, name)
    matrix = matrix if matrix.itemsize > 2 else matrix.astype(np.float32)
    largest = max(matrix.max(), -matrix.min())
    matrix = (matrix / (largest or 1)).astype(np.float32, copy=False)
    skew = matrix.T - matrix
    if skew.max() > ASYMMETRY:
        raise ValueError(f"{name} is not symmetric but must be a covariance, such as x.T @ x")
    return matrix + skew / 2
