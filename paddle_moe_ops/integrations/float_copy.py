"""Copies all of a checkpoint but its routed experts, in floats, for PaddleFormers to load. Needs the `models` extra.

Its loader reads whole shards, knows no quantised tensor, and writes into the folder that it is given.
"""

import copy
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from paddle_moe_ops._paddle import host
from paddle_moe_ops.checkpoint.config import CONFIG
from paddle_moe_ops.checkpoint.namings import NAMINGS
from paddle_moe_ops.checkpoint.quantization import KEY
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.schemes import Matrices, Quantized
from paddle_moe_ops.checkpoint.source import INDEX
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from paddle_moe_ops.checkpoint.tensor_file import Entry
from paddle_moe_ops.integrations.unloaded import EXPERTS_APART, ROUTED
from paddle_moe_ops.model.stored_model import StoredModel

Readers = dict[str, Callable[[], np.ndarray]]  # by the names of tensors
_GENERATION = "generation_config.json"


def write_float_copy(checkpoint: Checkpoint, folder: Path) -> None:
    """With a shard for each layer, which is all that is held in memory."""
    shards: dict[str, Readers] = defaultdict(dict)
    for name, read in _readers(checkpoint).items():
        layer = re.search(r"layers\.(\d+)\.", name)
        shards[f"model-{layer[1] if layer else 'rest'}.safetensors"][name] = read
    for file, readers in shards.items():
        tensors = {name: np.array(read(), order="C") for name, read in readers.items()}
        save_file(tensors, folder / file, {"format": "np"})
    weight_map = {name: file for file, readers in shards.items() for name in readers}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = checkpoint.config.top.values
    kept = {key: value for key, value in config.items() if key not in (KEY, "is_quantized", EXPERTS_APART)}
    (folder / CONFIG).write_text(json.dumps(kept))
    if (generation := checkpoint.source.path(_GENERATION)).is_file():
        shutil.copyfile(generation, folder / _GENERATION)


def _readers(checkpoint: Checkpoint) -> Readers:
    expanded, replaced = _expanded_layers(checkpoint) if checkpoint.quantization.source else ({}, set())
    for number in checkpoint.moe_layers if checkpoint.quantization.formats else ():
        stored = StoredLayer(checkpoint, number, keep_quantized=False)
        if stored.shared and any(part.quantized for part in stored.shared.projections.values()):
            expanded |= _shared_expert(stored)
            replaced |= {entry for part in stored.shared.projections.values() for entry in part.entries}
    entries = (checkpoint.shards.entry(name) for name in checkpoint.shards.names if ROUTED not in name)
    return {entry.name: entry.array for entry in entries if entry not in replaced} | expanded


def _expanded_layers(checkpoint: Checkpoint) -> tuple[Readers, set[Entry]]:
    """Those in a published scheme. Only a model's description has their shapes, so this watches one being checked."""
    readers: Readers = {}
    replaced: set[Entry] = set()
    dtype = host.numpy_type(StoredLayer(checkpoint, checkpoint.moe_layers[0]).dtype)

    def find_matrices(name: str, shape: Sequence[int], out_first: bool) -> Matrices:
        found = checkpoint.find_matrices(name, shape, out_first)
        if isinstance(found, Quantized) and ROUTED not in name:
            readers[name] = lambda: (found.read(()).T if out_first else found.read(())).astype(dtype)
            replaced.update(found.entries)
        return found

    watched = copy.copy(checkpoint)
    vars(watched)["find_matrices"] = find_matrices
    StoredModel(watched).check()
    return readers, replaced


def _shared_expert(stored: StoredLayer) -> Readers:
    checkpoint = stored.checkpoint
    naming = NAMINGS[checkpoint.naming]
    prefix = f"{checkpoint.root}layers.{stored.number}.{naming.block}.{checkpoint.family.shared}."

    def read(weight: str, part: int, parts: int) -> np.ndarray:
        matrix = np.split(host.as_array(stored.read_shared(stored.dtype)[weight]), parts, axis=1)[part]
        return matrix.T if naming.dense_out_first else matrix

    weights = {"shared.w1": naming.shared_w1, "shared.w2": (naming.shared_w2,)}
    return {
        prefix + name: partial(read, weight, part, len(names))
        for weight, names in weights.items()
        for part, name in enumerate(names)
    }
