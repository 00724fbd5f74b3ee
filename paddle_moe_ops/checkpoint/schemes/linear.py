"""A weight that a scheme is asked to find, and access to the tensors beside it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from paddle_moe_ops._paddle.dtypes import stored_type
from paddle_moe_ops.checkpoint.schemes.quantized import Block, Quantized
from paddle_moe_ops.checkpoint.shards import Shards
from paddle_moe_ops.checkpoint.tensor_file import Entry

# These serve engines that quantise the tokens too. Ours stay floats.
_FOR_TOKENS = ("input_scale", "input_zero_point", "input_global_scale", "output_scale", "output_zero_point")
# Some writers save these for every layer.
_HARMLESS_IF_ZERO = ("bias", "weight_zero_point")


class Linear(NamedTuple):
    """One linear layer, or a stack of them. Its tensors are named as in PyTorch: "weight", "weight_scale", "qzeros"."""

    shards: Shards
    name: str  # of its weight, were that a float
    leading: tuple[int, ...]  # the axes of a stack
    outputs: int  # N
    inputs: int  # K
    out_first: bool

    @classmethod
    def of(cls, shards: Shards, name: str, shape: Sequence[int], out_first: bool) -> "Linear":
        """`shape` is [..., K, N]."""
        return cls(shards, name, tuple(shape[:-2]), shape[-1], shape[-2], out_first)

    def has(self, tensor: str, *types: str) -> bool:
        """With `types`, only if it has one of them."""
        name = self._name_of(tensor)
        return name in self.shards and (not types or self.shards.entry(name).dtype.name in types)

    def entry(self, tensor: str, types: Collection[str] = (), *shapes: Sequence[int]) -> Entry:
        """`shapes` are those of one matrix of the stack."""
        entry = self.shards.entry(self._name_of(tensor), *((*self.leading, *shape) for shape in shapes))
        if types and stored_type(entry.dtype).name not in types:
            raise entry.fault(f"is {entry.dtype} but must be {' or '.join(types)}")
        return entry

    def packed(self, tensor: str, types: Collection[str], shape: Sequence[int]) -> Entry:
        """Codes that share their bytes or words. Only PyTorch's linear layers have an agreed way of packing them."""
        if not self.out_first:
            raise self.entry(tensor).fault("is packed, which is not supported for a weight that has its inputs first")
        return self.entry(tensor, types, shape)

    def oriented(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return (*self.leading, outputs, inputs) if self.out_first else (*self.leading, inputs, outputs)

    def block(self, outputs: int, inputs: int) -> Block:
        """The weights that share a scale, with 0 for a side that covers the matrix."""
        return Block(outputs * (outputs < self.outputs), inputs * (inputs < self.inputs))

    def grid(self, block: Block) -> tuple[int, int]:
        """The shape of the scales, with the outputs first."""
        return -(-self.outputs // (block.outputs or self.outputs)), -(-self.inputs // (block.inputs or self.inputs))

    def grid_entry(self, tensor: str, types: Collection[str], block: Block) -> Entry:
        """A value for each block. Writers differ in which axes of one element they keep."""
        rows, columns = self.oriented(*self.grid(block))[-2:]
        shapes = [(rows, columns), (rows, 1, columns, 1), (rows,), ()][: 2 + (columns == 1) + (rows * columns == 1)]
        return self.entry(tensor, types, *shapes)

    def with_others(self, *entries: Entry | None) -> tuple[Entry, ...]:
        """The entries that are read, and those of this layer that cannot change a result."""
        read = [entry for entry in entries if entry]
        unread = [self.entry(name) for name in _HARMLESS_IF_ZERO if self.has(name) and self.entry(name) not in read]
        zeros = [entry for entry in unread if not entry.array().any()]
        return (*read, *zeros, *(self.entry(name) for name in _FOR_TOKENS if self.has(name)))

    def _name_of(self, tensor: str) -> str:
        if tensor.startswith("weight"):  # a stack's name may lack the word
            return self.name + tensor.removeprefix("weight")
        return self.name.removesuffix("weight") + tensor


class Setting(Protocol):
    """One way of storing a matrix that a config states. Equal settings are equal values."""

    def find(self, linear: Linear) -> Quantized | None:
        """None if its tensors are of another kind. An error if they are of this kind, but do not fit."""
