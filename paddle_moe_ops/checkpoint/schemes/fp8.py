"""quant_method "fp8", as in DeepSeek-V3; and a byte for each weight, which other schemes store likewise."""

from dataclasses import dataclass

import numpy as np

from paddle_moe_ops._paddle.dtypes import FLOATS
from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.matrices import Index
from paddle_moe_ops.checkpoint.schemes.linear import Linear, Setting
from paddle_moe_ops.checkpoint.schemes.mxfp4 import E8M0, Mxfp4
from paddle_moe_ops.checkpoint.schemes.quantized import Codes, Coding, Quantized, scale_type, scales
from paddle_moe_ops.checkpoint.tensor_file import Entry

FP8 = ("float8_e4m3fn", "float8_e5m2")
TENSOR, CHANNEL = (0, 0), (1, 0)  # as blocks
_FORMATS = {"float8_e4m3fn": "fp8_block", "int8": "wint8"}
_SCALES = ("weight_scale_inv", "scale", "weight_scale")  # each multiplies


def settings(section: Config, model: Config) -> list[Setting]:
    found: list[Setting] = []
    if block := read_block(section, "weight_block_size"):
        found.append(Bytes(FP8, block, _SCALES, expanded_by_default=True))
    elif section.get("quant_method") == "fp8":
        found += [Bytes(FP8, whole, _SCALES[::-1]) for whole in (TENSOR, CHANNEL)]
    stating = [part for part in (section, model, model.top) if part.get("expert_dtype") is not None]
    if stating and stating[0].text("expert_dtype", among=("fp4", "fp8")) == "fp4":  # as in DeepSeek-V4
        found.append(Mxfp4("weight", ("scale", "weight_scale_inv")))
    return found


def read_block(config: Config, key: str) -> tuple[int, int] | None:
    block = config.integers(key)
    if block and (len(block) != 2 or min(block) < 1):
        raise config.fault(key, "two positive numbers")
    return (block[0], block[1]) if block else None


@dataclass(frozen=True)
class Bytes:
    types: tuple[str, ...]
    block: tuple[int, int]  # along the weight's own axes
    scale_names: tuple[str, ...] = ("weight_scale",)  # whichever exists
    symmetric: bool = True
    expanded_by_default: bool = False

    def find(self, linear: Linear) -> Quantized | None:
        if not linear.has("weight", *self.types):
            return None
        weight = linear.shards.entry(linear.name, linear.oriented(linear.outputs, linear.inputs))
        block = linear.block(*(self.block if linear.out_first or self.block == CHANNEL else self.block[::-1]))
        name = next(filter(linear.has, self.scale_names), self.scale_names[0])
        scale = linear.grid_entry(name, (*FLOATS, *E8M0) if weight.dtype.name in FP8 else FLOATS, block)
        zero_point = None if self.symmetric else linear.grid_entry("weight_zero_point", ["int8"], block)

        def outputs_first(values: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
            return values.reshape(shape) if linear.out_first else values.reshape(shape[::-1]).T

        def codes(index: Index) -> Codes:
            def grid(entry: Entry) -> np.ndarray:
                return outputs_first(np.asarray(scales(entry, index)), linear.grid(block))

            return Codes(outputs_first(weight.array()[index], shape), grid(scale), zero_point and grid(zero_point))

        format, shape = _FORMATS.get(weight.dtype.name, weight.dtype.name), (linear.outputs, linear.inputs)
        coding, entries = Coding(format, block, scale_type(scale), not self.symmetric), (weight, scale, zero_point)
        return Quantized(linear.with_others(*entries), shape, coding, codes, None, self.expanded_by_default)
