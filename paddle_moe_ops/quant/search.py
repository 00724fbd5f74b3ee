"""Encodes wint2, wint2.5 and wint2.75, by the search of kernels/quantize."""

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.calls import call
from paddle_moe_ops.formats.arrays import Packed
from paddle_moe_ops.formats.windows import WindowsFormat


def encode(matrix: np.ndarray, format: WindowsFormat, group_size: int | None, metric: paddle.Tensor | None) -> Packed:
    outputs = call("pmo_quantize", host.as_tensor(matrix, paddle.CPUPlace()), metric, format.id, [])
    return format.pack(*map(host.as_array, outputs))
