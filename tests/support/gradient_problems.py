"""Seeded inputs of fused_moe with a gradient for its result, and the check of every gradient against the reference."""

from dataclasses import dataclass

import numpy as np
import paddle

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from tests.support.moe_cases import Weight, rounding_slack, slack_tolerance
from tests.support.tensors import relative_error, rounded, to_numpy, to_tensor

DIFFERENTIABLE = ("x", "w1", "w2", "topk_weights", "b1", "b2")
TOLERANCE = {"float32": 1e-5, "float16": 1.5e-3, "bfloat16": 1e-2}


def random_quantized(rng, format, shape, k_order="natural", codes="integer"):
    """A QuantizedWeight of random bytes on the current device. `codes` is wint2's "integer", "float" or "any"."""
    if not format.startswith("wint2"):
        return Weight.random(rng, tuple(shape), format, None).on(paddle.get_device())
    experts, rows, columns = shape
    unit, per_group, rms = {"wint2": ("u1", 16, 160), "wint2.5": ("i2", 10, 11000), "wint2.75": ("i1", 22, 40)}[format]
    packed = {
        "qweight": rng.integers(0, 2**16, (experts, rows // 64 * per_group, columns)).astype(unit),
        "super_scale": rounded(rng.uniform(0.5, 1.5, (experts, columns)) / rms / rows**0.5, "bfloat16"),
    }
    if format == "wint2":
        lowest, highest = {"integer": (-100, 100), "float": (64, 128), "any": (-1e5, 1e5)}[codes]
        code_map = rng.uniform(lowest, highest, (experts, columns)), rng.uniform(26000, 40000, (experts, columns))
        packed["code_scale"], packed["code_zp"] = np.float32(np.floor(code_map) if codes == "integer" else code_map)
        packed["local_scale"] = rng.integers(0, 256, (experts, -(-rows // 128), columns), np.uint8)
    return pmo.QuantizedWeight.from_packed(format, k_order=k_order, **packed)


@dataclass
class Problem:
    inputs: dict  # fused_moe's arguments, as arrays or QuantizedWeight
    y_grad: np.ndarray
    activation: str

    @classmethod
    def random(cls, tokens, hidden, width, experts, top_k, dtype, activation="silu", gated=True, bias=True, seed=0):
        rng = np.random.default_rng(seed)
        columns = 2 * width if gated else width
        arrays = {
            "x": rng.standard_normal((tokens, hidden)),
            "w1": rng.standard_normal((experts, hidden, columns)) / hidden**0.5,
            "w2": rng.standard_normal((experts, width, hidden)) / width**0.5,
        }
        if bias:
            arrays |= {"b1": rng.standard_normal((experts, columns)), "b2": rng.standard_normal((experts, hidden))}
        if getattr(activation, "name", activation) in ("relu", "swiglu_clamped"):
            # These derivatives jump. On a grid of quarters the pre-activation is exact in every dtype, so rounding
            # cannot carry it across a jump; and it is wide enough to reach the clamps.
            arrays["x"] = np.round(arrays["x"])
            arrays |= {name: np.round(arrays[name] * 16) / 4 for name in ("w1", "b1") if name in arrays}
        inputs = {name: rounded(array, dtype) for name, array in arrays.items()}
        inputs["topk_weights"] = rng.uniform(-0.5, 1, (tokens, top_k)).astype(np.float32)
        inputs["topk_ids"] = rng.integers(0, experts, (tokens, top_k), np.int32)  # with repeats within a row
        return cls(inputs, rounded(rng.standard_normal((tokens, hidden)), dtype), activation)

    def quantize(self, name, format, **options):
        self.inputs[name] = random_quantized(np.random.default_rng(1), format, self.inputs[name].shape, **options)
        return self

    def names(self):
        return [name for name in DIFFERENTIABLE if isinstance(self.inputs.get(name), np.ndarray)]

    def tensors(self, wanted):
        return {
            name: to_tensor(value, stop_gradient=name not in wanted) if isinstance(value, np.ndarray) else value
            for name, value in self.inputs.items()
        }

    def solve(self, wanted=None):
        """The result, as "y", and the wanted gradients, by name."""
        wanted = wanted or self.names()
        tensors = self.tensors(wanted)
        y = pmo.fused_moe(**tensors, activation=self.activation)
        grads = paddle.grad(y, [tensors[name] for name in wanted], to_tensor(self.y_grad))
        return {"y": to_numpy(y), **dict(zip(wanted, map(to_numpy, grads), strict=True))}

    def reference_arguments(self):
        arrays = {
            name: value if isinstance(value, np.ndarray) else to_numpy(value.dequantize())
            for name, value in self.inputs.items()
        }
        formats = tuple(getattr(self.inputs[name], "format", None) for name in ("w1", "w2"))
        return arrays | {"activation": self.activation, "formats": formats}

    def expected(self):
        arguments = self.reference_arguments()
        return {"y": reference.fused_moe(**arguments), **reference.fused_moe_grad(**arguments, y_grad=self.y_grad)}

    def check(self, results):
        expected = self.expected()
        for name, actual in results.items():
            assert actual.dtype == self.inputs["x" if name == "y" else name].dtype, name
            slack = slack_tolerance(expected["y"], rounding_slack(self.reference_arguments())) if name == "y" else 0
            assert relative_error(actual, expected[name]) <= TOLERANCE[self.y_grad.dtype.name] + slack, name
        return results
