"""Small random layers for the interpreter. Each has a pair with no expert, a repeated id and an idle expert."""

import numpy as np

from paddle_moe_ops import QuantizedWeight
from paddle_moe_ops.formats import FORMATS
from tests.tensors import rounded

TOLERANCE = {"float32": 1e-5, "float16": 2e-3}
EXPERTS, TOP_K = 4, 3
# Ranges of code_scale and code_zp that lead to each CodeKind.
CODES = {"wint2": (100, 900), "wint2 float permuted": (100.3, -900.7), "wint2 any": (1.3e4, 7e5)}
QUANTIZED = [*CODES, "wint2.5", "wint2.75", "wint4", "wint4 float16", "wint8 bfloat16", "wint8 float32"]


def random_weight(rng, name, shape, dtype):
    if name is None:
        return (rng.standard_normal(shape) * shape[1] ** -0.5).astype(dtype)
    format = FORMATS[name.split()[0]]
    shapes = format.packed_shapes(shape)
    if "scale" in shapes:  # a second word in the name is the dtype of group scales
        size = (shape[0], shape[1] // 64, shape[2]) if " " in name else shapes["scale"]
        scale = rng.uniform(-1.5, 1.5, size) / (4 if format.name == "wint4" else 64) * shape[1] ** -0.5
        qweight = rng.integers(-128, 128, shapes["qweight"], np.int8)
        return QuantizedWeight.from_packed(
            format.name, qweight=qweight, scale=rounded(scale, [*name.split(), "float32"][1])
        )
    unit = {"wint2": 1 / 160, "wint2.5": 1 / 11000, "wint2.75": 1 / 41}[format.name] * shape[1] ** -0.5
    packed = {
        "qweight": rng.integers(0, 1 << 16, shapes["qweight"]).astype(format.qweight_type),
        "super_scale": (rng.uniform(0.5, 1.5, shapes["super_scale"]) * unit).astype(np.float32),
    }
    if format.has_code_map:
        packed["local_scale"] = rng.integers(0, 256, shapes["local_scale"]).astype(np.uint8)
        for key, typical in zip(("code_scale", "code_zp"), CODES[name], strict=True):
            values = (typical * rng.uniform(0.8, 1.2, shapes[key])).astype(np.float32)
            packed[key] = values.round() if name == "wint2" else values
    return QuantizedWeight.from_packed(format.name, k_order="permuted" if "permuted" in name else "natural", **packed)


def values_of(w):
    return w.dequantize().numpy() if isinstance(w, QuantizedWeight) else w


def problem(dtype, tokens, hidden, intermediate, gated=True, activation="silu", biases=False, formats=(None, None)):
    rng = np.random.default_rng(tokens)
    width = intermediate * (1 + gated)
    ids = rng.choice([0, 1, 3], (tokens, TOP_K)).astype(np.int64 if tokens % 2 else np.int32)
    ids[0] = 3, 2**32 if tokens % 2 else EXPERTS, 3
    ids[1:2, 0] = -1
    return dict(
        x=(rng.standard_normal((tokens, hidden)) * (6 if activation == "swiglu_clamped" else 1)).astype(dtype),
        w1=random_weight(rng, formats[0], (EXPERTS, hidden, width), dtype),
        w2=random_weight(rng, formats[1], (EXPERTS, intermediate, hidden), dtype),
        topk_weights=rng.uniform(-1, 1, ids.shape).astype(np.float32),
        ids=ids,
        b1=rng.standard_normal((EXPERTS, width)).astype(dtype) if biases else None,
        b2=rng.standard_normal((EXPERTS, hidden)).astype(dtype) if biases else None,
        activation=activation,
    )
