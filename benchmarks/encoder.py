"""The encoder's speed and relative MSE, beside plain rounding and the least error that its bits allow."""

import timeit
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import paddle

import paddle_moe_ops as pmo
from paddle_moe_ops._paddle import host
from paddle_moe_ops.formats import GROUP_ROWS

SHAPE = (8, 1024, 1024)  # a quarter of w1 in a Granite 3.1 1B layer
GPU_SHAPE = (32, 2560, 3072)  # half of w1 in an ERNIE-21B layer
TRELLISES = ("trellis2", "trellis2.5", "trellis3", "trellis4")
FORMATS = ("wint2", "wint2.5", "wint2.75", *TRELLISES)
# Rounded to the nearest level, on the CPU only.
ROUNDED: dict[str, dict[str, Any]] = {
    "wint4 by 64": {"group_size": 64},
    "wint4 by 32": {"group_size": 32},
    "wint4 by 64 with zero points": {"group_size": 64, "zero_point": True},
    **{name: {} for name in ("mxfp4", "nvfp4", "fp8_block")},
}
REPEATS = 3


def _relative_mse(found: np.ndarray, w: np.ndarray) -> float:
    return float(np.square(found - w, dtype=np.float64).sum() / np.square(w, dtype=np.float64).sum())


def _plain_two_bits(w: np.ndarray) -> np.ndarray:
    """Four even levels, with the best of 16 unrounded steps for each group."""
    groups = w.reshape(-1, GROUP_ROWS, w.shape[-1])
    best, rms = np.zeros_like(groups), np.sqrt(np.square(groups).mean(axis=1, keepdims=True))
    for step in (share * rms for share in np.linspace(0.7, 1.6, 16, dtype=np.float32)):
        trial = (np.clip(np.floor(groups / step), -2, 1) + 0.5) * step
        trial_error, best_error = (np.square(found - groups).sum(axis=1, keepdims=True) for found in (trial, best))
        best = np.where(trial_error < best_error, trial, best)
    return best.reshape(w.shape)


def _best_seconds(w: np.ndarray | paddle.Tensor, format: str, **options: Any) -> float:
    """Of the whole call, which waits for a GPU."""
    return min(timeit.repeat(lambda: pmo.quantize(w, format, **options), number=1, repeat=REPEATS))


def _hessian(rows: int) -> np.ndarray:
    x = np.random.default_rng(0).standard_normal((2 * rows, rows), np.float32)
    return x.T @ x


def _checked_error(found: np.ndarray, exact: np.ndarray, case: str) -> float:
    error = _relative_mse(found, exact)
    if not error < 0.25:
        raise AssertionError(f"{case} has a relative MSE of {error}")
    return error


def gpu_rows() -> Iterator[dict[str, Any]]:
    expert = (0.02 * np.random.default_rng(0).standard_normal(GPU_SHAPE[1:], np.float32)).astype(ml_dtypes.bfloat16)
    array = np.repeat(expert[None], GPU_SHAPE[0], axis=0)
    tensor, device = host.as_tensor(array, paddle.CUDAPlace(0)), paddle.get_device()
    paddle.set_device("gpu")
    upload = min(timeit.repeat(lambda: host.as_tensor(array, paddle.CUDAPlace(0)), number=1, repeat=REPEATS))
    plain = {"from GPU memory": (tensor, None), "from host memory": (array, None)}
    with_feedback = {"with a hessian": (tensor, _hessian(len(expert)))}
    for format in FORMATS:
        for name, (w, hessian) in (plain | (with_feedback if format in TRELLISES else {})).items():
            case, data = f"quantize {format}, {name}", pmo.quantize(w, format, hessian=hessian).data
            last = host.as_tensor(host.expert_array(data, len(array) - 1)[None], "cpu")
            found = pmo.QuantizedWeight(format, [1, *expert.shape], last).dequantize().numpy()
            error, seconds = (
                _checked_error(found[0], expert.astype(np.float32), case),
                _best_seconds(w, format, hessian=hessian),
            )
            yield {
                "case": case,
                "device": "gpu",
                "us": 1e6 * seconds,
                "limit_us": 1e6 * upload if w is array else None,
                "error": error,
                "million_weights_per_second": array.size / seconds / 1e6,
            }
    paddle.set_device(device)


def run() -> Iterator[dict[str, Any]]:
    yield from cpu_rows()
    if paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count():
        yield from gpu_rows()


def cpu_rows() -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    for name, values in {"normal": rng.standard_normal(SHAPE), "Student's t(4)": rng.standard_t(4, SHAPE)}.items():
        w = (0.02 * values).astype(ml_dtypes.bfloat16)
        exact = w.astype(np.float32)
        plain_error = _relative_mse(_plain_two_bits(exact), exact)
        for label in (*FORMATS, *ROUNDED):
            format, options = label.split()[0], ROUNDED.get(label, {})
            case, weight = f"quantize {label}, {name}", pmo.quantize(w, format, **options)
            error, bits = _checked_error(weight.dequantize().numpy(), exact, case), 8 * weight.nbytes / w.size
            seconds = _best_seconds(w, format, **options)
            yield {
                "case": case,
                "device": "cpu",
                "us": 1e6 * seconds,
                "error": error,
                "million_weights_per_second": w.size / seconds / 1e6,
                "threads": pmo.cpu_threads(),
                "bits_per_weight": bits,
                "plain_2_bit_error": plain_error,
                "rate_distortion_limit": 4.0**-bits if name == "normal" else None,
            }
