"""NVFP4: e2m1 codes, with an e4m3 scale for each 16 inputs and a float for the whole matrix."""

from dataclasses import dataclass

import numpy as np

from paddle_moe_ops._paddle.dtypes import FLOATS
from paddle_moe_ops.checkpoint.matrices import Index
from paddle_moe_ops.checkpoint.schemes.linear import Linear
from paddle_moe_ops.checkpoint.schemes.mxfp4 import PAIRS
from paddle_moe_ops.checkpoint.schemes.quantized import Block, Codes, Coding, Quantized, scales

_BLOCK = Block(1, 16)


@dataclass(frozen=True)
class Nvfp4:
    codes_name: str
    global_name: str
    divides: bool  # by that float, which otherwise multiplies

    def find(self, linear: Linear) -> Quantized | None:
        if not linear.has(self.codes_name, *PAIRS):
            return None
        pairs = linear.packed(self.codes_name, PAIRS, (linear.outputs, -(-linear.inputs // 2)))
        scale = linear.entry("weight_scale", ["float8_e4m3fn"], linear.grid(_BLOCK))
        whole = linear.grid_entry(self.global_name, FLOATS, Block(0, 0))

        def codes(index: Index) -> Codes:
            factor = float(scales(whole, index).item())
            if not np.isfinite(factor) or (self.divides and not factor):
                raise whole.fault(f"is {factor}, which cannot scale a weight")
            factor = 1 / factor if self.divides else factor
            return Codes(pairs.array()[index].view(np.uint8), scales(scale, index), global_scale=factor)

        coding = Coding("nvfp4", _BLOCK, scale.dtype)
        return Quantized(linear.with_others(pairs, scale, whole), (linear.outputs, linear.inputs), coding, codes)
