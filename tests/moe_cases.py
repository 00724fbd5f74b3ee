"""Seeded inputs for fused_moe, and its comparison with the reference."""

import dataclasses
import functools

import numpy as np

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.tensors import relative_error, rounded, to_numpy, to_tensor

# Of the whole result's norm. Weights, the activation and the result may each be rounded once to a 16-bit dtype.
TOLERANCE = {"float32": 1e-5, "float16": 1.5e-3, "bfloat16": 1e-2}
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "swiglu_clamped")
FORMATS = ("wint2", "wint2.5", "wint2.75")
# A wint2 weight's variants: the other row order, and a code map of arbitrary floats in place of the encoder's.
QUANTIZED = (*FORMATS, "wint2-permuted", "wint2-float", "wint2-float-permuted")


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
        return tensors | {"w1": self.w1.on(device), "w2": self.w2.on(device), "activation": self.activation}

    def run(self, device):
        y = pmo.fused_moe(**self.arguments(device))
        assert y.place.is_gpu_place() == (device == "gpu")
        return to_numpy(y)

    def expected(self):
        options = {"activation": self.activation, "b1": self.b1, "b2": self.b2}
        return reference.fused_moe(self.x, self.w1.values, self.w2.values, self.weights, self.ids, **options)

    def compare(self, y):
        assert (y.shape, y.dtype) == (self.x.shape, self.x.dtype)
        assert_close(y, self.expected(), TOLERANCE[y.dtype.name])

    def check(self, device):
        y = self.run(device)
        self.compare(y)
        return y


def assert_close(actual, expected, tolerance):
    """As a whole and token by token, since one wrong token among thousands hardly moves the whole."""
    assert relative_error(actual, expected) <= tolerance
    if expected.size:
        sizes = np.linalg.norm(expected, axis=-1)
        errors = np.linalg.norm(actual.astype(np.float64) - expected, axis=-1)
        # A token's terms may cancel, so a small result is held to the typical size.
        assert (errors <= 3 * tolerance * np.maximum(sizes, np.sqrt(np.mean(sizes**2)))).all()
