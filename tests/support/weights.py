"""Seeded quantised weights of every format."""

import functools
import weakref

import numpy as np

import paddle_moe_ops as pmo
from paddle_moe_ops.formats import FORMATS
from tests.support.tensors import rounded, to_numpy

TRELLISES = [name for name, format in FORMATS.items() if format.encoder == "trellis"]
_SCALE_BYTES = {"mxfp4": (110, 120), "nvfp4": (0, 127)}
_VALUES = weakref.WeakKeyDictionary()


def _code_map(rng, shape, codes):
    """wint2's code_scale and code_zp. Each kind of `codes` is decoded with other arithmetic."""
    lowest, highest = {"bytes": (-100, 100), "float": (64, 128), "any": (-1e5, 1e5)}[codes]
    scale, zero = rng.uniform(lowest, highest, shape), rng.uniform(26000, 40000, shape)
    if codes == "float":  # every other column has codes of both signs
        scale[:, ::2], zero[:, ::2] = rng.uniform(-130, 130, shape)[:, ::2], rng.uniform(-999, 999, shape)[:, ::2]
    return np.float32(np.floor([scale, zero]) if codes == "bytes" else [scale, zero])


def random_packed(format, shape, group_size=None, dtype="float32", codes="float"):
    """A format's public arrays, with random bits in qweight and scales of both signs."""
    rng, found = np.random.default_rng(shape), FORMATS[format]
    shapes, scale = found.packed_shapes(shape, group_size), (*found.column_names, "scale")[0]
    bits = rng.integers(0, 2**16, shapes["qweight"], np.uint16)
    if found.qweight_type == "int32":
        bits = rng.integers(0, 2**32, bits.shape, np.uint32)
    if is_fp8 := found.qweight_type == "float8_e4m3fn":
        bits[bits & 127 == 127] = 0  # NaN
    packed = {
        "qweight": bits.astype(np.int8 if is_fp8 else found.qweight_type),
        scale: rounded(rng.normal(0, 1e-3, shapes[scale]), dtype),
    }
    if format in _SCALE_BYTES:
        packed["scale"] = rng.integers(*_SCALE_BYTES[format], shapes["scale"], np.uint8)
    if format == "wint2":
        packed["local_scale"] = rng.integers(0, 256, shapes["local_scale"], np.uint8)
        if shape[1] % 128:
            packed["local_scale"][:, -1] &= 0xF0
        packed["code_scale"], packed["code_zp"] = _code_map(rng, shapes["code_scale"], codes)
    return packed


def _of_random_bits(rng, format, shape, k_order, codes):
    packed, ones = random_packed(format, shape, codes=codes), np.ones(shape[::2], np.float32)
    found = FORMATS[format]
    if format in TRELLISES and codes is None:  # at most three leading zeros, for moderate gains
        packed["qweight"][:, :: found.qweight_rows] |= 1 << 28
    name = found.column_names[0]
    levels = pmo.QuantizedWeight.from_packed(format, k_order=k_order, **packed | {name: ones})
    scale = rng.uniform(0.5, 1.5, ones.shape) / levels.dequantize_expert(0).std() / shape[1] ** 0.5
    return pmo.QuantizedWeight.from_packed(format, k_order=k_order, **packed | {name: rounded(scale, "bfloat16")})


@functools.lru_cache(maxsize=64)
def random_quantized(shape, kind):
    """A QuantizedWeight on the CPU, which tests share. `kind` is a format, with any of these after hyphens:

    permuted             the other order of rows
    bytes, float, any    random bits in place of the encoder's; the last two with wint2's other code maps
    64-float16           a scale of this type for each group of so many rows
    zeros                and a zero point
    columns              fp8_block's scales are for single columns

    The trellis formats, whose encoder is slow, always have random bits. Only with `bytes` do they have large gains.
    """
    rng = np.random.default_rng(shape)
    format, *variant = kind.split("-")
    k_order = next((order for order in FORMATS[format].k_orders if order in variant), "natural")
    if variant and variant[0] in ("bytes", "float", "any"):
        return _of_random_bits(rng, format, shape, k_order, variant[0]).to("cpu")
    if format in TRELLISES:
        return _of_random_bits(rng, format, shape, k_order, None).to("cpu")
    values, group_size = rng.standard_normal(shape, np.float32) / shape[1] ** 0.5, None
    if "columns" in variant:
        scale = rng.uniform(0.5, 1.5, (shape[0], shape[2], shape[1] // 64)) / shape[1] ** 0.5 / 100
        qweight = random_packed(format, shape)["qweight"]
        return pmo.QuantizedWeight.from_packed(format, qweight=qweight, scale=np.float32(scale)).to("cpu")
    if variant and variant[0].isdigit():
        group_size = int(variant[0])
        run = min(group_size, 64)
        sizes = rng.uniform(0.5, 1.5, (shape[0], shape[1] // run, shape[2])).repeat(run, axis=1)
        values = rounded(values * sizes, variant[1])
    weight = pmo.quantize(values, format, k_order=k_order, group_size=group_size, zero_point="zeros" in variant)
    return weight.to("cpu")


def dequantized(weight):
    """A QuantizedWeight's values, computed once. An array is returned as it is."""
    if not isinstance(weight, pmo.QuantizedWeight):
        return weight
    if weight not in _VALUES:
        _VALUES[weight] = to_numpy(weight.dequantize())
    return _VALUES[weight]
