"""A copy of a GraniteMoE checkpoint whose routed experts have been through one of llama.cpp's formats and back.

The copy keeps the checkpoint's float type, so our own code can score it.
"""

import argparse
import os
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes  # noqa: F401  (it lets safetensors read bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file
from tqdm import tqdm

from benchmarks.ggml_types import GgmlType

TYPES = ("IQ2_XS", "Q2_K", "IQ3_XXS", "Q4_K")
RoundTrip = Callable[[np.ndarray, np.ndarray], np.ndarray]  # a matrix [N, K] and its importance [K] to a matrix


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
