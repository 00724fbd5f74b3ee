"""The tensors of one MoE layer in a checkpoint. None is read until it is asked for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.dtypes import FLOATS
from paddle_moe_ops.checkpoint.config import CONFIG
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.matrices import copy_floats, finite_array, float_type
from paddle_moe_ops.checkpoint.namings import NAMINGS
from paddle_moe_ops.checkpoint.pair import StoredPair
from paddle_moe_ops.checkpoint.projections import PackedProjection, Projection, Selection
from paddle_moe_ops.checkpoint.quantization import PROJECTIONS
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.tensor_file import Entry
from paddle_moe_ops.formats import FORMATS, QuantizedWeight, find_format
from paddle_moe_ops.nn.axes import AXES
from paddle_moe_ops.nn.quantizing import SHARED


class Share(NamedTuple):
    """The part of the routed experts to read: all of them, and all their intermediate channels, by default."""

    experts: Sequence[int] | None = None
    channels: range | None = None


WHOLE = Share()
_COUNTER = ".expert_usage"  # PaddleFormers' count of each expert's tokens, which no result depends on


class StoredLayer:
    """Making one checks the name, type and shape of each of the layer's tensors, and that the block has no others."""

    def __init__(self, checkpoint: Checkpoint, number: int, keep_quantized: bool | None = None) -> None:
        number = checkpoint.require_moe_layer(number)
        self.checkpoint, self.number = checkpoint, number
        self._naming = naming = NAMINGS[checkpoint.naming_of(number)]
        settings, family, layer = checkpoint.settings, checkpoint.family, f"{checkpoint.root}layers.{number}."
        self._prefix = prefix = f"{layer}{naming.block}."
        self._shared = (layer if naming.shared_beside_block else prefix) + family.shared
        experts, width, hidden = checkpoint.expert_shapes["w2"]

        # Each is under its key in the layer's state_dict.
        self._matrices = {"router.weight": self._dense([prefix + naming.router], hidden, experts)}
        self._vectors: dict[str, Entry] = {}
        self.routed = StoredPair(self._experts("w1", naming.w1), self._experts("w2", (naming.w2,)), keep_quantized)
        self.projections, self.shared = self.routed.projections, None
        self._smooth_scales: list[Entry] = getattr(self.projections["w2"], "smooth_scales", [])
        if settings.get("shared_intermediate_size"):
            w1, w2 = (
                self._shared_part("shared.w1", naming.shared_w1),
                self._shared_part("shared.w2", [naming.shared_w2]),
            )
            self.shared = StoredPair(w1, w2, keep_quantized)
        if settings.get("shared_gate"):
            self._matrices["shared.gate"] = self._dense([f"{self._shared}_gate.weight"], hidden, 1)
        if settings.get("selection_bias"):
            present = [name for name in family.selection_bias if prefix + name in checkpoint.shards]
            self._vectors["selection_bias"] = self._vector(
                (present or family.selection_bias)[0], (experts,), (1, experts)
            )
        if settings.get("router_bias"):
            self._vectors["router.bias"] = self._vector(naming.router.replace("weight", "bias"), (experts,))
        if settings.get("expert_bias"):
            self._vectors["b1"] = self._vector(f"{naming.w1[0]}_bias", (experts, 2 * width))
            self._vectors["b2"] = self._vector(f"{naming.w2}_bias", (experts, hidden))
        self._refuse_unused()

    @property
    def encodings(self) -> tuple[str, ...]:
        """How w1 and w2 are stored: a float type, or the format that has such codes."""
        return tuple(projection.encoding for projection in self.projections.values())

    @property
    def expert_bytes(self) -> int:
        return sum(entry.nbytes for projection in self.projections.values() for entry in projection.entries)

    @property
    def dtype(self) -> str:
        """That of the experts if they are floats, or else the one that the config states."""
        config = self.checkpoint.config
        stated = [part.values.get(key) for part in (config, config.top) for key in ("dtype", "torch_dtype")]
        candidates = [self.checkpoint.quantization.dtype, *self.encodings, *stated, "bfloat16"]
        return next(str(dtype) for dtype in candidates if dtype in FLOATS)

    def router_dtype(self, dtype: str) -> str | None:
        """MoE's argument, for a layer of this dtype. Rounding the router would send tokens to other experts."""
        stored = {self._matrices["router.weight"].encoding}
        if bias := self._vectors.get("router.bias"):
            stored.add(float_type(bias).name)
        return None if stored == {self.dtype} and dtype in (self.dtype, "float32") else "float32"

    def loaded_bytes(self, dtype: str) -> int:
        """Of the whole layer's matrices."""
        others = sum(math.prod(projection.shape) for projection in self._matrices.values())
        pairs = sum(pair.loaded_bytes(dtype) for pair in (self.routed, self.shared) if pair)
        return pairs + others * host.numpy_type(dtype).itemsize

    def packed_stem(self, weight: str) -> str:
        holder = f"{self._prefix}experts.{{e}}" if weight in PROJECTIONS else self._shared
        return f"{holder}.{PROJECTIONS[weight.removeprefix(SHARED)]}"

    def projection(self, weight: str) -> Projection | PackedProjection:
        """By a key of the checkpoint's `projection_shapes`."""
        pair = self.shared if self.shared and weight.startswith(SHARED) else self.routed
        return pair.projections[weight.removeprefix(SHARED)]

    def read_experts(
        self, weight: str, dtype: str, k_order: str | None = None, share: Share = WHOLE
    ) -> paddle.Tensor | QuantizedWeight:
        """The weight "w1" or "w2", on the current device."""
        k_order = self.checkpoint.k_order(self.projections[weight].encoding, k_order)
        return self.routed.read(weight, self._select(weight, share), dtype, k_order)

    def read_shared(self, dtype: str) -> dict[str, paddle.Tensor | QuantizedWeight]:
        """The shared expert's w1 and w2, and any row order, by their keys in the state_dict."""
        if not self.shared:
            return {}
        order = self.shared.row_order()
        weights = {} if order is None else {"shared.row_order": host.as_tensor(order, paddle.get_device())}
        for name, projection in self.shared.projections.items():
            k_order = self.checkpoint.k_order(projection.encoding, None)
            weight = self.shared.read(name, Selection.whole(projection.shape), dtype, k_order)
            weights[f"shared.{name}"] = (
                weight if isinstance(weight, QuantizedWeight) else weight.reshape(weight.shape[1:])
            )
        return weights

    def read_rest(self, dtype: str, share: Share = WHOLE) -> dict[str, paddle.Tensor]:
        """Every other tensor, by its key in the state_dict, on the current device. `share` cuts the experts'."""
        arrays, router = {}, self.router_dtype(dtype) or dtype
        dtypes = {"router.weight": router, "router.bias": router, "selection_bias": "float32"}
        for key, projection in self._matrices.items():
            arrays[key] = host.as_array(
                projection.read_floats(Selection.whole(projection.shape), dtypes.get(key, dtype))
            )[0]
        for key, entry in self._vectors.items():
            values = entry.array().view(float_type(entry))
            if np.isnan(values).any():  # routing would only pass over its expert
                raise entry.fault("holds NaN")
            if key == "b1" and self._naming.interleaved:
                values = np.concatenate([values[:, 0::2], values[:, 1::2]], axis=1)
            if key in AXES:
                selection = self._select(key, share)
                values = values[list(selection.experts)][:, np.concatenate(selection.columns)]
            else:
                values = values.reshape(-1)
            arrays[key] = np.empty(values.shape, host.numpy_type(dtypes.get(key, dtype)))
            copy_floats(arrays[key], values, entry)
        chosen, channels, _ = self._select("w2", share)
        if self._smooth_scales and "w2" in self.routed.formats:
            rows_of_experts = [finite_array(self._smooth_scales[expert])[channels] for expert in chosen]
            arrays["smooth_scale"] = np.stack(rows_of_experts).astype(np.float32)
        if (order := self.routed.row_order()) is not None:
            arrays["row_order"] = order[list(chosen)]
        return {key: host.as_tensor(array, paddle.get_device()) for key, array in arrays.items()}

    def _select(self, weight: str, share: Share) -> Selection:
        experts, width, hidden = self.checkpoint.expert_shapes["w2"]
        chosen = range(experts) if share.experts is None else share.experts
        channels = range(width) if share.channels is None else share.channels
        if not len(chosen) or min(chosen) < 0 or max(chosen) >= experts:
            raise ValueError(f"experts is {chosen} but must be one or more numbers from 0 to {experts - 1}")
        if channels.step != 1 or not 0 <= channels.start < channels.stop <= width:
            raise ValueError(f"channels is {channels} but must be a run within range({width})")
        halves = [channels, range(width + channels.start, width + channels.stop)][: self.checkpoint.halves]
        runs = {"hidden": [range(hidden)], "channel": halves if AXES[weight].halves else halves[:1]}
        *rows, columns = (runs[axis] for axis in AXES[weight].names[1:])
        return Selection(chosen, rows[0][0] if rows else range(1), columns)

    def _packed(self, weight: str) -> PackedProjection | None:
        checkpoint, shape = self.checkpoint, self.checkpoint.projection_shapes[weight]
        if not (format := checkpoint.quantization.formats.get((self.number, weight))):
            return None
        try:
            find_format(format).check_shape(shape, weight)
        except ValueError as error:
            raise CheckpointError(checkpoint.config.path, f"cannot read layer {self.number}: {error}") from error
        stem, zero_point = self.packed_stem(weight), checkpoint.quantization.zero_point
        return PackedProjection(checkpoint.shards, stem, FORMATS[format], shape, weight == "w2", zero_point)

    def _shared_part(self, weight: str, names: Sequence[str]) -> Projection | PackedProjection:
        _, rows, columns = self.checkpoint.projection_shapes[weight]
        return self._packed(weight) or self._dense([f"{self._shared}.{name}" for name in names], rows, columns)

    def _experts(self, weight: str, names: Sequence[str]) -> Projection | PackedProjection:
        if packed := self._packed(weight):
            return packed
        checkpoint, shape = self.checkpoint, self.checkpoint.expert_shapes[weight]
        experts, rows, columns = shape
        out_first, part = self._naming.experts_out_first, (rows, columns // len(names))
        names, find = [self._prefix + name for name in names], checkpoint.find_matrices
        if "{e}" in names[0]:
            parts = [[(find(name.format(e=e), part, out_first), ()) for name in names] for e in range(experts)]
        else:
            stacks = [find(name, (experts, *part), out_first) for name in names]
            parts = [[(stack, (expert,)) for stack in stacks] for expert in range(experts)]  # type: ignore[misc]
        return Projection(parts, shape, self._naming.interleaved and weight == "w1")

    def _dense(self, names: Sequence[str], rows: int, columns: int) -> Projection:
        part, out_first = (rows, columns // len(names)), self._naming.dense_out_first
        parts = [(self.checkpoint.find_matrices(name, part, out_first), ()) for name in names]
        return Projection([parts], (1, rows, columns))

    def _vector(self, name: str, *shapes: tuple[int, ...]) -> Entry:
        entry = self.checkpoint.shards.entry(self._prefix + name, *shapes)
        float_type(entry)
        return entry

    def _refuse_unused(self) -> None:
        """Ignoring a scale, a bias or an expert would give wrong results without a word."""
        family = self.checkpoint.family
        shared = self.shared.projections.values() if self.shared else ()
        matrices = [*self.projections.values(), *self._matrices.values(), *shared]
        used = {*self._vectors.values(), *self._smooth_scales, *(entry for part in matrices for entry in part.entries)}
        beside = self.checkpoint.shards.entries(self._shared) if self._naming.shared_beside_block else []
        for entry in (*self.checkpoint.shards.entries(self._prefix), *beside):
            name = entry.name.removeprefix(self._prefix)
            if entry in used or name.endswith(_COUNTER):
                continue
            if family.always_saves_selection_bias and name in family.selection_bias and not entry.array().any():
                continue
            if entry.name.startswith(self._shared) and not self.shared:
                raise entry.fault(f"belongs to a shared expert, but {CONFIG} has none")
            raise entry.fault(
                f"is no part of the {family.name} block that {CONFIG} describes, and could change its result"
            )
