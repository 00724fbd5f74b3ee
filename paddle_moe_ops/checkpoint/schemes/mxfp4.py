"""MXFP4: e2m1 codes, with a power of two for each 32 inputs."""

from dataclasses import dataclass

import numpy as np

from paddle_moe_ops.checkpoint.matrices import Index
from paddle_moe_ops.checkpoint.schemes.linear import Linear
from paddle_moe_ops.checkpoint.schemes.quantized import Block, Codes, Coding, Quantized, scale_type, scales
from paddle_moe_ops.checkpoint.tensor_file import Entry

E8M0 = ("uint8", "float8_e8m0fnu")
PAIRS = ("uint8", "int8")  # of codes
_BLOCK = Block(1, 32)


@dataclass(frozen=True)
class Blocks:
    """gpt-oss's container."""

    def find(self, linear: Linear) -> Quantized | None:
        if linear.has("weight") or not linear.has("weight_blocks"):
            return None
        grid = linear.grid(_BLOCK)
        blocks = linear.entry("weight_blocks", ["uint8"], (*grid, _BLOCK.inputs // 2))
        return _quantized(linear, blocks, linear.entry("weight_scales", E8M0, grid))._replace(expanded_by_default=True)


@dataclass(frozen=True)
class Mxfp4:
    """The containers of DeepSeek-V4 and compressed-tensors."""

    codes_name: str
    scale_names: tuple[str, ...]  # whichever exists

    def find(self, linear: Linear) -> Quantized | None:
        if not linear.has(self.codes_name, *PAIRS):
            return None
        pairs = linear.packed(self.codes_name, PAIRS, (linear.outputs, -(-linear.inputs // 2)))
        name = next(filter(linear.has, self.scale_names), self.scale_names[0])
        return _quantized(linear, pairs, linear.entry(name, E8M0, linear.grid(_BLOCK)))


def _quantized(linear: Linear, pairs: Entry, scale: Entry) -> Quantized:
    def codes(index: Index) -> Codes:
        return Codes(pairs.array()[index].view(np.uint8).reshape(linear.outputs, -1), scales(scale, index))

    coding = Coding("mxfp4", _BLOCK, scale_type(scale))
    return Quantized(linear.with_others(pairs, scale), (linear.outputs, linear.inputs), coding, codes)
