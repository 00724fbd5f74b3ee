"""Matrices that are stored as floats, and checks of float tensors."""

from typing import NamedTuple

import numpy as np

from paddle_moe_ops._paddle.dtypes import stored_type
from paddle_moe_ops.checkpoint.tensor_file import Entry
from paddle_moe_ops.formats import FLOAT_TYPES, as_floats

Index = tuple[int, ...]  # into the leading axes


class Floats(NamedTuple):
    """A matrix or a stack of them."""

    entries: tuple[Entry]
    encoding: str  # the name of their type
    out_first: bool

    @classmethod
    def of(cls, entry: Entry, out_first: bool) -> "Floats":
        return cls((entry,), float_type(entry).name, out_first)

    def read(self, index: Index) -> np.ndarray:
        """[K, N], as a view of the file."""
        values = as_floats(self.entries[0].array()[index], self.entries[0].name)
        return values.T if self.out_first else values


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
