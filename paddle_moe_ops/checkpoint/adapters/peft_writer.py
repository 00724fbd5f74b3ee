"""Writes PEFT's LoRA files, for a model as transformers 5 holds it."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from paddle_moe_ops.checkpoint.adapters import paddleformers
from paddle_moe_ops.checkpoint.adapters.names import ROUTER, STACKS, W1, stacked_naming, transformers_name
from paddle_moe_ops.checkpoint.adapters.peft_reader import INNER, PREFIX, SETTINGS, TENSORS
from paddle_moe_ops.checkpoint.adapters.update import Update
from paddle_moe_ops.checkpoint.errors import CheckpointError

_LAYOUT_OF = "0.22.0"  # the release against which the layout is tested; readers tell layouts apart by it


def write_peft(folder: Path, updates: Mapping[str, Update], model_type: str, base: str) -> None:
    """`updates` go by our names, and experts have both of theirs. An earlier adapter stays until this one is whole."""
    if (folder / paddleformers.SETTINGS).exists():
        raise CheckpointError(folder, "holds an adapter of PaddleFormers; name another folder")
    tensors: dict[str, np.ndarray] = {}
    for name, (a, b, _) in updates.items():
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise FloatingPointError(f"the adapter of {name} holds NaN or infinity, so it is not saved")
        module = transformers_name(name, model_type)
        if name.endswith((*STACKS, ROUTER)):
            module = module.rpartition(".")[0] + (INNER if name.endswith(W1) else "")
        if name.endswith(W1) and stacked_naming(model_type).interleaved:
            b = np.stack(np.split(b, 2, -1), -1).reshape(b.shape)
        tensors[f"{PREFIX}{module}.lora_A.weight"] = np.ascontiguousarray(a.swapaxes(-1, -2).reshape(-1, a.shape[-2]))
        tensors[f"{PREFIX}{module}.lora_B.weight"] = np.ascontiguousarray(b.T.reshape(b.shape[-1], -1))
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
        settings, weights = Path(scratch, SETTINGS), Path(scratch, TENSORS)
        settings.write_text(json.dumps(_settings(updates, model_type, base), indent=2) + "\n")
        save_tensors(weights, tensors, {"format": "pt"})
        shutil.copymode(settings, weights)  # safetensors makes files that only their owner can read
        for path in (weights, settings):
            path.replace(folder / path.name)


def save_tensors(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """They are on the disk when this returns."""
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise CheckpointError(path, f"cannot be written ({error})") from error
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _settings(updates: Mapping[str, Update], model_type: str, base: str) -> dict[str, object]:
    names = {name: transformers_name(name, model_type) for name in updates}
    ranks = {names[name]: update.rank for name, update in updates.items()}
    alphas = {names[name]: _tidy(update.scale * update.rank) for name, update in updates.items()}
    rank, alpha = (Counter(values.values()).most_common(1)[0][0] for values in (ranks, alphas))
    parameters = [names[name] for name in updates if name.endswith((*STACKS, ROUTER))]
    return {
        "peft_type": "LORA",
        "peft_version": _LAYOUT_OF,
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: value for name, value in ranks.items() if value != rank},
        "alpha_pattern": {name: value for name, value in alphas.items() if value != alpha},
        "target_modules": [name for name in ranks if name not in parameters],
        "target_parameters": parameters,
    }


def _tidy(alpha: float) -> float:
    """Undoes the rounding of alpha / rank * rank."""
    return round(alpha) if abs(alpha - round(alpha)) <= 1e-12 * abs(alpha) else alpha
