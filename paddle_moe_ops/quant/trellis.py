"""Encodes trellis2 to trellis4, by the search of kernels/trellis_search."""

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.calls import call
from paddle_moe_ops.formats.arrays import Packed
from paddle_moe_ops.formats.base import Format


def encode(matrix: np.ndarray, format: Format, group_size: int | None, metric: paddle.Tensor | None) -> Packed:
    words, scales = call("pmo_encode_trellis", host.as_tensor(matrix, paddle.CPUPlace()), metric, format.id)
    return {"qweight": host.as_array(words), "scale": host.as_array(scales)}
