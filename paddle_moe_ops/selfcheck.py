"""Runs a small layer forward and backward in every format and dtype, and compares it with the float64 reference.

`paddle-moe-ops info --check` starts this as `python -m paddle_moe_ops.selfcheck [DEVICE]`. Nothing imports it, so the
product does not depend on the reference. Inputs come from NumPy: only our own kernels are on trial.
"""

import functools
import signal
import sys
from typing import Any

import numpy as np
import paddle

import paddle_moe_ops as pmo
from paddle_moe_ops import reference
from paddle_moe_ops._paddle import host
from paddle_moe_ops.formats import FORMATS

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 256, 128, 4, 3
# On a GPU: decode with no sort, small tiles, large tiles, and so many rows that quantised weights are expanded first.
TOKEN_COUNTS = (1, 24, 150, 1500)
DISTINCT_TOKENS = 150  # a larger batch repeats them, since the reference would take most of the time
PLAIN, BLOCK, RANK = "plain", "block", 8
# Beside each format with its defaults: these have kernels of their own, and BLOCK is nn.MoE with adapters.
OTHER_CASES: dict[str, dict[str, Any]] = {
    "wint4-64": {"group_size": 64},
    "wint4-32z": {"group_size": 32, "zero_point": True},
    "wint8-32z": {"group_size": 32, "zero_point": True},
    BLOCK: {},
}
# For the worst token or expert: three times the tolerance of a whole result.
LIMITS = {"float32": 3e-5, "float16": 4.5e-3, "bfloat16": 3e-2}
# These formats round activations, and one near the middle of two levels may rightly go to either.
ROUNDING = {"w8a8": 2e-2, "fp8": 8e-2}

Weight = np.ndarray | pmo.QuantizedWeight
Results = dict[str, np.ndarray]


@functools.lru_cache(maxsize=1)  # a format's dtypes share them, since encoding can take seconds
def random_weights(case: str) -> dict[str, Weight]:
    generator = np.random.default_rng(0)
    shapes = {"w1": (EXPERTS, HIDDEN, 2 * INTERMEDIATE), "w2": (EXPERTS, INTERMEDIATE, HIDDEN)}
    arrays: dict[str, Weight] = {
        name: generator.standard_normal(shape, np.float32) / shape[1] ** 0.5 for name, shape in shapes.items()
    }
    if case in (PLAIN, BLOCK):
        return arrays
    format, options = case.partition("-")[0], OTHER_CASES.get(case, {})
    return {name: pmo.quantize(array, format, **options) for name, array in arrays.items()}


def computed(inputs: dict[str, Weight], y_grad: np.ndarray) -> Results:
    """The result with and without a recorded gradient, whose kernels differ, and the gradient of each array."""
    device = paddle.get_device()
    leaves = {name: host.as_tensor(value, device) for name, value in inputs.items() if isinstance(value, np.ndarray)}
    for leaf in leaves.values():
        leaf.stop_gradient = False
    given = inputs | leaves

    def layer() -> paddle.Tensor:
        return pmo.fused_moe(given["x"], given["w1"], given["w2"], *pmo.route(given["logits"], TOP_K))

    with paddle.no_grad():
        results = {"result": layer()}
    y = results["result in training"] = layer()
    gradients = paddle.grad(y, list(leaves.values()), host.as_tensor(y_grad, device))
    results |= {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {name: host.as_array(tensor) for name, tensor in results.items()}


def expected(
    x: np.ndarray, logits: np.ndarray, weights: dict[str, Weight], y_grad: np.ndarray, format: str
) -> tuple[Results, Results]:
    """What has a row for each token, and what has one for each expert."""
    w1, w2 = (w if isinstance(w, np.ndarray) else host.as_array(w.dequantize()) for w in weights.values())
    topk_weights, ids = reference.route(logits, TOP_K)
    y = reference.fused_moe(x, w1, w2, topk_weights, ids, formats=(format, format))
    gradients = reference.fused_moe_grad(x, w1, w2, topk_weights, ids, y_grad, formats=(format, format))
    by_token = {
        "result": y,
        "result in training": y,
        "gradient of x": gradients["x"],
        "gradient of logits": reference.route_grad(logits, ids, gradients["topk_weights"]),
    }
    return by_token, {f"gradient of {name}": gradients[name] for name in weights}


def worst_error(actual: np.ndarray, wanted: np.ndarray) -> float:
    """Of any token or expert, relative to its size. Its terms may cancel, so a small one is held to the usual size."""
    errors, sizes = (np.linalg.norm(a.reshape(len(a), -1), axis=1) for a in (actual.astype(float) - wanted, wanted))
    worst = np.max(errors / np.maximum(sizes, np.sqrt(np.mean(sizes**2))))
    return float(np.nan_to_num(worst, nan=np.inf, posinf=np.inf))


def errors_of(weights: dict[str, Weight], format: str, dtype: str, tokens: int) -> dict[str, float]:
    generator, floats, distinct = np.random.default_rng(tokens), host.numpy_type(dtype), min(tokens, DISTINCT_TOKENS)
    x, y_grad = generator.standard_normal((2, distinct, HIDDEN), np.float32).astype(floats)
    logits = generator.standard_normal((distinct, EXPERTS), np.float32)
    weights = {name: w.astype(floats) if isinstance(w, np.ndarray) else w for name, w in weights.items()}
    by_token, by_expert = expected(x, logits, weights, y_grad, format)

    rows = generator.permutation(tokens) % distinct
    wanted = {name: value[rows] for name, value in by_token.items()}
    wanted |= {name: value * (tokens // distinct) for name, value in by_expert.items()}
    results = computed({"x": x[rows], "logits": logits[rows], **weights}, y_grad[rows])
    return {name: worst_error(actual, wanted[name]) for name, actual in results.items()}


def errors_of_block(weights: dict[str, Any], dtype: str, tokens: int) -> dict[str, float]:
    """With a router, adapters, and the first expert's weights for a shared expert."""
    generator, device = np.random.default_rng(tokens), paddle.get_device()

    def normal(*shape: int) -> np.ndarray:
        return generator.standard_normal(shape, np.float32) / shape[-2] ** 0.5

    x, y_grad = generator.standard_normal((2, tokens, HIDDEN), np.float32).astype(host.numpy_type(dtype))
    w1, w2, router = (array.astype(x.dtype) for array in (*weights.values(), normal(HIDDEN, EXPERTS)))
    shapes = (HIDDEN, RANK), (RANK, 2 * INTERMEDIATE), (INTERMEDIATE, RANK), (RANK, HIDDEN)
    lora: Any = (*(normal(EXPERTS, *shape) for shape in shapes), 0.5)
    state = {"w1": w1, "w2": w2, "router.weight": router, "shared.w1": w1[0], "shared.w2": w2[0]}
    layer: Any = pmo.nn.MoE.from_weights(
        {name: host.as_tensor(array, device) for name, array in state.items()},
        *(HIDDEN, INTERMEDIATE, EXPERTS, TOP_K),
        shared_intermediate_size=INTERMEDIATE,
        dtype=dtype,
    )
    layer.set_lora(pmo.LoRA._make([*(host.as_tensor(factor, device) for factor in lora[:4]), lora[4]]))
    leaves = {"x": host.as_tensor(x, device), "router": layer.router.weight, "shared.w1": layer.shared.w1}
    leaves |= dict(layer.lora.named_parameters("lora"))
    leaves["x"].stop_gradient = False
    y = layer(leaves["x"])
    found = [y, *paddle.grad(y, list(leaves.values()), host.as_tensor(y_grad, device))]

    logits = x.astype(float) @ router.astype(float)
    routed = x, w1, w2, *reference.route(logits, TOP_K)
    shared = x, w1, w2, np.ones((tokens, 1)), np.zeros((tokens, 1), int)
    wanted, of_shared = reference.fused_moe_grad(*routed, y_grad, lora=lora), reference.fused_moe_grad(*shared, y_grad)
    logits_grad = reference.route_grad(logits, routed[4], wanted["topk_weights"])
    wanted["x"] += of_shared["x"] + logits_grad @ router.astype(float).T
    wanted |= {"router": x.astype(float).T @ logits_grad, "shared.w1": of_shared["w1"][0]}
    results = {"result": reference.fused_moe(*routed, lora=lora) + reference.fused_moe(*shared)}
    results |= {f"gradient of {name}": wanted[name] for name in leaves}
    return {name: worst_error(host.as_array(each), results[name]) for name, each in zip(results, found, strict=True)}


def check(format: str, dtype: str) -> bool:
    """Print one line, piece by piece, so that after a crash it shows how far the case got."""
    limit = LIMITS[dtype] + ROUNDING.get(format, 0)
    wrong: set[str] = set()
    print(f"{format:<12}{dtype:<10}{limit:>7.1e}", end="", flush=True)
    try:
        weights = random_weights(format)
        for tokens in TOKEN_COUNTS:
            errors = (
                errors_of_block(weights, dtype, tokens)
                if format == BLOCK
                else errors_of(weights, format, dtype, tokens)
            )
            wrong |= {name for name, error in errors.items() if error > limit}
            print(f"{max(errors.values()):>9.1e}", end="", flush=True)
        failure = ", ".join(sorted(wrong))
    except Exception as error:  # the other cases may still work
        failure = " ".join(f"{type(error).__name__}: {error}".split())
    print(f"  FAILED: {failure}" if failure else "  ok", flush=True)
    return not failure


def main() -> int:
    device = paddle.get_device()
    capability = paddle.device.cuda.get_device_capability() if host.is_gpu(device) else None
    print(f"The worst relative error on {device}, forward and backward, by number of tokens:\n")
    print(f"{'weights':<12}{'dtype':<10}{'limit':>7}" + "".join(f"{tokens:>9}" for tokens in TOKEN_COUNTS))
    passed = []
    for format in (PLAIN, *FORMATS, *OTHER_CASES):
        if capability and format in FORMATS and capability < divmod(FORMATS[format].min_arch, 10):
            print(f"{format:<12}not run: it needs sm_{FORMATS[format].min_arch} or newer")
        else:
            passed += [check(format, dtype) for dtype in LIMITS]
    print(f"\n{sum(passed)} of {len(passed)} cases passed.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGPIPE):  # end quietly; the command that started us says why
        signal.signal(number, signal.SIG_DFL)
    paddle.set_device(sys.argv[1] if sys.argv[1:] else paddle.get_device())
    sys.exit(main())
