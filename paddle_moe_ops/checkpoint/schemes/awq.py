"""AWQ's "gemm" layout: 4-bit integers and zero points, both packed along the outputs and out of order."""

from dataclasses import dataclass

import numpy as np

from paddle_moe_ops._paddle.dtypes import FLOATS
from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.matrices import Index
from paddle_moe_ops.checkpoint.schemes.linear import Linear
from paddle_moe_ops.checkpoint.schemes.quantized import Codes, Coding, Quantized, scale_type, scales
from paddle_moe_ops.checkpoint.schemes.words import WORDS, levels, read_group_size, word_count

_NIBBLE_OF_OUTPUT = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])


def settings(section: Config, model: Config) -> list["Awq"]:
    for key in ("version", "format", "checkpoint_format"):
        section.text(key, "gemm", ("gemm", "GEMM"))
    if section.get("backend") == "llm-awq":
        raise section.fault("backend", "one that stores the gemm layout")
    section.refuse("rotation", "adapter")
    require_four_bits(section)
    return [Awq(read_group_size(section), not section.flag("zero_point", True))]


def require_four_bits(keys: Config) -> None:
    if keys.integer("bits", 4) != 4:
        raise keys.fault("bits", "4 in AWQ's layout")


@dataclass(frozen=True)
class Awq:
    group_size: int  # 0 for a whole column
    symmetric: bool

    def find(self, linear: Linear) -> Quantized | None:
        if not linear.has("qweight"):
            return None
        block, outputs, words = linear.block(1, self.group_size), linear.outputs, word_count(linear.outputs, 4)
        count = linear.grid(block)[1]
        qweight = linear.packed("qweight", WORDS, (linear.inputs, words))
        scale = linear.entry("scales", FLOATS, (count, outputs))
        qzeros = linear.entry("qzeros", WORDS, (count, words)) if linear.has("qzeros") or not self.symmetric else None

        def by_output(packed: np.ndarray) -> np.ndarray:
            nibbles = levels(packed, 4).reshape(len(packed), words, 8)
            return nibbles.take(_NIBBLE_OF_OUTPUT, axis=2).reshape(len(packed), -1)[:, :outputs].T

        def codes(index: Index) -> Codes:
            if self.symmetric and qzeros and by_output(qzeros.array()[index]).any():
                raise qzeros.fault("holds zero points other than 8, but the config says that there are none")
            zero_point = by_output(qzeros.array()[index]) if qzeros and not self.symmetric else None
            return Codes(by_output(qweight.array()[index]), scales(scale, index).T, zero_point)

        coding = Coding("wint4", block, scale_type(scale), not self.symmetric)
        return Quantized(linear.with_others(qweight, scale, qzeros), (outputs, linear.inputs), coding, codes)
