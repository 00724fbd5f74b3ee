"""llama.cpp's formats, through its libggml-base.so."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

IDS = {"BF16": 30, "IQ2_XS": 17, "Q2_K": 10, "IQ3_XXS": 18, "Q4_K": 12, "MXFP4": 39, "NVFP4": 40}  # ggml.h's enum


class _Traits(ctypes.Structure):
    """The start of ggml_type_traits."""

    _fields_ = (
        ("name", c_char_p),
        ("block_weights", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


class GgmlType:
    def __init__(self, library: Path, name: str) -> None:
        ggml, self.id = ctypes.CDLL(str(library)), IDS[name]
        ggml.ggml_get_type_traits.restype = ctypes.POINTER(_Traits)
        self._traits, self._quantize = ggml.ggml_get_type_traits(self.id).contents, ggml.ggml_quantize_chunk
        self._quantize.argtypes = c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p
        if self._traits.name.decode().upper() != name:
            raise ValueError(f"{library}: its type {self.id} is {self._traits.name.decode()} but must be {name}")
        self.bits = 8 * self._traits.block_bytes / self._traits.block_weights

    def encode(self, matrix: np.ndarray, importance: np.ndarray) -> np.ndarray:
        """The bytes of an [N, K] matrix, whose inputs have the `importance` [K]."""
        if matrix.shape[1] % self._traits.block_weights:
            raise ValueError(f"K is {matrix.shape[1]} but must be a multiple of {self._traits.block_weights}")
        values, importance = (np.array(each, np.float32, order="C") for each in (matrix, importance))
        blocks = np.empty(int(values.size * self.bits / 8), np.uint8)
        self._quantize(self.id, values.ctypes.data, blocks.ctypes.data, 0, *values.shape, importance.ctypes.data)
        return blocks

    def decode(self, blocks: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        values = np.empty(shape, np.float32)
        self._traits.to_float(blocks.ctypes.data, values.ctypes.data, values.size)
        return values

    def round_trip(self, matrix: np.ndarray, importance: np.ndarray) -> np.ndarray:
        return self.decode(self.encode(matrix, importance), matrix.shape)
