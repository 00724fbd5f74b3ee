"""Spends a number of bits a weight on the projections whose errors cost the model most."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from paddle_moe_ops.checkpoint.packing import stored_form
from paddle_moe_ops.checkpoint.plan import Plan, Rule, plan_formats
from paddle_moe_ops.checkpoint.quantization import Formats
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from paddle_moe_ops.formats import FORMATS
from paddle_moe_ops.formats.layout import HEADER_BYTES
from paddle_moe_ops.formats.table import GROUP_ROWS, STRIP_COLUMNS
from paddle_moe_ops.nn.encoding import EncodingOptions

# The formats to choose from, smallest first, with the relative squared error of each once its scales are unbiased.
ERRORS = {"trellis2": 0.085, "trellis2.5": 0.043, "trellis3": 0.022, "trellis4": 0.0065, "wint8": 0.0001}
SMALLEST = next(iter(ERRORS))
_UNITS = 2**14  # into which the spare bytes are cut for the search
Projection = tuple[int, str]  # a layer, and the name of a weight


class Budget:
    """Making one checks that it can be kept. What has a fixed format is not chosen, but counts."""

    def __init__(
        self, bits: float, checkpoint: Checkpoint, plan: Plan, rules: Sequence[Rule], shared: bool | str = False
    ) -> None:
        """`plan` has the formats that `rules` and `shared` fix, and SMALLEST for all else."""
        layers, shapes = checkpoint.moe_layers, checkpoint.projection_shapes
        self._checkpoint, self._plan = checkpoint, plan
        self._free = [key for key, format in plan_formats(layers, "", rules, shared).items() if not format]
        weights = len(layers) * sum(math.prod(shapes[weight]) for weight in plan.weights)
        fewest = expert_bytes(checkpoint, plan)
        if 8 * fewest > bits * weights:
            least = math.ceil(800 * fewest / weights) / 100
            fixed = ["these rules"] * bool(rules) + [f"--shared {shared}"] * isinstance(shared, str)
            cause = f"with {' and '.join(fixed)}" if fixed else f"in {SMALLEST}, the smallest format,"
            raise ValueError(f"--bits is {bits:g} but {cause} the experts take {least:g}, scales included")
        self.bytes = int(bits * weights) // 8
        # Loaded, each expert also has a header.
        headers = HEADER_BYTES * sum(shapes[weight][0] for _, weight in plan.formats)
        self._spare = max(self.bytes - fewest - headers, 0)

    def spend(self, sensitivities: Mapping[Projection, float]) -> Formats:
        """The formats with the least sum of errors times sensitivities: a knapsack, filled by dynamic programming."""
        names, size_of = list(ERRORS), partial(_bytes, self._checkpoint, options=self._plan.options)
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
    """Of the plan's `weights` in all layers, once converted."""
    keys = [(layer, weight) for layer in checkpoint.moe_layers for weight in plan.weights]
    return sum(_bytes(checkpoint, key, plan.formats.get(key), plan.options) for key in keys)


def _bytes(checkpoint: Checkpoint, key: Projection, name: str | None, options: EncodingOptions) -> int:
    """Never too few, in the files or in memory. With no format's name, the projection is kept as it is."""
    if name is None:
        return sum(entry.nbytes for entry in StoredLayer(checkpoint, key[0]).projection(key[1]).entries)
    format, (experts, rows, columns) = FORMATS[name], checkpoint.projection_shapes[key[1]]
    _, _, group_size, zero_point = options.encoding(name)
    shapes = format.packed_shapes((experts, rows, columns), group_size)
    shapes |= {"zero_point": shapes["scale"]} if zero_point else {}
    # Scales in the records have the weights' own type.
    scale_type = StoredLayer(checkpoint, key[0]).dtype if group_size or zero_point else "float32"
    form = stored_form(format, shapes, np.dtype(scale_type))
    bits = rows // GROUP_ROWS * (32 * form.words + 8 * form.tail_bytes // STRIP_COLUMNS) + 32 * form.column_floats
    if zero_point:  # a file has a whole byte for each
        bits += max(8 * rows // (group_size or rows) - rows // GROUP_ROWS * form.zero_point_bits, 0)
    smooth_scale = 4 * rows if format.quantizes_activations and key[1] == "w2" else 0
    return experts * (-(-bits * columns // 8) + smooth_scale)
