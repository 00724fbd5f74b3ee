"""Converts a checkpoint's experts, one layer at a time. Each layer becomes a shard, which a later run can keep."""

import hashlib
import json
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle
from safetensors.numpy import save_file
from tqdm import tqdm

from paddle_moe_ops.checkpoint.calibration_file import CalibrationFile
from paddle_moe_ops.checkpoint.config import CONFIG
from paddle_moe_ops.checkpoint.destination import RECIPE, Destination, shard_name
from paddle_moe_ops.checkpoint.encode_layer import encode_layer
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.quantization import FORMAT_VERSION, PROJECTIONS, Formats, converted_config
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.source import INDEX
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from paddle_moe_ops.checkpoint.tensor_file import Entry, TensorFile
from paddle_moe_ops.formats import FORMATS


class Outcome(NamedTuple):
    errors: dict[int, float]  # by layer: the relative error of the routed experts' output
    resumed: int  # layers that an earlier run had finished
    set_aside: Path | None  # the folder that took the files that were in the way


class Conversion:
    """Making one checks all that can be checked without reading the weights, and writes nothing."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        folder: Path,
        formats: Formats,
        *,
        k_order: str = "natural",
        calibration: Path | None = None,
        overwrite: bool = False,
    ) -> None:
        if checkpoint.quantization.formats:
            raise CheckpointError(checkpoint.config.path, "is already quantised; convert the original instead")
        if not formats:
            raise ValueError("every projection is kept as it is, so there is nothing to convert")
        self._checkpoint, self._formats, self._k_order = checkpoint, formats, k_order
        self._destination = Destination(folder, checkpoint.source.folder, overwrite)  # before a download, not after
        for (_, weight), format in formats.items():
            try:
                FORMATS[format].check_shape(checkpoint.expert_shapes[weight], PROJECTIONS[weight])
            except ValueError as error:
                raise CheckpointError(checkpoint.config.path, str(error)) from error
        layers = sorted({layer for layer, _ in formats})
        hidden = checkpoint.settings["hidden_size"]
        self._states = calibration and CalibrationFile(calibration, layers, checkpoint.num_layers, hidden)
        self._layers = {layer: StoredLayer(checkpoint, layer) for layer in checkpoint.moe_layers}
        self._shards = _group_by_layer(checkpoint)
        self._companions = checkpoint.source.companions()
        self._names = {layer: shard_name(i, len(self._shards)) for i, layer in enumerate(self._shards, start=1)}
        inputs = [checkpoint.config.path, *(file.path for file in checkpoint.shards.files()), *self._companions]
        self._destination.require_apart(inputs)
        self._destination.in_the_way(list(self._names.values()), self._companions)

    def run(self) -> Outcome:
        resumed = set()
        with self._destination.claimed():
            with tqdm(self._names.items(), desc="converting", unit="shard") as shards:
                for layer, name in shards:
                    recipe = self._recipe(layer)
                    if self._is_staged(name, recipe):
                        resumed.add(layer)
                    else:
                        self._write_shard(layer, name, recipe)
            files = {layer: TensorFile(self._destination.staging / name) for layer, name in self._names.items()}
            self._write_descriptions(list(files.values()))
            set_aside = self._destination.publish(list(self._names.values()), self._companions)
        errors = {layer: float(files[layer].metadata["output_error"]) for layer, _ in self._formats}
        return Outcome(errors, len(errors.keys() & resumed), set_aside)

    def _layer_formats(self, layer: int | None) -> dict[str, str]:
        return {weight: format for (number, weight), format in self._formats.items() if number == layer}

    def _recipe(self, layer: int | None) -> str:
        """Stands for all that decides a shard's bytes. Names, sizes and times of files do not tell two models apart."""
        entries, config = self._shards[layer], self._checkpoint.config.top.values
        tensors = [(entry.name, entry.dtype.name, entry.shape) for entry in entries]
        states = self._states and self._states.digests.get(layer)
        options = [self._layer_formats(layer), self._k_order, states, paddle.get_device().partition(":")[0]]
        digest = hashlib.sha256(json.dumps([FORMAT_VERSION, config, tensors, options]).encode())
        for entry in entries:
            digest.update(entry.array().reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def _is_staged(self, name: str, recipe: str) -> bool:
        try:
            return TensorFile(self._destination.staging / name).metadata.get(RECIPE) == recipe
        except CheckpointError:
            return False

    def _write_shard(self, layer: int | None, name: str, recipe: str) -> None:
        tensors, replaced, metadata = {}, set(), {"format": "np", RECIPE: recipe}
        if layer is not None and (formats := self._layer_formats(layer)):
            stored = self._layers[layer]
            states = self._states.states(layer) if self._states else None
            tensors, error = encode_layer(stored, formats, self._k_order, states)
            replaced = {entry for weight in formats for entry in stored.projections[weight].entries}
            metadata["output_error"] = repr(error)
        tensors |= {entry.name: entry.array() for entry in self._shards[layer] if entry not in replaced}
        self._destination.write(name, lambda path: save_file(tensors, path, metadata))

    def _write_descriptions(self, files: list[TensorFile]) -> None:
        checkpoint = self._checkpoint
        entries = [file.entry(name) for file in files for name in file.names]
        index = {
            "metadata": {"total_size": sum(entry.nbytes for entry in entries)},
            "weight_map": {entry.name: entry.file.path.name for entry in entries},
        }
        quantization = replace(
            checkpoint.quantization,
            formats=self._formats,
            k_order=self._k_order,
            naming=checkpoint.naming,
            dtype=self._layers[checkpoint.moe_layers[0]].dtype,
            calibrated=bool(self._states),
        )
        self._destination.write(INDEX, partial(_write_json, index))
        self._destination.write(CONFIG, partial(_write_json, converted_config(checkpoint.config, quantization)))


def _group_by_layer(checkpoint: Checkpoint) -> dict[int | None, list[Entry]]:
    """Tensors outside the decoder layers come first, under None."""
    pattern = re.compile(rf"{re.escape(checkpoint.root)}layers\.(\d+)\.")
    groups = defaultdict(list)
    for entry in checkpoint.shards.entries():
        match = pattern.match(entry.name)
        groups[int(match[1]) if match else None].append(entry)
    return dict(sorted(groups.items(), key=lambda group: -1 if group[0] is None else group[0]))


def _write_json(value: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
