"""The column scales of weights whose format `shrinks`. Such a weight is on the CPU, and is changed in place."""

import numpy as np

from paddle_moe_ops._paddle import host
from paddle_moe_ops.formats import FORMATS, QuantizedWeight
from paddle_moe_ops.formats.layout import Layout

FACTORS = (0.5, 2)  # beyond these a column is mostly error, which its scale cannot mend


def column_scales(weight: QuantizedWeight) -> np.ndarray:
    """A float32 [E, N] copy."""
    layout = _layout(weight)
    return np.stack([layout.column_floats(stored)[0] for stored in host.as_array(weight.data)])


def set_column_scales(weight: QuantizedWeight, scales: np.ndarray) -> None:
    """They are rounded to the type of the public array, so that a checkpoint holds them as they are."""
    layout = _layout(weight)
    for stored, row in zip(host.as_array(weight.data), scales, strict=True):
        layout.column_floats(stored)[0] = row.astype(layout.read_header(stored).scale_type)


def unbiasing_factors(matrix: np.ndarray, decoded: np.ndarray, hessian: np.ndarray | None = None) -> np.ndarray:
    """[N]: what makes each decoded column's product, on average, as large as the original's.

    The nearest code to a column is shorter than it, by its relative squared error. An expert's output shrinks by about
    the cube of that, and a model minds the loss more than it does the little noise that making up for it adds.
    """
    peaks = np.abs(matrix := matrix.astype(np.float32)).max(axis=0)
    unit = matrix / np.where(peaks > 0, peaks, 1)  # so that no product overflows or vanishes
    probe = unit if hessian is None or not hessian.any() else hessian / hessian.max() @ unit
    with np.errstate(all="ignore"):
        factors = np.einsum("kn,kn->n", probe, unit) / np.einsum("kn,kn->n", probe, decoded / peaks)
    return np.where(factors > 0, factors, 1).clip(*FACTORS)


def _layout(weight: QuantizedWeight) -> Layout:
    (layout,) = FORMATS[weight.format].layouts(*weight.shape[1:])
    return layout
