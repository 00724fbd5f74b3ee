"""Runs a small layer forward and backward in every format and dtype, and compares it with the float64 reference.

`paddle-moe-ops info --check` starts this as `python -m paddle_moe_ops.selfcheck [DEVICE]`. Nothing imports it, so the
product does not depend on the reference. Inputs come from NumPy: only our own kernels are on trial.
"""

import functools
import signal
import sys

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
PLAIN = "plain"
# For the worst token or expert: three times the tolerance of a whole result.
LIMITS = {"float32": 3e-5, "float16": 4.5e-3, "bfloat16": 3e-2}
# These formats round activations, and one near the middle of two levels may rightly go to either.
ROUNDING = {"w8a8": 2e-2, "fp8": 8e-2}

Weight = np.ndarray | pmo.QuantizedWeight
Results = dict[str, np.ndarray]


@functools.lru_cache(maxsize=1)  # a format's dtypes share them, since encoding can take seconds
def random_weights(format: str) -> dict[str, Weight]:
    generator = np.random.default_rng(0)
    shapes = {"w1": (EXPERTS, HIDDEN, 2 * INTERMEDIATE), "w2": (EXPERTS, INTERMEDIATE, HIDDEN)}
    arrays = {name: generator.standard_normal(shape, np.float32) / shape[1] ** 0.5 for name, shape in shapes.items()}
    return {name: array if format == PLAIN else pmo.quantize(array, format) for name, array in arrays.items()}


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


def check(format: str, dtype: str) -> bool:
    """Print one line, piece by piece, so that after a crash it shows how far the case got."""
    limit = LIMITS[dtype] + ROUNDING.get(format, 0)
    wrong: set[str] = set()
    print(f"{format:<12}{dtype:<10}{limit:>7.1e}", end="", flush=True)
    try:
        weights = random_weights(format)
        for tokens in TOKEN_COUNTS:
            errors = errors_of(weights, format, dtype, tokens)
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
    for format in (PLAIN, *FORMATS):
        if capability and format != PLAIN and capability < divmod(FORMATS[format].min_arch, 10):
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
