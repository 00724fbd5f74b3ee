"""compressed-tensors, which llm-compressor writes. Each group of its config is a setting."""

from dataclasses import dataclass

import numpy as np

from paddle_moe_ops._paddle.dtypes import FLOATS
from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.matrices import Index
from paddle_moe_ops.checkpoint.schemes.fp8 import CHANNEL, FP8, TENSOR, Bytes, read_block
from paddle_moe_ops.checkpoint.schemes.linear import Linear, Setting
from paddle_moe_ops.checkpoint.schemes.mxfp4 import Mxfp4
from paddle_moe_ops.checkpoint.schemes.nvfp4 import Nvfp4
from paddle_moe_ops.checkpoint.schemes.quantized import Codes, Coding, Quantized, scale_type, scales
from paddle_moe_ops.checkpoint.schemes.words import WORDS, levels, read_bits, read_group_size, word_count

# For each format, the types and widths that its weights may have.
_FORMATS = {
    "pack-quantized": [("int", 4), ("int", 8)],
    "int-quantized": [("int", 4), ("int", 8)],
    "float-quantized": [("float", 8)],
    "mxfp8-quantized": [("float", 8)],
    "naive-quantized": [("int", 4), ("int", 8), ("float", 8)],
    "mxfp4-pack-quantized": [("float", 4)],
    "nvfp4-pack-quantized": [("float", 4)],
}
# Each with its group size.
_FOUR_BIT_FLOATS: dict[str, tuple[Setting, int]] = {
    "mxfp4-pack-quantized": (Mxfp4("weight_packed", ("weight_scale",)), 32),
    "nvfp4-pack-quantized": (Nvfp4("weight_packed", "weight_global_scale", divides=True), 16),
}
_REORDERS = {"weight": False, "static": False, "group": True, "dynamic": True}  # by actorder


def settings(section: Config, model: Config) -> list[Setting]:
    section.refuse("transform_config", "moe_sparsity_config")
    section.section("sparsity_config").text("format", "dense", ["dense"])
    listed = section.section("config_groups")
    groups = [group for group in map(listed.section, listed.values) if group.get("weights") is not None]
    return [
        _setting(group.section("weights"), (group if group.get("format") else section).text("format", among=_FORMATS))
        for group in groups
    ]


def _setting(weights: Config, format: str) -> Setting:
    weights.refuse("dynamic", "sub_block_structure")
    kind = weights.text("type", "int", sorted({kind for kind, _ in _FORMATS[format]}))
    if (kind, bits := read_bits(weights, "num_bits", 8)) not in _FORMATS[format]:
        raise weights.fault("num_bits", f"{12 - bits} for the {kind}s of {format}")
    symmetric, block, actorder = weights.flag("symmetric", True), _block(weights), weights.get("actorder")
    reordered = actorder if isinstance(actorder, bool) else _REORDERS[weights.text("actorder", "weight", _REORDERS)]
    if kind == "float" and not symmetric:
        raise weights.fault("symmetric", "true for floats")
    if format == "pack-quantized":
        return Packed(bits, block, symmetric, reordered)
    if reordered:
        raise weights.fault("actorder", f"weight or static for {format}")
    if format not in _FOUR_BIT_FLOATS:
        return Bytes(FP8 if kind == "float" else ("int8",), block, symmetric=symmetric)
    setting, size = _FOUR_BIT_FLOATS[format]
    if block != (1, size):
        raise weights.fault("group_size", f"{size}, with a strategy of groups, for {format}")
    return setting


def _block(weights: Config) -> tuple[int, int]:
    implied = "tensor" if weights.get("group_size") is None else "group"
    strategy = weights.text("strategy", implied, ("tensor", "channel", "group", "tensor_group", "block"))
    if strategy.endswith("group"):
        return 1, read_group_size(weights)
    if strategy != "block":
        return TENSOR if strategy == "tensor" else CHANNEL
    if block := read_block(weights, "block_structure"):
        return block
    raise weights.fault("block_structure", "two positive numbers")


@dataclass(frozen=True)
class Packed:
    """Unsigned integers in words along the inputs."""

    bits: int
    block: tuple[int, int]
    symmetric: bool
    reordered: bool

    def find(self, linear: Linear) -> Quantized | None:
        if not linear.has("weight_packed", *WORDS):
            return None
        bits, shape, block = self.bits, (linear.outputs, linear.inputs), linear.block(*self.block)
        grid = linear.grid(block)
        words = linear.packed("weight_packed", WORDS, (linear.outputs, word_count(linear.inputs, bits)))
        scale = linear.grid_entry("weight_scale", FLOATS, block)
        stated = linear.entry("weight_shape") if linear.has("weight_shape") else None
        groups = linear.entry("weight_g_idx", ["int32", "int64"], [linear.inputs]) if self.reordered else None
        zeros = None
        if not self.symmetric and linear.has("weight_zero_point", *WORDS):
            zeros = linear.entry("weight_zero_point", WORDS, (word_count(grid[0], bits), grid[1]))
        elif not self.symmetric:  # older versions pack none, and newer ones not those of tensors and blocks
            zeros = linear.grid_entry("weight_zero_point", ["int8"], block)

        def zero_points(stored: np.ndarray) -> np.ndarray:
            return stored.reshape(grid) if stored.dtype == np.int8 else levels(stored.T, bits)[:, : grid[0]].T

        def codes(index: Index) -> Codes:
            if stated and tuple(found := stated.array().ravel().tolist())[-2:] != shape:
                raise stated.fault(f"is {found} but the config implies {list(shape)}")
            values = levels(words.array()[index], bits)[:, : linear.inputs]
            return Codes(values, scales(scale, index).reshape(grid), zeros and zero_points(zeros.array()[index]))

        coding = Coding(f"wint{bits}", block, scale_type(scale), not self.symmetric)
        return Quantized(linear.with_others(words, scale, zeros, groups, stated), shape, coding, codes, groups)
