"""Spends a number of bits a weight on the projections whose errors cost the model most."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from paddle_moe_ops.checkpoint.packing import stored_form
from paddle_moe_ops.checkpoint.plan import Plan, Rule, plan_formats
from paddle_moe_ops.checkpoint.quantization import PROJECTIONS, Formats
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from paddle_moe_ops.formats import FORMATS
from paddle_moe_ops.formats.layout import HEADER_BYTES
from paddle_moe_ops.formats.table import GROUP_ROWS, STRIP_COLUMNS

# The formats to choose from, smallest first, with the relative squared error of each once its scales are unbiased.
ERRORS = {"trellis2": 0.085, "trellis2.5": 0.043, "trellis3": 0.022, "trellis4": 0.0065, "wint8": 0.0001}
SMALLEST = next(iter(ERRORS))
_UNITS = 2**14  # into which the spare bytes are cut for the search
Projection = tuple[int, str]  # a layer, and "w1" or "w2"


class Budget:
    """Making one checks that it can be kept. What a rule covers is not chosen, but counts."""

    def __init__(self, bits: float, checkpoint: Checkpoint, plan: Plan, rules: Sequence[Rule]) -> None:
        """`plan` has the rules' formats, and SMALLEST for all else."""
        layers = checkpoint.moe_layers
        self._checkpoint, self._plan = checkpoint, plan
        self._free = [key for key, format in plan_formats(layers, "", rules).items() if not format]
        weights, fewest = checkpoint.weights_per_layer * len(layers), expert_bytes(checkpoint, plan)
        if 8 * fewest > bits * weights:
            least = math.ceil(800 * fewest / weights) / 100
            cause = "with these rules" if rules else f"in {SMALLEST}, the smallest format,"
            raise ValueError(f"--bits is {bits:g} but {cause} the experts take {least:g}, scales included")
        self.bytes = int(bits * weights) // 8
        # Loaded, each expert also has a header.
        headers = HEADER_BYTES * sum(checkpoint.expert_shapes[weight][0] for _, weight in plan.formats)
        self._spare = max(self.bytes - fewest - headers, 0)

    def spend(self, sensitivities: Mapping[Projection, float]) -> Formats:
        """The formats with the least sum of errors times sensitivities: a knapsack, filled by dynamic programming."""
        names, size_of = list(ERRORS), partial(_bytes, self._checkpoint, group_size=self._plan.group_size)
        totals = np.array([size_of(key, name) for key in self._free for name in names], int)
        extras = totals.reshape(-1, len(names)) - totals[:: len(names), None]
        unit = max(np.gcd.reduce(extras, None), -(-self._spare // _UNITS), 1)
        sizes, room = -(-extras // unit), self._spare // unit
        losses, choices = np.zeros(room + 1), []  # by the most units that are spent
        for key, row in zip(self._free, sizes, strict=True):
            trials = np.full((len(names), room + 1), np.inf)
            for trial, name, size in zip(trials, names, row, strict=True):
                trial[size:] = losses[: len(trial[size:])] + ERRORS[name] * sensitivities[key]
            losses = trials.min(0)
            choices.append(trials.argmin(0))
        formats = dict(self._plan.formats)
        for key, row, choice in reversed([*zip(self._free, sizes, choices, strict=True)]):
            formats[key], room = names[choice[room]], room - row[choice[room]]
        return formats


def expert_bytes(checkpoint: Checkpoint, plan: Plan) -> int:
    """Of all the routed experts, once converted."""
    keys = [(layer, weight) for layer in checkpoint.moe_layers for weight in PROJECTIONS]
    return sum(_bytes(checkpoint, key, plan.formats.get(key), plan.group_size) for key in keys)


def _bytes(checkpoint: Checkpoint, key: Projection, name: str | None, group_size: int | None) -> int:
    """Never too few. With no format's name, the projection is kept as it is."""
    if name is None:
        return sum(entry.nbytes for entry in StoredLayer(checkpoint, key[0]).projections[key[1]].entries)
    format, (experts, rows, columns) = FORMATS[name], checkpoint.expert_shapes[key[1]]
    group_size = group_size if group_size in format.group_sizes else None
    scale_type = StoredLayer(checkpoint, key[0]).dtype if group_size else "float32"  # groups get the weights' own
    form = stored_form(format, format.packed_shapes((experts, rows, columns), group_size), np.dtype(scale_type))
    bits = rows // GROUP_ROWS * (32 * form.words + 8 * form.tail_bytes // STRIP_COLUMNS) + 32 * form.column_floats
    smooth_scale = 4 * rows if format.quantizes_activations and key[1] == "w2" else 0
    return experts * (-(-bits * columns // 8) + smooth_scale)
