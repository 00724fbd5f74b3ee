"""GPTQ: integers that are packed along the inputs, with zero points that are packed along the outputs."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from paddle_moe_ops._paddle.dtypes import FLOATS
from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.matrices import Index
from paddle_moe_ops.checkpoint.schemes.linear import Linear
from paddle_moe_ops.checkpoint.schemes.quantized import Codes, Coding, Quantized, natural_blocks, scale_type, scales
from paddle_moe_ops.checkpoint.schemes.words import WORDS, levels, read_bits, read_group_size, word_count
from paddle_moe_ops.checkpoint.tensor_file import Entry

_VERSIONS = {"gptq": 1, "gptq_v2": 2}


@dataclass(frozen=True)
class Gptq:
    bits: int
    group_size: int  # 0 for a whole column
    symmetric: bool
    version: int  # the first stores each zero point less 1
    desc_act: bool | None = None  # None if the config does not say

    def overridden(self, keys: Config) -> "Gptq":
        return replace(
            self,
            bits=read_bits(keys, "bits", self.bits),
            group_size=read_group_size(keys, self.group_size),
            symmetric=self.symmetric if keys.get("sym") is None else keys.flag("sym", True),
            desc_act=self.desc_act if keys.get("desc_act") is None else keys.flag("desc_act", False),
        )

    def find(self, linear: Linear) -> Quantized | None:
        if not linear.has("qweight"):
            return None
        bits, outputs, inputs, block = self.bits, linear.outputs, linear.inputs, linear.block(1, self.group_size)
        count = linear.grid(block)[1]
        qweight = linear.packed("qweight", WORDS, (word_count(inputs, bits), outputs))
        scale = linear.entry("scales", FLOATS, (count, outputs))
        qzeros = linear.entry("qzeros", WORDS, (count, word_count(outputs, bits)))
        groups = linear.entry("g_idx", ["int32", "int64"], [inputs]) if self.desc_act or linear.has("g_idx") else None

        def codes(index: Index) -> Codes:
            if groups and self.desc_act is False and (groups.array()[index] != natural_blocks(inputs, block)).any():
                raise groups.fault("puts the inputs in another order, but desc_act is false")
            zero_point = self._zero_points(qzeros, levels(qzeros.array()[index], bits)[:, :outputs].T)
            return Codes(levels(qweight.array()[index].T, bits)[:, :inputs], scales(scale, index).T, zero_point)

        entries = linear.with_others(qweight, scale, qzeros, groups)
        coding = Coding(f"wint{bits}", block, scale_type(scale), not self.symmetric)
        return Quantized(entries, (outputs, inputs), coding, codes, None if self.desc_act is False else groups)

    def _zero_points(self, qzeros: Entry, stored: np.ndarray) -> np.ndarray | None:
        half, offset = 2 ** (self.bits - 1), 2 - self.version
        if self.symmetric:
            if (stored == -offset).all():
                return None
            if (stored == offset - 1).all():
                label = f"GPTQ v{3 - self.version}, but the config says v{self.version}"
                raise qzeros.fault(f"holds the zero points of {label}; correct its checkpoint_format or packing_format")
            raise qzeros.fault(f"holds zero points other than {half}, but sym is true")
        if offset and (wrapped := stored == half - 1).any():
            doubt = (
                "which GPTQ v1 cannot hold. If an old tool wrote them, the next column's is off by 1 in those groups"
            )
            warnings.warn(f"{qzeros.file.path.parent}: some zero points are read as 0, {doubt}", stacklevel=1)
            return np.where(wrapped, np.int8(-half), stored + np.int8(1))
        return stored + np.int8(offset)


def settings(section: Config, model: Config) -> list[Gptq]:
    section.refuse("rotation", "adapter", "is_marlin_format")
    section.text("pack_dtype", "int32", ["int32"])
    version = _VERSIONS[section.text(("checkpoint_format", "format"), "gptq", _VERSIONS)]
    usual = Gptq(read_bits(section, "bits"), read_group_size(section), True, version).overridden(section)
    return [usual, *map(usual.overridden, overrides(section.section("dynamic")))]


def overrides(layers: Config) -> list[Config]:
    """The settings of single layers, but for those that are left in floats."""
    listed = [layers.section(pattern) for pattern in layers.values if not pattern.startswith("-:")]
    quantized = [keys for keys in listed if keys.get("bits") not in (16, 32)]
    for keys in quantized:
        keys.refuse("adapter")
    return quantized
