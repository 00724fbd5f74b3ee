"""Converts a checkpoint's experts, one layer at a time. Each layer becomes a shard, which a later run can keep."""

import copy
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import paddle
from safetensors.numpy import save_file
from tqdm import tqdm

from paddle_moe_ops.checkpoint.config import CONFIG
from paddle_moe_ops.checkpoint.destination import DRAFT, RECIPE, Destination, order_metadata, shard_name
from paddle_moe_ops.checkpoint.encode_layer import encode_layer
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.load import load_layer
from paddle_moe_ops.checkpoint.plan import Plan
from paddle_moe_ops.checkpoint.projections import packed_name
from paddle_moe_ops.checkpoint.quantization import FORMAT_VERSIONS, PROJECTIONS, Formats, Quantization, converted_config
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.shards import Shards
from paddle_moe_ops.checkpoint.source import INDEX
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from paddle_moe_ops.checkpoint.tensor_file import Entry, TensorFile
from paddle_moe_ops.formats import FORMATS
from paddle_moe_ops.nn import MoE


class Calibration(Protocol):
    """Gives the inputs of the MoE blocks. The converter asks in the order of the layers, and may skip some."""

    tokens: int
    training_tokens: int  # 0 if it trains no scales

    def digest(self, layer: int, earlier: Sequence[str]) -> str:
        """Stands for all that decides the layer's states. `earlier` stands for the shards before it, as converted."""

    def inputs(self, layer: int, converted: Callable[[int], MoE]) -> np.ndarray:
        """[tokens, H]. `converted` loads an earlier layer's block, as the new checkpoint has it."""

    def trained_scales(self, converted: Callable[[int, type[MoE]], MoE]) -> Mapping[tuple[int, str], np.ndarray]:
        """Better column scales, [E, N], by layer and weight. It is asked last, and only if it has training tokens."""


class Outcome(NamedTuple):
    errors: dict[int, float]  # by layer: the relative error of the experts' output
    resumed: int  # layers that an earlier run had finished
    set_aside: Path | None  # the folder that took the files that were in the way


class Conversion:
    """Making one checks all that can be checked without reading the weights, and writes nothing."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        folder: Path,
        plan: Plan,
        prepare_calibration: Callable[[], Calibration | None],
        overwrite: bool = False,
    ) -> None:
        if checkpoint.quantization.formats:
            raise CheckpointError(checkpoint.config.path, "is already quantised; convert the original instead")
        self._checkpoint, self._plan = checkpoint, plan
        self._destination = Destination(folder, checkpoint.source.folder, overwrite)  # before a download, not after
        plan.check(checkpoint)
        self.calibration = prepare_calibration()
        self._layers = {layer: StoredLayer(checkpoint, layer, keep_quantized=False) for layer in checkpoint.moe_layers}
        self._shards = _group_by_layer(checkpoint)
        self._companions = checkpoint.source.companions()
        self._names = {layer: shard_name(i, len(self._shards)) for i, layer in enumerate(self._shards, start=1)}
        inputs = [checkpoint.config.path, *(file.path for file in checkpoint.shards.files()), *self._companions]
        self._destination.require_apart(inputs)
        self._destination.in_the_way(list(self._names.values()), self._companions)

    @property
    def trains_scales(self) -> bool:
        routed = [format for (_, weight), format in self._plan.formats.items() if weight in PROJECTIONS]
        shrinks = any(FORMATS[format].shrinks for format in routed)
        return bool(shrinks and self.calibration and self.calibration.training_tokens)

    def run(self, start: Callable[[], Formats] = dict) -> Outcome:
        """`start` is called once nothing stands in the way. It may give other formats for the plan's projections."""
        resumed = set()
        recipes: list[str] = []
        with self._destination.claimed():
            self._plan = self._plan._replace(formats=start() or self._plan.formats)
            with tqdm(self._names, desc="converting", unit="shard", smoothing=0) as shards:
                for layer in shards:
                    recipes.append(self._recipe(layer, recipes))
                    if self._is_staged(self._draft(layer), recipes[-1]):
                        resumed.add(layer)
                    else:
                        self._write_shard(layer, self._draft(layer), recipes[-1])
                    if not shards.disable and (layer in resumed or not self._plan.layer_formats(layer)):
                        shards.initial += 1  # quick, so it is left out of the estimate of the time left
            if self.calibration and self.trains_scales:
                scales = self.calibration.trained_scales(self._converted_block)
                for layer in self._plan.layers:
                    self._write_trained(layer, scales)
            files = {layer: TensorFile(self._destination.staging / name) for layer, name in self._names.items()}
            self._write_descriptions(list(files.values()))
            set_aside = self._destination.publish(list(self._names.values()), self._companions)
        errors = {layer: float(files[layer].metadata["output_error"]) for layer in self._plan.layers}
        return Outcome(errors, len(errors.keys() & resumed), set_aside)

    def _recipe(self, layer: int | None, earlier: Sequence[str]) -> str:
        """Stands for all that decides a shard's bytes. Names, sizes and times of files do not tell two models apart."""
        entries, config = self._shards[layer], self._checkpoint.config.top.values
        tensors = [(entry.name, entry.dtype.name, entry.shape) for entry in entries]
        formats, calibration = self._plan.layer_formats(layer), self.calibration
        states = calibration.digest(layer, earlier) if calibration and layer is not None and formats else None
        options = [formats, self._plan.options.k_order, states, paddle.get_device().partition(":")[0]]
        options += [*self._plan.layer_options(layer), *self._checkpoint.quantization.source.items()]
        digest = hashlib.sha256(json.dumps([FORMAT_VERSIONS[0], config, tensors, options]).encode())
        for entry in entries:
            digest.update(entry.array().reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def _draft(self, layer: int | None) -> str:
        """The name of a layer's shard before any scales are trained. It is kept apart, for a resumed run."""
        return DRAFT * (self.trains_scales and layer in self._plan.layers) + self._names[layer]

    def _is_staged(self, name: str, recipe: str) -> bool:
        try:
            return TensorFile(self._destination.staging / name).metadata.get(RECIPE) == recipe
        except CheckpointError:
            return False

    def _write_shard(self, layer: int | None, name: str, recipe: str) -> None:
        tensors, replaced, metadata = {}, set(), {"format": "np", RECIPE: recipe}
        if layer is not None and (formats := self._plan.layer_formats(layer)):
            stored = self._layers[layer]
            inputs = self.calibration.inputs(layer, self._converted_block) if self.calibration else None
            tensors, error = encode_layer(stored, formats, self._plan.options, inputs)
            replaced = {entry for weight in formats for entry in stored.projection(weight).entries}
            metadata["output_error"] = repr(error)
        tensors |= {entry.name: entry.array() for entry in self._shards[layer] if entry not in replaced}
        self._destination.write(name, partial(_write_tensors, tensors, metadata))

    def _write_trained(self, layer: int, scales: Mapping[tuple[int, str], np.ndarray]) -> None:
        draft = TensorFile(self._destination.staging / self._draft(layer))
        tensors = {name: draft.entry(name).array() for name in draft.names}
        for weight, format in self._plan.layer_formats(layer).items():
            for expert, row in enumerate(scales.get((layer, weight), ())):
                name = packed_name(self._layers[layer].packed_stem(weight), expert, FORMATS[format].column_names[0])
                tensors[name] = row.astype(tensors[name].dtype)
        metadata = dict(sorted(draft.metadata.items())) | {RECIPE: f"{draft.metadata[RECIPE]}, trained"}
        self._destination.write(self._names[layer], partial(_write_tensors, tensors, metadata))

    def _converted_block(self, layer: int, kind: type[MoE] = MoE) -> MoE:
        """From its staged shard, so that a resumed run sees what the first one did."""
        staged = copy.copy(self._checkpoint)
        staged.shards = Shards(staged.source, self._destination.staging / self._draft(layer))
        staged.quantization = self._quantization()
        return load_layer(kind, StoredLayer(staged, layer, keep_quantized=True))

    def _quantization(self) -> Quantization:
        return replace(
            self._checkpoint.quantization,
            formats=self._plan.formats,
            k_order=self._plan.options.k_order,
            zero_point=self._plan.options.zero_point,
            naming=self._checkpoint.naming,
            dtype=self._layers[self._checkpoint.moe_layers[0]].dtype,
            calibrated=self.calibration is not None,
        )

    def _write_descriptions(self, files: list[TensorFile]) -> None:
        entries = [file.entry(name) for file in files for name in file.names]
        index = {
            "metadata": {"total_size": sum(entry.nbytes for entry in entries)},
            "weight_map": {entry.name: entry.file.path.name for entry in entries},
        }
        self._destination.write(INDEX, partial(_write_json, index))
        config = converted_config(self._checkpoint.config, self._quantization())
        self._destination.write(CONFIG, partial(_write_json, config))


def _group_by_layer(checkpoint: Checkpoint) -> dict[int | None, list[Entry]]:
    """Tensors outside the decoder layers come first, under None."""
    pattern = re.compile(rf"{re.escape(checkpoint.root)}layers\.(\d+)\.")
    groups = defaultdict(list)
    for entry in checkpoint.shards.entries():
        match = pattern.match(entry.name)
        groups[int(match[1]) if match else None].append(entry)
    return dict(sorted(groups.items(), key=lambda group: -1 if group[0] is None else group[0]))


def _write_tensors(tensors: dict[str, np.ndarray], metadata: dict[str, str], path: Path) -> None:
    save_file(tensors, path, metadata)
    order_metadata(path, metadata)


def _write_json(value: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
