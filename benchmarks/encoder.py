"""The encoder's speed and relative MSE, beside plain rounding and the least error that its bits allow."""

import time
from typing import Any

import ml_dtypes
import numpy as np

import paddle_moe_ops as pmo
from paddle_moe_ops.quant.formats import FORMATS, GROUP_ROWS

SHAPE = (8, 1024, 1024)  # a quarter of w1 in a Granite 3.1 1B layer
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


def run() -> list[dict[str, Any]]:
    rng, rows = np.random.default_rng(0), []
    for name, values in {"normal": rng.standard_normal(SHAPE), "Student's t(4)": rng.standard_t(4, SHAPE)}.items():
        w = (0.02 * values).astype(ml_dtypes.bfloat16)
        exact = w.astype(np.float32)
        plain_error = _relative_mse(_plain_two_bits(exact), exact)
        for format in FORMATS:
            weight = pmo.quantize(w, format).to("cpu")
            error, bits = _relative_mse(weight.dequantize().numpy(), exact), 8 * weight.nbytes / w.size
            if not error < 0.25:
                raise AssertionError(f"{format} has a relative MSE of {error} on {name} weights")
            seconds = []
            for _ in range(REPEATS):
                start = time.perf_counter()
                pmo.quantize(w, format)
                seconds.append(time.perf_counter() - start)
            rows.append(
                {
                    "case": f"quantize {format}, {name}",
                    "device": "cpu",
                    "us": 1e6 * min(seconds),
                    "error": error,
                    "million_weights_per_second": w.size / min(seconds) / 1e6,
                    "threads": pmo.cpu_threads(),
                    "bits_per_weight": bits,
                    "plain_2_bit_error": plain_error,
                    "rate_distortion_limit": 4.0**-bits if name == "normal" else None,
                }
            )
    return rows


if __name__ == "__main__":
    for row in run():
        print(
            ", ".join(f"{key} {value:.4g}" if type(value) is float else f"{key} {value}" for key, value in row.items())
        )
