"""How one matrix of a layer is to be quantised."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.formats import FORMATS, QuantizedWeight, find_format
from paddle_moe_ops.ops.arguments import flag
from paddle_moe_ops.quant import quantize
from paddle_moe_ops.quant.scales import column_scales, set_column_scales, unbiasing_factors


class Encoding(NamedTuple):
    """The arguments of `quantize`."""

    format: str
    k_order: str = "natural"
    group_size: int | None = None
    zero_point: bool = False

    def encode(self, w: host.Array, hessian: np.ndarray | None = None) -> QuantizedWeight:
        """As `quantize`, but with unbiased scales. The result is on the CPU."""
        weight = quantize(w, **self._asdict(), hessian=hessian).to(paddle.CPUPlace())
        if FORMATS[self.format].shrinks:
            pairs = ((host.expert_array(w, e), weight.dequantize_expert(e)) for e in range(w.shape[0]))
            factors = np.stack([unbiasing_factors(*pair, hessian) for pair in pairs])
            set_column_scales(weight, column_scales(weight) * factors)
        return weight


class EncodingOptions(NamedTuple):
    """For several matrices. Each option applies to those whose format takes it."""

    k_order: str = "natural"
    group_size: int | None = None
    zero_point: bool = False

    def encoding(self, name: str) -> Encoding:
        format = find_format(name)
        k_order = format.check_k_order(self.k_order if format.needs_k_order else "natural")
        group_size = self.group_size if self.group_size in format.group_sizes else None
        return Encoding(name, k_order, group_size, self.zero_point and "zero_point" in format.optional_names)

    def check(self, names: Iterable[str]) -> None:
        """An option that none of these formats takes is a mistake."""
        encodings = [self.encoding(name) for name in names]
        if not any(each.group_size for each in encodings):
            FORMATS[encodings[0].format].check_group_size(self.group_size)
        if flag("zero_point", self.zero_point) and not any(each.zero_point for each in encodings):
            raise ValueError(f"zero_point is True but {encodings[0].format} has none; wint4 and wint8 do")
