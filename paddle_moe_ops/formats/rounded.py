"""Formats in which a weight is a level times the scale of its rows. Their encoder rounds to the nearest level."""

from abc import abstractmethod

import numpy as np

from paddle_moe_ops.formats.arrays import Packed
from paddle_moe_ops.formats.base import Format
from paddle_moe_ops.formats.table import GROUP_ROWS

_NORMALISER_RANGE = (2.0**-100, 2.0**127)


class RoundedFormat(Format):
    encoder, shrinks = "rounding", False

    @abstractmethod
    def fit_scales(self, matrix: np.ndarray, group_size: int | None) -> Packed:
        """All the public arrays but qweight, for a [K, N] matrix."""

    @abstractmethod
    def steps(self, packed: Packed, rows: int, columns: int) -> np.ndarray:
        """float32 [runs, N]: what a level is multiplied by, for each of the equal runs into which the rows are cut."""

    @abstractmethod
    def nearest_levels(self, ratios: np.ndarray) -> np.ndarray:
        """For float32 weights over their steps."""

    @abstractmethod
    def pack_levels(self, levels: np.ndarray) -> np.ndarray:
        """qweight, from [K, N]."""


def group_size_of(scale: np.ndarray, rows: int) -> int:
    """The rows that share each of [groups, N]. The last group of 128 may be short."""
    return rows // len(scale) if len(scale) >= rows // GROUP_ROWS else 2 * GROUP_ROWS


def regrouped(scale: np.ndarray, rows: int, group_size: int) -> np.ndarray:
    """The same scales, [groups, N] or [N], for groups that are no larger."""
    times = group_size_of(scale, rows) // group_size if scale.ndim == 2 else -(-rows // group_size)
    return np.atleast_2d(scale).repeat(times, axis=0)[: -(-rows // group_size)]


def reduce_groups(function: np.ufunc, values: np.ndarray, group_size: int) -> np.ndarray:
    """[groups, N] from [K, N]."""
    run = min(group_size, GROUP_ROWS)  # reduceat alone is slow
    runs = function.reduce(values.reshape(-1, run, values.shape[1]), axis=1)
    return runs if run == group_size else function.reduceat(runs, range(0, len(runs), group_size // run))


def times_steps(levels: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """[K, N] from [K, N] and [runs, N]."""
    return (levels.reshape(len(steps), -1, steps.shape[1]) * steps[:, None]).reshape(levels.shape)


def divisors(steps: np.ndarray) -> np.ndarray:
    """A step of zero gives level 0."""
    return np.where(steps > 0, steps, np.float32(np.inf))


def normaliser(steps: np.ndarray) -> np.ndarray:
    """[N]: a power of two that bounds each column's steps, for kernels that keep them in 16 bits."""
    fraction, exponent = np.frexp(np.abs(steps.astype(np.float32)).max(axis=0).clip(*_NORMALISER_RANGE))
    return np.ldexp(np.float32(1), exponent - (fraction == 0.5))
