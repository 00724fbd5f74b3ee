"""A file of calibration states: the tensor `layers.{n}`, [tokens, H], holds inputs of layer n's MoE block."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from paddle_moe_ops.checkpoint.matrices import finite_array, float_type
from paddle_moe_ops.checkpoint.tensor_file import TensorFile
from paddle_moe_ops.nn import MoE


class CalibrationFile:
    training_tokens = 0

    def __init__(self, path: Path, layers: Iterable[int], num_layers: int, hidden_size: int) -> None:
        """`layers` are those that need states."""
        file = TensorFile(path)
        known = {f"layers.{layer}" for layer in range(num_layers)}
        for name in file.names:
            if name.startswith("layers.") and name not in known:  # another model's file, or one that counts from 1
                raise file.entry(name).fault(f"names no layer of this model, whose layers are 0-{num_layers - 1}")
        self._entries = {layer: file.entry(f"layers.{layer}") for layer in layers}
        self._digests: dict[int, str] = {}
        for layer, entry in self._entries.items():
            if len(entry.shape) != 2 or not entry.shape[0] or entry.shape[1] != hidden_size:
                raise entry.fault(f"has shape {list(entry.shape)} but must be [tokens, {hidden_size}], with a token")
            states = finite_array(entry)
            self._digests[layer] = f"{states.dtype} {hashlib.sha256(states.view(np.uint8).data).hexdigest()}"
        self.tokens = max(entry.shape[0] for entry in self._entries.values())

    def digest(self, layer: int, earlier: Sequence[str]) -> str:
        return self._digests[layer]

    def inputs(self, layer: int, converted: Callable[[int], MoE]) -> np.ndarray:
        entry = self._entries[layer]
        return entry.array().view(float_type(entry))

    def trained_scales(self, converted: Callable[[int, type[MoE]], MoE]) -> dict[tuple[int, str], np.ndarray]:
        return {}  # that would take a text, and the whole model
