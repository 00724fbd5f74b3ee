"""Seeded inputs for fused_moe, and the comparison of its result and gradients with the reference."""

import dataclasses
import types
from operator import attrgetter

import numpy as np
import paddle

import paddle_moe_ops as pmo
from paddle_moe_ops import formats, reference
from paddle_moe_ops.formats.windows import WindowsFormat
from paddle_moe_ops.ops.activations import KINDS
from paddle_moe_ops.reference import scaled
from paddle_moe_ops.reference.fused_moe import activate, adapter_updates
from tests.support.tensors import relative_error, rounded, to_numpy, to_tensor
from tests.support.weights import dequantized, random_quantized

# Of the whole result's norm. Weights, the activation and the result may each be rounded once to a 16-bit dtype.
TOLERANCE = {"float32": 1e-5, "float16": 1.5e-3, "bfloat16": 1e-2}
DIFFERENTIABLE = ("x", "w1", "w2", "topk_weights", "b1", "b2")
FACTORS = ("lora.a1", "lora.b1", "lora.a2", "lora.b2")

ACTIVATIONS = tuple(KINDS)
UNGATED = tuple(name for name, kind in KINDS.items() if not kind.needs_gate)
JUMPING = ("relu", "swiglu_clamped")  # in their derivatives

FORMATS = tuple(formats.FORMATS)
EIGHT_BIT = tuple(name for name in FORMATS if formats.FORMATS[name].quantizes_activations)
WEIGHT_ONLY = tuple(name for name in FORMATS if name not in EIGHT_BIT)
WINT2_FAMILY = tuple(name for name in FORMATS if isinstance(formats.FORMATS[name], WindowsFormat))
# The kinds of weight that random_quantized makes.
GROUPED = (
    *("wint4-64-float16", "wint4-128-float32", "wint8-64-float32", "wint8-128-bfloat16"),
    *("wint4-32-bfloat16", "wint8-32-float16"),
    *("wint4-128-float16-zeros", "wint4-64-float32-zeros", "wint4-32-float32-zeros"),
    *("wint8-32-bfloat16-zeros", "wint8-32-float32-zeros", "fp8_block-columns"),
)
REORDERED = tuple(f"{name}-{order}" for name in FORMATS for order in formats.FORMATS[name].k_orders[1:])
RANDOM_BITS = (*(f"{name}-bytes" for name in WINT2_FAMILY), "wint2-float", "wint2-float-permuted", "wint2-any")
QUANTIZED = (*FORMATS, *GROUPED, *REORDERED, *RANDOM_BITS)


@dataclasses.dataclass(slots=True)
class Case:
    """fused_moe's arguments as arrays, and a gradient for its result. A test changes them as it likes."""

    x: np.ndarray
    w1: np.ndarray | pmo.QuantizedWeight
    w2: np.ndarray | pmo.QuantizedWeight
    topk_weights: np.ndarray
    topk_ids: np.ndarray
    y_grad: np.ndarray  # it has the result's shape and dtype
    activation: str | pmo.Activation = "silu"
    b1: np.ndarray | None = None
    b2: np.ndarray | None = None
    smooth_scale: np.ndarray | None = None
    x_scale: np.ndarray | None = None
    expert_mask: np.ndarray | None = None
    num_tokens: np.ndarray | None = None
    lora: pmo.LoRA | None = None  # of arrays

    @classmethod
    def random(
        cls,
        tokens=7,
        hidden=128,
        intermediate=64,
        experts=5,
        top_k=2,
        dtype="bfloat16",
        *,
        kind="plain",
        w2_kind=None,
        activation="silu",
        gated=True,
        biases=False,
        seed=0,
    ):
        """A kind is "plain" or one of QUANTIZED. `biases` may be a pair, for b1 and b2."""
        rng, columns = np.random.default_rng(seed), intermediate * (2 if gated else 1)
        has_b1, has_b2 = np.broadcast_to(biases, 2)

        def normal(*shape, deviation=1):
            return rounded(rng.standard_normal(shape, np.float32) * deviation, dtype)

        def weight(kind, *shape):
            return normal(*shape, deviation=shape[1] ** -0.5) if kind == "plain" else random_quantized(shape, kind)

        # Every third token repeats an id, and another third have negative weights. No token's weights cancel.
        ids = np.argsort(rng.random((tokens, max(experts, top_k))))[:, :top_k] % experts
        weights = rng.uniform(0.1, 1, (tokens, top_k))
        ids[1::3, -1], weights[2::3] = ids[1::3, 0], -weights[2::3]
        return cls(
            x=normal(tokens, hidden),
            w1=weight(kind, experts, hidden, columns),
            w2=weight(w2_kind or kind, experts, intermediate, hidden),
            topk_weights=weights.astype(np.float32),
            topk_ids=ids.astype(np.int32),
            y_grad=normal(tokens, hidden),
            activation=activation,
            b1=normal(experts, columns, deviation=0.5) if has_b1 else None,
            b2=normal(experts, hidden, deviation=0.5) if has_b2 else None,
        )

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def with_lora(self, rank, second_rank=None, scale=0.7):
        """Adapters that change the result by about a third."""
        rng, factors = np.random.default_rng(rank), []
        for (experts, rows, columns), r in ((self.w1.shape, rank), (self.w2.shape, second_rank or rank)):
            factors += [
                rng.normal(0, rows**-0.5, (experts, rows, r)),
                rng.normal(0, r**-0.5 / 2, (experts, r, columns)),
            ]
        return self.but(lora=pmo.LoRA(*(factor.astype(np.float32) for factor in factors), scale))

    def with_leading_axes(self, *axes):
        names = {"x", "x_scale", "topk_weights", "topk_ids", "y_grad"}
        arrays = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return self.but(**{name: array.reshape(*axes, array.shape[-1]) for name, array in arrays.items()})

    def safe_from_jumps(self):
        """For the gradients of a JUMPING activation, given a plain w1.

        On a grid of quarters the pre-activation is exact in every dtype, so rounding cannot carry it across a jump; and
        it is wide enough to reach the clamps.
        """
        if getattr(self.activation, "name", self.activation) not in JUMPING:
            return self
        w1, b1 = (a if a is None else rounded(np.round(a.astype(float) * 16) / 4, a.dtype) for a in (self.w1, self.b1))
        return self.but(x=rounded(np.round(self.x.astype(float)), self.dtype), w1=w1, b1=b1)

    def safe_from_cancelling(self):
        """A routing weight's gradient is y_grad . result. Among few, one that happens to cancel rules the error."""
        return self.but(y_grad=rounded(self.y_grad + self.expected(), self.dtype))

    @property
    def dtype(self):
        return self.y_grad.dtype.name

    @property
    def inputs(self):
        """The arrays and weights that are present, by name."""
        names = (name for name in self.__slots__ if name not in ("y_grad", "activation", "lora"))
        return types.MappingProxyType({name: getattr(self, name) for name in names if getattr(self, name) is not None})

    def differentiable(self):
        names = [name for name in DIFFERENTIABLE if isinstance(getattr(self, name), np.ndarray)]
        names += FACTORS if self.lora else ()
        return names if self.x_scale is None else names[1:]

    def tensors(self, wanted=(), device=None):
        """The inputs on a device, by default the current one. Those in `wanted` take gradients."""
        device = device or paddle.get_device()
        return {
            name: to_tensor(value, device, name not in wanted) if isinstance(value, np.ndarray) else value.to(device)
            for name, value in self.inputs.items()
        }

    def arguments(self, device=None, wanted=()):
        """The keywords of fused_moe."""
        options = {"activation": self.activation} | ({} if self.x_scale is None else {"out_dtype": self.dtype})
        if self.lora:
            factors = zip(FACTORS, self.lora, strict=False)
            tensors = (to_tensor(value, device or paddle.get_device(), name not in wanted) for name, value in factors)
            options["lora"] = pmo.LoRA(*tensors, self.lora.scale)
        return self.tensors(wanted, device) | options

    def run(self, device=None):
        """The result of a call that wants no gradient."""
        y = pmo.fused_moe(**self.arguments(device))
        assert y.place.is_gpu_place() == (device or paddle.get_device()).startswith("gpu")
        return to_numpy(y)

    def solve(self, wanted=None, **tensors):
        """The result, as "y", and the wanted gradients, by name. `tensors` stand in for inputs."""
        wanted = self.differentiable() if wanted is None else wanted
        arguments = self.arguments(wanted=wanted) | tensors
        y = pmo.fused_moe(**arguments)
        leaves = arguments | dict(zip(FACTORS, arguments.get("lora", ()), strict=False))
        grads = paddle.grad(y, [leaves[name] for name in wanted], to_tensor(self.y_grad)) if wanted else []
        return {"y": to_numpy(y), **dict(zip(wanted, map(to_numpy, grads), strict=True))}

    def reference_arguments(self):
        """The keywords that reference.fused_moe and fused_moe_grad share."""
        arrays = {name: dequantized(value) for name, value in self.inputs.items()}
        mask, count = arrays.pop("expert_mask", None), arrays.pop("num_tokens", [None])[0]
        if mask is not None or count is not None:
            arrays["topk_ids"] = reference.local_ids(self.topk_ids, len(arrays["w1"]), mask, count)
        formats = tuple(getattr(weight, "format", None) for weight in (self.w1, self.w2))
        return arrays | {"activation": self.activation, "formats": formats, "lora": self.lora}

    def expected(self):
        return reference.fused_moe(**self.reference_arguments(), out_dtype=self.y_grad.dtype)

    def expected_gradients(self):
        return reference.fused_moe_grad(**self.reference_arguments(), y_grad=self.y_grad)

    def slack(self):
        return rounding_slack(self.reference_arguments() | {"out_dtype": self.y_grad.dtype})

    def compare(self, y):
        assert (y.shape, y.dtype) == (self.x.shape, self.y_grad.dtype)
        assert_close(y, self.expected(), TOLERANCE[self.dtype], self.slack())
        return y

    def compare_gradients(self, results):
        """For what `solve` returns, or some of it."""
        expected = self.expected_gradients()
        for name, actual in results.items():
            if name == "y":
                self.compare(actual)
            else:
                assert actual.dtype == attrgetter(name)(self).dtype, name
                assert relative_error(actual, expected[name]) <= TOLERANCE[self.dtype], name
        return results

    def check(self, device=None):
        return self.compare(self.run(device))

    def check_gradients(self, wanted=None):
        return self.compare_gradients(self.solve(wanted))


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
            if arguments.get("lora"):
                u += x.reshape(tokens.shape)[rows].astype(float) @ adapter_updates(arguments["lora"], expert)[0]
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
