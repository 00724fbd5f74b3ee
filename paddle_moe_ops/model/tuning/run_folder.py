"""The folder that a fine-tuning writes. Until the adapter is there, a hidden folder in it holds the run's state."""

import fcntl
import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from paddle_moe_ops.checkpoint.adapters.peft_writer import save_tensors
from paddle_moe_ops.checkpoint.adapters.stored import TRAINING
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.tensor_file import TensorFile
from paddle_moe_ops.model.decoder import Decoder
from paddle_moe_ops.model.tuning.examples import Example

LOG = "training.json"
_SAMPLED_BYTES = 4096  # of each tensor: enough to tell models apart, without reading them twice


class RunFolder:
    """`log` is saved with the state, and at last beside the adapter. It holds the loss of each step so far."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._hidden = folder, folder / TRAINING
        self._state, self._lock = self._hidden / "state.safetensors", self._hidden / "lock"
        if folder.exists() and not folder.is_dir():
            raise CheckpointError(folder, "exists and is not a folder")
        if not self._lock.exists() and any(path != self._hidden for path in folder.rglob("*")):
            raise CheckpointError(folder, "is not empty, and holds no run to resume; name a new folder")
        self.log: dict[str, Any] = {"begun": datetime.now().isoformat(), "loss": [], "held_out_loss": {}}
        self._saved = TensorFile(self._state) if self._state.exists() else None
        if self._saved:
            if LOG not in self._saved.metadata:
                raise CheckpointError(self._state, "is not the state of a fine-tuning")
            self.log = json.loads(self._saved.metadata[LOG])

    def require_same(self, settings: Mapping[str, Any]) -> None:
        """As those with which the run began."""
        for name, value in self.log.setdefault("settings", settings).items():
            if settings.get(name) != value:
                option = f"--{name.replace('_', '-')}"
                given = f"no {option}" if value is None or value is False else f"{option} {value}".removesuffix(" True")
                first = {"model": "another model", "data": "other data"}.get(name, given)
                advice = "repeat its command to resume it, or name a new folder"
                raise CheckpointError(self._folder, f"holds a run that began with {first}; {advice}")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self._hidden.mkdir(parents=True, exist_ok=True)
        with self._lock.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(self._folder, "another fine-tuning is writing to this folder") from None
            yield

    def saved_state(self) -> dict[str, np.ndarray]:
        saved, self._saved = self._saved, None
        return {name: saved.entry(name).array() for name in saved.names} if saved else {}

    def save(self, state: dict[str, np.ndarray]) -> None:
        """The last state stays until this one is whole."""
        partial = self._state.with_suffix(".partial")
        save_tensors(partial, state, {LOG: json.dumps(self.log)})
        partial.replace(self._state)

    def finish(self, model: Decoder) -> None:
        model.save_adapter(self._folder)
        (self._folder / LOG).write_text(json.dumps(self.log, indent=2) + "\n")
        self._lock.unlink()  # first, so that a finished run is never begun again
        shutil.rmtree(self._hidden)


def model_digest(checkpoint: Checkpoint) -> str:
    tensors = sorted(checkpoint.shards.entries(), key=lambda entry: entry.name)
    samples = (entry.array().reshape(-1).view(np.uint8)[:_SAMPLED_BYTES].tobytes() for entry in tensors)
    return _digest([json.dumps(checkpoint.config.top.values, sort_keys=True).encode(), *samples])


def data_digest(examples: Iterable[Example]) -> str:
    return _digest(example.as_bytes() for example in examples)


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.hexdigest()
