"""Matrices stored as floats, as block-scaled fp8 or as MXFP4, all read as floats with the input axis first."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from paddle_moe_ops._paddle.dtypes import stored_type
from paddle_moe_ops.checkpoint.shards import Shards
from paddle_moe_ops.checkpoint.tensor_file import Entry
from paddle_moe_ops.formats import FLOAT_TYPES, as_floats

Index = tuple[int, ...]  # into the leading axes

_FP8_TYPES = (np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2))
_BYTES = np.arange(256, dtype=np.uint8)
_MXFP4_BLOCK = 32
_NIBBLES = np.array([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_NIBBLE_PAIRS = np.stack([_NIBBLES[_BYTES & 15], _NIBBLES[_BYTES >> 4]], axis=1)


class Matrices(NamedTuple):
    entries: tuple[Entry, ...]
    encoding: str  # the name of a float type, "fp8_block" or "mxfp4"
    read: Callable[[Index], np.ndarray]  # one [K, N] matrix; plain floats are a view of the file


def float_type(entry: Entry) -> np.dtype:
    dtype = stored_type(entry.dtype)
    if dtype not in FLOAT_TYPES:
        raise entry.fault(f"is {entry.dtype} but must be float32, float16 or bfloat16")
    return dtype


def finite_array(entry: Entry) -> np.ndarray:
    values = entry.array().view(float_type(entry))
    if not np.isfinite(values).all():
        raise entry.fault("holds NaN or infinity")
    return values


def copy_floats(target: np.ndarray, values: np.ndarray, entry: Entry) -> None:
    """Round `values`, which come from `entry`, to the type of `target`."""
    with np.errstate(over="ignore"):
        target[...] = values
    if target.dtype == np.float16 and values.dtype != np.float16 and np.isinf(target).any():
        raise entry.fault("has a value that is too large for float16; load it as bfloat16 or float32")


def find_matrices(
    shards: Shards, name: str, shape: tuple[int, ...], out_first: bool, fp8_block: tuple[int, ...]
) -> Matrices:
    """Check the tensors that stand for `name`, of shape [..., K, N], without reading them."""
    if name not in shards and f"{name}_blocks" in shards:
        return _mxfp4(shards, name, shape)
    entry = shards.entry(name, (*shape[:-2], shape[-1], shape[-2]) if out_first else shape)
    if entry.dtype in _FP8_TYPES:
        stored = _block_scaled(shards, entry, fp8_block)
    else:
        stored = Matrices((entry,), float_type(entry).name, lambda index: as_floats(entry.array()[index], name))
    return stored._replace(read=lambda index: stored.read(index).T) if out_first else stored


def _block_scaled(shards: Shards, entry: Entry, block: tuple[int, ...]) -> Matrices:
    if not block:
        raise entry.fault(f"is {entry.dtype} but config.json has no quantization_config.weight_block_size")
    rows, columns = entry.shape[-2:]
    scale = shards.entry(f"{entry.name}_scale_inv", (*entry.shape[:-2], -(-rows // block[0]), -(-columns // block[1])))
    scale_type = scale.dtype if scale.dtype == ml_dtypes.float8_e8m0fnu else float_type(scale)

    def read(index: Index) -> np.ndarray:
        values = _BYTES.view(entry.dtype).astype(np.float32)[entry.array()[index].view(np.uint8)]
        factors = scale.array()[index].view(scale_type).astype(np.float32)[:, np.arange(columns) // block[1]]
        for band, row in enumerate(factors):
            values[band * block[0] : (band + 1) * block[0]] *= row
        return values

    return Matrices((entry, scale), "fp8_block", read)


def _mxfp4(shards: Shards, name: str, shape: tuple[int, ...]) -> Matrices:
    *leading, rows, columns = shape
    grid = (*leading, columns, -(-rows // _MXFP4_BLOCK))
    blocks, scales = shards.entry(f"{name}_blocks", (*grid, _MXFP4_BLOCK // 2)), shards.entry(f"{name}_scales", grid)
    for entry in (blocks, scales):
        if entry.dtype != np.uint8:
            raise entry.fault(f"is {entry.dtype} but must be uint8")

    def read(index: Index) -> np.ndarray:
        values = _NIBBLE_PAIRS.take(blocks.array()[index], axis=0).reshape(columns, -1, _MXFP4_BLOCK)
        values *= scales.array()[index].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)[..., None]
        return values.reshape(columns, -1)[:, :rows].T

    return Matrices((blocks, scales), "mxfp4", read)
