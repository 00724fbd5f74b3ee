"""The formats made of levels and scales: what their public arrays stand for, and how they quantise activations."""

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

_ROWS = np.arange(64)
# The columns that share a tile, and where each row lies among its column's 64 elements.
_TILES = {
    "wint4": (4, 32 * (_ROWS // 32) + 8 * (_ROWS % 8 // 2) + 4 * (_ROWS % 2) + _ROWS % 32 // 8),
    "wint8": (2, 16 * (_ROWS // 16) + 4 * (_ROWS % 8 // 2) + 2 * (_ROWS % 2) + _ROWS % 16 // 8),
}
LEVEL_TYPES = {"w8a8": np.dtype(np.int8), "fp8": np.dtype(ml_dtypes.float8_e4m3fn)}
LARGEST_LEVEL = {"wint4": 7, "wint8": 127, "w8a8": 127, "fp8": 448}


def levels(format: str, qweight: np.ndarray) -> np.ndarray:
    """One expert's [K, N]; for wint4 and wint8, with the columns that pad the last tile."""
    if format in LEVEL_TYPES:
        return qweight.view(LEVEL_TYPES[format])
    together, position = _TILES[format]
    elements, rows = qweight.view(np.uint8), qweight.shape[1]
    if format == "wint4":
        elements = np.stack([elements & 15, elements >> 4], axis=-1)
    tiles = elements.reshape(-1, rows // 64, together, 64).take(position, axis=-1)
    return (tiles - np.uint8(8 if format == "wint4" else 128)).view(np.int8).transpose(1, 3, 0, 2).reshape(rows, -1)


def decode(format: str, *, qweight: np.ndarray, scale: np.ndarray, zero_point: np.ndarray | None = None) -> np.ndarray:
    """One expert's [K, N]. The formats define their values in float32, so this result is exact."""
    values = levels(format, qweight)[:, : scale.shape[-1]].astype(np.float32)
    rows, groups = len(values), len(np.atleast_2d(scale))
    group_of_row = np.arange(rows) // next(size for size in (32, 64, 128, rows) if -(-rows // size) == groups)
    if zero_point is not None:
        values -= np.atleast_2d(zero_point)[group_of_row]
    return values * np.atleast_2d(scale).astype(np.float32)[group_of_row]


def quantize_rows(values: np.ndarray, format: str) -> tuple[np.ndarray, np.ndarray]:
    """The levels [..., K] of "w8a8" or "fp8", and their float32 scales [..., 1]: NaN for a row that is not finite."""
    values, largest = values.astype(np.float32), np.float32(LARGEST_LEVEL[format])
    with np.errstate(all="ignore"):
        scale = np.abs(values).max(axis=-1, keepdims=True) / largest
        scale[~np.isfinite(scale)] = np.nan
        ratios = np.where(scale > 0, values / scale, 0).clip(-largest, largest)
    return (np.rint(ratios) if format == "w8a8" else ratios).astype(LEVEL_TYPES[format]), scale


def as_multiplied(
    values: np.ndarray, format: str | None, dtype: DTypeLike, smooth_scale: np.ndarray | None = None
) -> np.ndarray:
    """The float64 rows that meet weights of `format` in a layer of `dtype`."""
    if format not in LEVEL_TYPES:
        return values.astype(np.float64)
    with np.errstate(all="ignore"):
        rounded = values.astype(np.float32).astype(dtype).astype(np.float32)
        quantized, scale = quantize_rows(rounded if smooth_scale is None else rounded * smooth_scale, format)
    return quantized.astype(np.float64) * scale


def float_tokens(x: np.ndarray, x_scale: np.ndarray | None, format: str | None) -> np.ndarray:
    """The float64 [tokens, H] that meet a w1 of `format`."""
    rows = x.reshape(-1, x.shape[-1])
    if x_scale is None:
        return as_multiplied(rows, format, x.dtype)
    scale = np.where(np.isfinite(x_scale), x_scale, np.nan).reshape(-1, 1)
    return rows.view(LEVEL_TYPES[str(format)]).astype(np.float64) * scale
