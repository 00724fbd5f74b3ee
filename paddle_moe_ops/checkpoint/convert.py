"""Converts a checkpoint's experts, one layer at a time. Each layer becomes a shard, which a later run can keep."""

import hashlib
import json
import re
import shutil
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.numpy import save_file
from tqdm import tqdm

from paddle_moe_ops.checkpoint.calibration_file import CalibrationFile
from paddle_moe_ops.checkpoint.config import CONFIG
from paddle_moe_ops.checkpoint.destination import Destination
from paddle_moe_ops.checkpoint.encode_layer import encode_layer
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.quantization import FORMAT_VERSION, PROJECTIONS, Formats, converted_config
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.source import INDEX
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from paddle_moe_ops.checkpoint.tensor_file import Entry, TensorFile
from paddle_moe_ops.quant.formats import FORMATS


class Outcome(NamedTuple):
    errors: dict[int, float]  # by layer: the relative error of the routed experts' output
    resumed: int  # layers that an earlier run had finished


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
        Destination(folder, checkpoint.source.folder, [], overwrite)  # refuses before a download, not after
        for (_, weight), format in formats.items():
            try:
                FORMATS[format].check_shape(checkpoint.expert_shapes[weight], PROJECTIONS[weight])
            except ValueError as error:
                raise CheckpointError(checkpoint.config.path, str(error)) from error
        layers = sorted({layer for layer, _ in formats})
        self._states = calibration and CalibrationFile(calibration, layers, checkpoint.settings["hidden_size"])
        self._layers = {layer: StoredLayer(checkpoint, layer) for layer in checkpoint.moe_layers}
        self._shards = _group_by_layer(checkpoint)
        self._companions = checkpoint.source.companions()
        self._inputs = [checkpoint.config.path, *(file.path for file in checkpoint.shards.files())]
        self._destination = Destination(folder, checkpoint.source.folder, self._inputs + self._companions, overwrite)

    def run(self) -> Outcome:
        count = len(self._shards)
        names = {layer: f"model-{i:05}-of-{count:05}.safetensors" for i, layer in enumerate(self._shards, start=1)}
        with self._destination.claimed():
            recipes = {layer: self._recipe(layer) for layer in names}
            pending = [layer for layer in names if not self._is_staged(names[layer], recipes[layer])]
            with tqdm(desc="converting", total=count, initial=count - len(pending), unit="shard") as bar:
                for layer in pending:
                    self._write_shard(layer, names[layer], recipes[layer])
                    bar.update()
            files = {layer: TensorFile(self._destination.staging / name) for layer, name in names.items()}
            self._write_descriptions(list(files.values()))
            self._destination.publish([*names.values(), *(path.name for path in self._companions)])
        errors = {layer: float(files[layer].metadata["output_error"]) for layer, _ in self._formats}
        return Outcome(errors, len(errors.keys() - pending))

    def _layer_formats(self, layer: int | None) -> dict[str, str]:
        return {weight: format for (number, weight), format in self._formats.items() if number == layer}

    def _recipe(self, layer: int | None) -> str:
        """Stands for all that decides a shard's bytes."""
        source = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in self._inputs]
        states = self._states and self._states.digests.get(layer)
        recipe = [FORMAT_VERSION, source, layer, self._layer_formats(layer), self._k_order, states]
        return hashlib.sha256(json.dumps(recipe).encode()).hexdigest()

    def _is_staged(self, name: str, recipe: str) -> bool:
        try:
            return TensorFile(self._destination.staging / name).metadata.get("recipe") == recipe
        except CheckpointError:
            return False

    def _write_shard(self, layer: int | None, name: str, recipe: str) -> None:
        tensors, replaced, metadata = {}, set(), {"format": "np", "recipe": recipe}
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
        for path in self._companions:
            self._destination.write(path.name, partial(shutil.copyfile, path))
        self._destination.write(INDEX, partial(_write_json, index))
        self._destination.write(CONFIG, partial(_write_json, converted_config(checkpoint.config, quantization)))


def _group_by_layer(checkpoint: Checkpoint) -> dict[int | None, list[Entry]]:
    """Tensors outside the decoder layers come first, under None."""
    pattern = re.compile(rf"{re.escape(checkpoint.root)}layers\.(\d+)\.")
    groups = defaultdict(list)
    for name in checkpoint.shards.names:
        match = pattern.match(name)
        groups[int(match[1]) if match else None].append(checkpoint.shards.entry(name))
    return dict(sorted(groups.items(), key=lambda group: -1 if group[0] is None else group[0]))


def _write_json(value: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
