"""A copy of a GraniteMoE checkpoint whose routed experts have been through one of llama.cpp's formats and back.

The copy keeps the checkpoint's float type, so our own code can score it.
"""

import argparse
import ctypes
import os
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import ml_dtypes  # noqa: F401  (it lets safetensors read bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file
from tqdm import tqdm

TYPES = {"IQ2_XS": 17, "Q2_K": 10, "IQ3_XXS": 18, "Q4_K": 12}  # ggml.h's enum, which GGUF files store
RoundTrip = Callable[[np.ndarray, np.ndarray], np.ndarray]  # a matrix [N, K] and its importance [K] to a matrix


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
        ggml, self._id = ctypes.CDLL(str(library)), TYPES[name]
        ggml.ggml_get_type_traits.restype = ctypes.POINTER(_Traits)
        self._traits, self._quantize = ggml.ggml_get_type_traits(self._id).contents, ggml.ggml_quantize_chunk
        self._quantize.argtypes = c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p
        if self._traits.name.decode().upper() != name:
            raise ValueError(f"{library}: its type {self._id} is {self._traits.name.decode()} but must be {name}")
        self.bits = 8 * self._traits.block_bytes / self._traits.block_weights

    def round_trip(self, matrix: np.ndarray, importance: np.ndarray) -> np.ndarray:
        if matrix.shape[1] % self._traits.block_weights:
            raise ValueError(f"K is {matrix.shape[1]} but must be a multiple of {self._traits.block_weights}")
        values, importance = (np.array(each, np.float32, order="C") for each in (matrix, importance))
        blocks = np.empty(int(values.size * self.bits / 8), np.uint8)
        self._quantize(self._id, values.ctypes.data, blocks.ctypes.data, 0, *values.shape, importance.ctypes.data)
        self._traits.to_float(blocks.ctypes.data, values.ctypes.data, values.size)
        return values


def write_copy(source: Path, target: Path, importance: Mapping[str, np.ndarray], round_trip: RoundTrip) -> None:
    """Each tensor [E, N, K] that `importance` names is changed. `target` appears only once it is whole."""
    partial = target.with_name(f"{target.name}.partial")
    shutil.copytree(source, partial, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for file in source.glob("*.safetensors"):
            tensors = load_file(file)
            for name in tqdm(sorted(tensors.keys() & importance.keys()), target.name, unit="tensor", leave=False):
                tensors[name] = np.array([*pool.map(round_trip, tensors[name], importance[name])], tensors[name].dtype)
            save_file(tensors, partial / file.name)
    partial.rename(target)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.granite.ggml_experts", description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("type", choices=TYPES)
    parser.add_argument("importance", type=Path, help="from python -m benchmarks.granite.importance")
    parser.add_argument("library", type=Path, help="libggml-base.so")
    options = parser.parse_args()
    round_trip = GgmlType(options.library, options.type).round_trip
    write_copy(options.source, options.target, dict(np.load(options.importance)), round_trip)


if __name__ == "__main__":
    main()
