"""An adapter in a folder, whichever library wrote it, as the parts of one model take it."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_moe_ops.checkpoint.adapters import paddleformers, peft_reader
from paddle_moe_ops.checkpoint.adapters.names import ROUTER, STACKS, our_name, stacked_naming
from paddle_moe_ops.checkpoint.adapters.update import Found, Update, joined
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.tensor_file import Entry
from paddle_moe_ops.ops.fused_moe import MAX_RANK

TRAINING = ".training"  # the folder in which a fine-tuning run keeps its state
_PROJECTIONS = (("gate_proj", "up_proj"), ("down_proj",))  # of w1 and of w2
_PICKLES = {peft_reader.TENSORS: "adapter_model.bin", paddleformers.INDEX: "lora_model_state.pdparams"}
_VISION = ("visual.", "vision_tower.")  # no text passes through these


class BlockUpdates(NamedTuple):
    """None where nothing is adapted. Experts have a stack for w1 and one for w2, and the shared one stacks of one."""

    routed: list[Update] | None
    shared: list[Update] | None
    router: Update | None
    shared_gate: Update | None


class StoredAdapter:
    """Making one checks the files. Asking for a part checks that it fits."""

    def __init__(self, folder: str | os.PathLike[str], checkpoint: Checkpoint, kv_heads: int, head_dim: int) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"adapter is {folder!r} but must be a folder")
        self._checkpoint, path = checkpoint, Path(folder).expanduser()
        self.head: Entry | None = None  # a copy of the model's own, which PEFT saves if it adapts it
        updates: Iterable[Found]
        if _is_pefts(path):
            reader = peft_reader.PeftReader(path, checkpoint)
            updates, self.head = reader.updates(), reader.head
        else:
            updates = paddleformers.read_paddleformers(path, kv_heads, head_dim)
        self._found: dict[str, Found] = {}
        for found in updates:
            if (other := self._found.setdefault(our_name(found.name), found)) is not found:
                raise found.entry.fault(f"adapts the same matrix as {other.entry.name}")
        self._unused = {name for name in self._found if not name.startswith(_VISION)}
        if not self._unused:
            raise CheckpointError(path, "adapts no layer of the language model")

    @property
    def nbytes(self) -> int:
        """Roughly, once it is loaded."""
        return 4 * sum(found.update.a.size + found.update.b.size for found in self._found.values())

    def take(self, name: str, *shape: int) -> Update | None:
        """That of the matrix [..., inputs, outputs] with this name of ours."""
        if (found := self._found.get(name)) is None:
            return None
        if found.update.shape != shape:
            raise found.entry.fault(
                f"adapts a matrix of shape {list(found.update.shape)}, inputs first, but the model's {name} has "
                f"{list(shape)}; the adapter is for another model"
            )
        self._unused.discard(name)
        return found.update

    def block(self, number: int) -> BlockUpdates:
        checkpoint, layer = self._checkpoint, f"layers.{number}."
        (experts, width, hidden), settings = checkpoint.expert_shapes["w2"], checkpoint.settings
        shared, shared_width = f"{layer}mlp.{checkpoint.family.shared}", settings.get("shared_intermediate_size")
        routed = self._experts([f"{layer}mlp.experts.{expert}" for expert in range(experts)], width, layer)
        return BlockUpdates(
            routed,
            self._experts([shared], shared_width) if shared_width else None,
            self.take(layer + ROUTER, hidden, experts),
            self.take(f"{shared}_gate", hidden, 1) if settings.get("shared_gate") else None,
        )

    def refuse_unused(self) -> None:
        """Call it once every part has been asked for."""
        if self._unused:
            family = self._checkpoint.family.name
            raise self._found[min(self._unused)].entry.fault(f"adapts nothing that this {family} model has")

    def _experts(self, names: Sequence[str], width: int, layer_with_stacks: str = "") -> list[Update] | None:
        hidden, updates, is_adapted = self._checkpoint.settings["hidden_size"], [], False
        for stack, parts, shape in zip(STACKS, _PROJECTIONS, ((hidden, width), (width, hidden)), strict=True):
            grid = [[self.take(f"{name}.{part}", *shape) for part in parts] for name in names]
            sources = [f"{name}.{part}" for name in names for part in parts if f"{name}.{part}" in self._found]
            whole = layer_with_stacks + stack
            update = self.take(whole, len(names), shape[0], len(parts) * shape[1]) if layer_with_stacks else None
            if update and sources:
                raise self._found[sources[0]].entry.fault(f"adapts the same matrix as {self._found[whole].entry.name}")
            if update and len(parts) == 2 and stacked_naming(self._checkpoint.model_type).interleaved:
                update = update._replace(b=np.concatenate([update.b[..., 0::2], update.b[..., 1::2]], -1))
            is_adapted |= bool(update or sources)
            updates.append(update or joined(grid, *shape))
            if (rank := updates[-1].rank) > MAX_RANK:
                entry = self._found[whole if update else sources[0]].entry
                raise entry.fault(f"makes an adapter of rank {rank}, but experts take at most {MAX_RANK}")
        return updates if is_adapted else None


def _is_pefts(folder: Path) -> bool:
    """Otherwise it is PaddleFormers'."""
    if not folder.is_dir():
        raise CheckpointError(folder, "is a file; name the adapter's folder" if folder.exists() else "no such folder")
    names = peft_reader.SETTINGS, paddleformers.SETTINGS
    pefts, paddles = ((folder / name).exists() for name in names)
    if pefts and paddles:
        raise CheckpointError(folder, f"has both {' and '.join(names)}; give each adapter a folder of its own")
    if not (pefts or paddles):
        if (folder / TRAINING).is_dir():
            raise CheckpointError(folder, "is an unfinished fine-tuning; the command that began it resumes it")
        raise CheckpointError(folder, f"holds no adapter: it has neither {' nor '.join(names)}")
    tensors = peft_reader.TENSORS if pefts else paddleformers.INDEX
    if (pickle := folder / _PICKLES[tensors]).exists() and not (folder / tensors).exists():
        raise CheckpointError(pickle, "is a pickle, which is never loaded, since that can run code; use safetensors")
    return pefts
