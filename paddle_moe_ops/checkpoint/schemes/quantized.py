"""The one form in which every scheme gives a matrix: codes, with a scale and perhaps a zero point for each block."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from paddle_moe_ops._paddle.dtypes import stored_type
from paddle_moe_ops.checkpoint.matrices import Index
from paddle_moe_ops.checkpoint.tensor_file import Entry

_BYTES = np.arange(256, dtype=np.uint8)
_E2M1_PAIRS = np.stack([_BYTES & 15, _BYTES >> 4], axis=1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_OUTPUTS_AT_ONCE = 128  # so that dequantising stays in the cache


class Block(NamedTuple):
    """The weights that share a scale. 0 stands for all."""

    outputs: int
    inputs: int


class Coding(NamedTuple):
    """What the tensors' headers tell of the codes."""

    format: str  # ours that has such codes, or else their type
    block: Block
    scale_type: np.dtype
    zero_points: bool = False


class Codes(NamedTuple):
    """One matrix, with its outputs first: (value - zero_point) * scale * global_scale."""

    values: np.ndarray  # [N, K] in int8 or an 8-bit float; or uint8 [N, K/2], each a pair of e2m1 codes
    scale: np.ndarray  # one for each block
    zero_point: np.ndarray | None = None  # likewise, in int8
    global_scale: float = 1


class Quantized(NamedTuple):
    """A matrix or a stack of them, checked but not read."""

    entries: tuple[Entry, ...]  # the codes first
    shape: tuple[int, int]  # N and K
    coding: Coding
    codes: Callable[[Index], Codes]
    groups: Entry | None = None  # each input's block, where a block's inputs need not be neighbours
    expanded_by_default: bool = False

    @property
    def encoding(self) -> str:
        return self.coding.format

    def order(self, index: Index) -> np.ndarray:
        """The inputs, with those of each block together."""
        return np.argsort(self._input_blocks(index), kind="stable")

    def read(self, index: Index) -> np.ndarray:
        """float32 [K, N]."""
        codes, (outputs, inputs), blocks = self.codes(index), self.shape, self._input_blocks(index)
        values, result = codes.values, np.empty(self.shape, np.float32)
        table = _E2M1_PAIRS if values.dtype == np.uint8 else _BYTES.view(values.dtype).astype(np.float32)
        scale = codes.scale.astype(np.float32) * np.float32(codes.global_scale)
        if not np.isfinite(scale).all():
            raise self.entries[0].fault("has a scale that is NaN or infinite")
        for first in range(0, outputs, _OUTPUTS_AT_ONCE):
            band = result[first : first + _OUTPUTS_AT_ONCE]
            rows = np.arange(first, first + len(band)) // (self.coding.block.outputs or outputs)
            bits = values[first : first + _OUTPUTS_AT_ONCE].view(np.uint8)
            band[...] = table.take(bits, axis=0).reshape(len(band), -1)[:, :inputs]
            if codes.zero_point is not None:
                band -= codes.zero_point[rows].take(blocks, axis=1)
            band *= scale[rows].take(blocks, axis=1)
        return result.T

    def _input_blocks(self, index: Index) -> np.ndarray:
        natural = natural_blocks(self.shape[1], self.coding.block)
        if self.groups is None:
            return natural
        if (np.sort(stated := self.groups.array()[index]) != natural).any():
            raise self.groups.fault(f"must put {self.coding.block.inputs or len(natural)} inputs in each group")
        return stated


def natural_blocks(inputs: int, block: Block) -> np.ndarray:
    return np.arange(inputs) // (block.inputs or inputs)


def scale_type(entry: Entry) -> np.dtype:
    """Writers that have no type for e8m0 save its bytes."""
    return np.dtype(ml_dtypes.float8_e8m0fnu) if entry.dtype == np.uint8 else stored_type(entry.dtype)


def scales(entry: Entry, index: Index) -> np.ndarray:
    return entry.array().view(scale_type(entry))[index]
