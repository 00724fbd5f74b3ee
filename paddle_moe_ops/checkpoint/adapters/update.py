"""One matrix's adapter, and how several become one."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.matrices import finite_array
from paddle_moe_ops.checkpoint.tensor_file import Entry


class Update(NamedTuple):
    """Adds scale * a @ b to a matrix [inputs, outputs], or to a stack of them."""

    a: np.ndarray  # [..., inputs, rank]
    b: np.ndarray  # [..., rank, outputs]
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the matrix."""
        return (*self.a.shape[:-1], self.b.shape[-1])


class Found(NamedTuple):
    name: str  # of the matrix, as the adapter's file spells it
    update: Update
    entry: Entry  # its A, to name in a fault


class Factors(NamedTuple):
    """A module's two tensors, as they are stored."""

    module: str
    a: np.ndarray
    b: np.ndarray
    entry: Entry


def paired(entries: Iterable[Entry], pattern: str) -> Iterator[Factors]:
    """`pattern` has two groups: the module, and the letter A or B."""
    modules: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        if not (match := re.fullmatch(pattern, entry.name)):
            raise entry.fault("is not the LoRA factor of a linear layer or of experts, and nothing else is supported")
        modules.setdefault(match[1], {})[match[2]] = entry
    for module, pair in modules.items():
        for letter, entry in pair.items():
            if len(pair) == 1:
                raise entry.fault(f"has no lora_{'B' if letter == 'A' else 'A'} beside it")
            if len(entry.shape) not in (2, 3) or 0 in entry.shape:
                raise entry.fault(f"has shape {list(entry.shape)} but must be a matrix")
        yield Factors(module, finite_array(pair["A"]), finite_array(pair["B"]), pair["A"])


def scale_of(config: Config, alpha: float, rank: int, rslora: bool) -> float:
    if abs(alpha) > np.finfo(np.float32).max.item():
        raise config.fault("lora_alpha", "finite in float32, as must any alpha_pattern")
    return alpha / (math.sqrt(rank) if rslora else rank)


def refuse_other_options(config: Config, harmless: Collection[str]) -> None:
    """New releases bring new variants of LoRA, so whatever is set and has not been read is refused."""
    config.refuse(*(key for key in config.values if key not in config.keys_read and key not in harmless))


def joined(grid: Sequence[Sequence[Update | None]], inputs: int, width: int) -> Update:
    """A stack of float32 adapters, each for a row of matrices [inputs, width] that lie side by side."""
    scale = next((update.scale for row in grid for update in row if update and update.scale), 1.0)
    rows = [_side_by_side(row, inputs, width, scale) for row in grid]
    rank = max(1, *(row.rank for row in rows))
    a, b = (np.zeros((len(rows), *shape), np.float32) for shape in ((inputs, rank), (rank, rows[0].shape[1])))
    for number, row in enumerate(rows):
        a[number, :, : row.rank], b[number, : row.rank] = row.a, row.b
    return Update(a, b, scale)


def _side_by_side(row: Sequence[Update | None], inputs: int, width: int, scale: float) -> Update:
    a, b = np.zeros((inputs, 0), np.float32), np.zeros((0, len(row) * width), np.float32)
    for place, update in enumerate(row):
        if update is None:
            continue
        if not np.array_equal(a, update.a):  # the halves of one adapter share their a, and need no more ranks
            a, b = np.hstack([a, update.a.astype(np.float32)]), np.pad(b, [(0, update.rank), (0, 0)])
        b[-update.rank :, place * width : (place + 1) * width] = update.b.astype(np.float32) * (update.scale / scale)
    return Update(a, b, scale)
