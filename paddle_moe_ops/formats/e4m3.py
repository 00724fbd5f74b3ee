"""Arrays of 8-bit floats. NumPy is slow on them, so these work on their bits."""

import ml_dtypes
import numpy as np

from paddle_moe_ops.formats.arrays import require_finite

TYPE, LARGEST = np.dtype(ml_dtypes.float8_e4m3fn).name, 448
VALUES = np.arange(256, dtype=np.uint8).view(TYPE).astype(np.float32)


def widened(array: np.ndarray) -> np.ndarray:
    return VALUES.take(array.view(np.uint8))


def nearest(values: np.ndarray) -> np.ndarray:
    return values.clip(-LARGEST, LARGEST).astype(TYPE)


def require_numbers(array: np.ndarray, name: str, expert: int) -> None:
    if (array.view(np.uint8) & 0x7F).max() == 0x7F:
        require_finite(array, name, expert)
