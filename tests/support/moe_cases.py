"""Seeded inputs for fused_moe, and its comparison with the reference."""

import dataclasses
import functools

import numpy as np

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops.ops.activations import KINDS
from paddle_moe_ops.reference import scaled
from paddle_moe_ops.reference.fused_moe import activate
from tests.support.tensors import relative_error, rounded, to_numpy, to_tensor

# Of the whole result's norm. Weights, the activation and the result may each be rounded once to a 16-bit dtype.
TOLERANCE = {"float32": 1e-5, "float16": 1.5e-3, "bfloat16": 1e-2}
ACTIVATIONS = tuple(KINDS)
UNGATED = tuple(name for name, kind in KINDS.items() if not kind.needs_gate)
EIGHT_BIT = ("w8a8", "fp8")
WINT2_FAMILY = ("wint2", "wint2.5", "wint2.75")
WEIGHT_ONLY = (*WINT2_FAMILY, "wint4", "wint8")
FORMATS = (*WEIGHT_ONLY, *EIGHT_BIT)
# A wint2 weight's variants: the other row order, and a code map of arbitrary floats in place of the encoder's.
_WINT2 = ("wint2-permuted", "wint2-float", "wint2-float-permuted")
# Scales for groups of rows, and their type.
GROUPED = ("wint4-64-float16", "wint4-128-float32", "wint8-64-float32", "wint8-128-bfloat16")
QUANTIZED = (*FORMATS, *_WINT2, *GROUPED)


def random_wint2(generator, shape, k_order):
    experts, rows, columns = shape
    return pmo.QuantizedWeight.from_packed(
        "wint2",
        k_order=k_order,
        qweight=generator.integers(0, 256, (experts, rows // 4, columns), np.uint8),
        local_scale=generator.integers(0, 256, (experts, (rows + 127) // 128, columns), np.uint8),
        super_scale=rounded(generator.uniform(0.5, 1.5, (experts, columns)) / 160 / rows**0.5, "bfloat16"),
        code_scale=generator.uniform(-130, 130, (experts, columns)).astype(np.float32),
        code_zp=generator.uniform(-500, 500, (experts, columns)).astype(np.float32),
    )


@functools.lru_cache(maxsize=64)
def _quantized(shape, kind):
    generator = np.random.default_rng(shape)
    format, *variant = kind.split("-")
    k_order = "permuted" if "permuted" in variant else "natural"
    if "float" in variant:
        weight = random_wint2(generator, shape, k_order)
    elif variant and variant[0].isdigit():
        sizes = generator.uniform(0.5, 1.5, (shape[0], shape[1] // 64, shape[2])).repeat(64, axis=1)
        values = rounded(generator.standard_normal(shape, np.float32) * sizes / shape[1] ** 0.5, variant[1])
        weight = pmo.quantize(values, format, group_size=int(variant[0]))
    else:
        weight = pmo.quantize(generator.standard_normal(shape, np.float32) / shape[1] ** 0.5, format, k_order=k_order)
    weight = weight.to("cpu")
    return weight, to_numpy(weight.dequantize())


@dataclasses.dataclass
class Weight:
    values: np.ndarray
    quantized: pmo.QuantizedWeight | None = None

    @classmethod
    def random(cls, generator, shape, kind, dtype):
        """`kind` is "plain" or one of QUANTIZED."""
        if kind == "plain":
            return cls(rounded(generator.standard_normal(shape, np.float32) / shape[1] ** 0.5, dtype))
        weight, values = _quantized(shape, kind)
        return cls(values, weight)

    @property
    def format(self):
        return self.quantized and self.quantized.format

    def on(self, device):
        return self.quantized.to(device) if self.quantized else to_tensor(self.values, device)


@dataclasses.dataclass
class Case:
    x: np.ndarray
    w1: Weight
    w2: Weight
    weights: np.ndarray
    ids: np.ndarray
    activation: str = "silu"
    b1: np.ndarray | None = None
    b2: np.ndarray | None = None
    smooth_scale: np.ndarray | None = None

    @classmethod
    def random(
        cls,
        tokens=7,
        hidden=128,
        intermediate=64,
        experts=5,
        top_k=2,
        *,
        dtype="bfloat16",
        kind="plain",
        w2_kind=None,
        activation="silu",
        gated=True,
        biases=(False, False),
        seed=0,
    ):
        generator = np.random.default_rng(seed)
        columns = intermediate * (2 if gated else 1)
        return cls(
            x=rounded(generator.standard_normal((tokens, hidden), np.float32), dtype),
            w1=Weight.random(generator, (experts, hidden, columns), kind, dtype),
            w2=Weight.random(generator, (experts, intermediate, hidden), w2_kind or kind, dtype),
            weights=generator.uniform(0.1, 1, (tokens, top_k)).astype(np.float32),
            ids=np.argsort(generator.random((tokens, experts)))[:, :top_k].astype(np.int32),
            activation=activation,
            b1=rounded(generator.normal(0, 0.5, (experts, columns)), dtype) if biases[0] else None,
            b2=rounded(generator.normal(0, 0.5, (experts, hidden)), dtype) if biases[1] else None,
        )

    def arguments(self, device):
        """The keywords of fused_moe."""
        arrays = {"x": self.x, "topk_weights": self.weights, "topk_ids": self.ids, "b1": self.b1, "b2": self.b2}
        tensors = {name: to_tensor(array, device) for name, array in arrays.items()}
        if self.smooth_scale is not None:
            tensors["smooth_scale"] = to_tensor(self.smooth_scale, device)
        return tensors | {"w1": self.w1.on(device), "w2": self.w2.on(device), "activation": self.activation}

    def run(self, device):
        y = pmo.fused_moe(**self.arguments(device))
        assert y.place.is_gpu_place() == (device == "gpu")
        return to_numpy(y)

    def reference_arguments(self):
        arrays = {"x": self.x, "w1": self.w1.values, "w2": self.w2.values, "b1": self.b1, "b2": self.b2}
        routing = {"topk_weights": self.weights, "topk_ids": self.ids}
        options = {"activation": self.activation, "formats": (self.w1.format, self.w2.format)}
        return arrays | routing | options | {"smooth_scale": self.smooth_scale}

    def expected(self):
        return reference.fused_moe(**self.reference_arguments())

    def slack(self):
        return rounding_slack(self.reference_arguments())

    def compare(self, y):
        assert (y.shape, y.dtype) == (self.x.shape, self.x.dtype)
        assert_close(y, self.expected(), TOLERANCE[y.dtype.name], self.slack())

    def check(self, device):
        y = self.run(device)
        self.compare(y)
        return y


def rounding_slack(arguments):
    """For the keywords of reference.fused_moe, how far each token's result may move because of an 8-bit w2.

    An activation within a quarter of the tolerance of the middle between two levels may rightly go to either. In
    float32 that is rare, so most tokens get no slack. float16 gets the whole tolerance, as a GPU's sums of fp8 products
    keep only about 14 bits, and weights that it expands are rounded.
    """
    x, w1, w2, formats = (arguments[name] for name in ("x", "w1", "w2", "formats"))
    squares = np.zeros(x.shape[:-1]).ravel()
    if formats[1] in EIGHT_BIT:
        tokens = scaled.float_tokens(x, arguments.get("x_scale"), formats[0])
        ids, weights = (arguments[name].reshape(-1, arguments[name].shape[-1]) for name in ("topk_ids", "topk_weights"))
        b1, smooth_scale = arguments.get("b1"), arguments.get("smooth_scale")
        dtype, largest = np.dtype(arguments.get("out_dtype", x.dtype)).name, scaled.LARGEST_LEVEL[formats[1]]
        doubt = TOLERANCE[dtype] / (1 if dtype == "float16" else 4)
        for expert in np.unique(ids[(ids >= 0) & (ids < len(w1))]):
            rows = np.flatnonzero((ids == expert).any(-1))
            u = tokens[rows] @ w1[expert].astype(float) + (0 if b1 is None else b1[expert].astype(float))
            values = activate(u, arguments["activation"], w1.shape[2] != w2.shape[1])
            values = np.abs(values if smooth_scale is None else values * smooth_scale[expert])
            scale = values.max(-1, keepdims=True) / largest
            ratios = values / np.maximum(scale, 1e-300)
            spacing = 1 if formats[1] == "w8a8" else 2 ** np.floor(np.log2(np.maximum(ratios, 2**-6))) / 8
            reach = doubt * (ratios + np.sqrt(np.mean(ratios**2, -1, keepdims=True)))
            in_doubt = np.abs(ratios % spacing - spacing / 2) <= reach
            steps = in_doubt * spacing * scale * np.where(ids[rows] == expert, weights[rows], 0).sum(-1, keepdims=True)
            squares[rows] += steps**2 @ np.square(w2[expert], dtype=float).sum(-1)
    return np.sqrt(squares).reshape(x.shape[:-1])


def slack_tolerance(expected, slack):
    """What that adds to the relative error of the whole."""
    return np.linalg.norm(slack) / max(np.linalg.norm(expected), 1e-300)


def assert_close(actual, expected, tolerance, slack=0.0):
    """As a whole and token by token, since one wrong token among thousands hardly moves the whole."""
    assert relative_error(actual, expected) <= tolerance + slack_tolerance(expected, slack)
    if expected.size:
        sizes = np.linalg.norm(expected, axis=-1)
        errors = np.linalg.norm(actual.astype(np.float64) - expected, axis=-1)
        # A token's terms may cancel, so a small result is held to the typical size.
        assert (errors <= 3 * tolerance * np.maximum(sizes, np.sqrt(np.mean(sizes**2))) + 2 * slack).all()
