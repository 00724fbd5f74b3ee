"""Reads the files of PaddleFormers' LoRAModel."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from paddle_moe_ops.checkpoint.adapters.update import Found, Update, paired, refuse_other_options, scale_of
from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.tensor_file import Entry, TensorFile

SETTINGS, INDEX = "lora_config.json", "peft_model.safetensors.index.json"
_HARMLESS = (
    *("base_model_name_or_path", "dtype", "head_dim", "merge_weights"),
    *("target_modules", "scaling"),  # the tensors and the other keys show these
    *("lora_dropout", "lora_plus_scale", "use_quick_lora"),  # for training
)
_DEGREE, _OLDER_DEGREE = "tensor_model_parallel_size", "tensor_parallel_degree"


def read_paddleformers(folder: Path, kv_heads: int, head_dim: int) -> Iterator[Found]:
    """The adapter of a fused linear layer becomes one for each of its parts."""
    config = Config.read(folder / SETTINGS)
    rank = config.integer("r", 8)
    scale = scale_of(config, config.number("lora_alpha", 8), rank, config.flag("rslora", False))
    for key in (_DEGREE, _OLDER_DEGREE):
        if config.integer(key, 1, -1) > 1:
            raise config.fault(key, "1 or -1, since tensor parallelism reorders the columns of fused layers")
    refuse_other_options(config, _HARMLESS)
    for module, a, b, entry in paired(_entries(folder), r"(.+)[._]lora_([AB])"):
        if a.shape[:-2] != b.shape[:-2] or not a.shape[-1] == b.shape[-2] == rank:
            raise entry.fault(f"and its B have shapes {list(a.shape)} and {list(b.shape)}, which is not rank {rank}")
        parent, _, last = module.rpartition(".")
        parts = {last: b}
        if last in ("up_gate_proj", "gate_up_proj") and b.ndim == 2:  # under either name, the gate comes first
            parts = dict(zip(("gate_proj", "up_proj"), np.array_split(b, 2, 1), strict=True))
        elif last == "qkv_proj" and b.ndim == 2:
            if _DEGREE not in config.values or not module.startswith("model."):
                raise entry.fault(
                    "is not saved as in PaddleFormers 1.2, and others differ on the order of qkv_proj's columns"
                )
            parts = _split_heads(b, kv_heads, head_dim, entry)
        for part, columns in parts.items():
            yield Found(f"{parent}.{part}".lstrip("."), Update(a, columns, scale), entry)


def _split_heads(b: np.ndarray, kv_heads: int, head_dim: int, entry: Entry) -> dict[str, np.ndarray]:
    """Each key head has its queries, its key and its value side by side."""
    if b.shape[1] % (kv_heads * head_dim):
        raise entry.fault(f"adapts {b.shape[1]} outputs, which do not fit {kv_heads} key heads of {head_dim}")
    fields = np.split(b.reshape(len(b), kv_heads, -1), [-2 * head_dim, -head_dim], -1)
    return {f"{name}_proj": field.reshape(len(b), -1) for name, field in zip("qkv", fields, strict=True)}


def _entries(folder: Path) -> list[Entry]:
    listed = Config.read(folder / INDEX).section("weight_map")
    entries: list[Entry] = []
    for name in sorted({listed.text(tensor) for tensor in listed.values}):
        if Path(name).name != name or "\0" in name:
            raise CheckpointError(listed.path, f"names {name!r}, which is outside the adapter's folder")
        file = TensorFile(folder / name)
        indexed = [tensor for tensor, place in listed.values.items() if place == name]
        entries += map(file.entry, dict.fromkeys([*indexed, *file.names]))
    return entries
