"""A checkpoint's tensors outside its MoE blocks."""

import math
from collections.abc import Mapping

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.checkpoint.config import CONFIG
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.matrices import Floats, copy_floats, finite_array, float_type
from paddle_moe_ops.checkpoint.namings import NAMINGS
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.model.parts import Dense

_IMPLIED = "rotary_emb.inv_freq"  # older transformers saved it, and none reads it
# These serve engines that quantise attention's queries and cache. Ours stay floats.
_FOR_THE_CACHE = tuple(f".{name}_{part}" for name in ("q", "k", "v", "kv") for part in ("scale", "zero_point"))


class Weights:
    """Checks the tensors that it is asked for, and counts their bytes. With `survey` it reads no matrix.

    `dtype` is that of the matrices. With None each keeps its own, and a quantised one becomes `expanded`.
    """

    def __init__(self, checkpoint: Checkpoint, prefix: str, dtype: str | None, expanded: str, survey: bool) -> None:
        self._checkpoint, self._prefix, self._survey = checkpoint, prefix, survey
        self._dtype, self._expanded = dtype, expanded
        self._used: set[str] = set()
        self.out_first = NAMINGS[checkpoint.naming].dense_out_first  # as PyTorch stores a linear layer
        self.nbytes = 0

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._checkpoint.shards

    def has_layer(self, name: str) -> bool:
        """Whether it is stored in floats or in any scheme."""
        return any(f"{name}.{tensor}" in self for tensor in ("weight", "qweight", "weight_packed"))

    def fault(self, name: str, cause: str) -> CheckpointError:
        return self._checkpoint.shards.entry(self._prefix + name).fault(cause)

    def vector(self, name: str, *shape: int) -> np.ndarray:
        entry = self._checkpoint.shards.entry(self._prefix + name, shape)
        self._used.add(entry.name)
        self.nbytes += 4 * math.prod(shape)
        float_type(entry)
        return np.zeros(shape, np.float32) if self._survey else finite_array(entry).astype(np.float32)

    def matrix(self, parts: Mapping[str, int], inputs: int, out_first: bool) -> paddle.Tensor:
        """[outputs, inputs] on the CPU. `parts` names the layers that lie one above another, with their outputs."""
        found = [
            self._checkpoint.find_matrices(f"{self._prefix}{name}.weight", (inputs, outputs), out_first)
            for name, outputs in parts.items()
        ]
        self._used.update(entry.name for stored in found for entry in stored.entries)
        dtypes = {stored.encoding if isinstance(stored, Floats) else self._expanded for stored in found}
        dtype = host.numpy_type(self._dtype or (dtypes.pop() if len(dtypes) == 1 else "float32"))
        shape = sum(parts.values()), inputs
        self.nbytes += math.prod(shape) * dtype.itemsize
        if self._survey:
            return host.zeros((1, 1), dtype)[0]
        tensor, values = host.zeros(shape, dtype)
        for target, stored in zip(np.split(values, np.cumsum(list(parts.values()))[:-1]), found, strict=True):
            copy_floats(target, stored.read(()).T, stored.entries[0])
        return tensor

    def dense(
        self,
        parts: Mapping[str, int],
        inputs: int,
        has_bias: bool = False,
        order: np.ndarray | None = None,
        unbiased: str = "",
        fused: str = "",
    ) -> Dense:
        """One layer that computes several. `order` lists their outputs in the order that it is to give them.

        The part that is named `unbiased` has no bias, whatever the others have. Where a layer named `fused` is stored,
        it holds all the parts.
        """
        stored = {fused: sum(parts.values())} if f"{fused}.weight" in self else parts
        weight = self.matrix(stored, inputs, self.out_first)
        biases = [
            np.zeros(outputs, np.float32) if name == unbiased else self.vector(f"{name}.bias", outputs)
            for name, outputs in stored.items()
            if has_bias
        ]
        bias = np.concatenate(biases) if biases else None
        if order is not None and not self._survey:
            values = host.as_array(weight)
            values[...], bias = values[order], None if bias is None else bias[order]
        weight = host.moved(weight, paddle.get_device())
        return Dense(weight, inputs, parts, None if bias is None else paddle.to_tensor(bias), order)

    def refuse_unused(self, *elsewhere: str) -> None:
        """Ignoring a bias, a scale or a norm would give wrong results without a word."""
        shards, skipped = self._checkpoint.shards, tuple(self._prefix + name for name in elsewhere)
        harmless = (_IMPLIED, *(_FOR_THE_CACHE if self._checkpoint.quantization.source else ()))
        for name in shards.names:
            if name.startswith(self._prefix) and not (
                name in self._used or name.startswith(skipped) or name.endswith(harmless)
            ):
                family = self._checkpoint.family.name
                raise shards.entry(name).fault(
                    f"is no part of the {family} model that {CONFIG} describes, and could change its result"
                )
