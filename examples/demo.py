"""Run a layer, quantise it to 2 bits, export it and serve it. Needs no network."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import paddle_moe_ops as pmo  # before Paddle, which would otherwise advise installing ccache
from paddle_moe_ops import reference

# isort: split
import numpy as np
import paddle

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 1024, 512, 16, 4
TOKEN_COUNTS = (1, 64)

Model = Callable[[paddle.Tensor], paddle.Tensor]


def exact_result(layer: pmo.nn.MoE, x: np.ndarray) -> np.ndarray:
    """In float64, on the weights as they are now."""
    w1, w2 = (w.dequantize() if isinstance(w, pmo.QuantizedWeight) else w for w in layer.expert_weights())
    routing = reference.route(x.astype(np.float64) @ layer.router.weight.numpy(), TOP_K)
    return reference.fused_moe(x, w1.numpy(), w2.numpy(), *routing)


def error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def milliseconds(model: Model, x: np.ndarray) -> float:
    tokens, times = paddle.to_tensor(x), []
    for _ in range(15):
        start = time.perf_counter()
        model(tokens).numpy()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def report(name: str, size: int, model: Model, x: np.ndarray, exact: np.ndarray, original: np.ndarray) -> None:
    y = model(paddle.to_tensor(x)).numpy()
    times = "".join(f"{milliseconds(model, x[:count]):>16.2f}" for count in TOKEN_COUNTS)
    print(f"{name:<18}{size / 2**20:>6.1f}{error(y, exact):>14.1e}{error(y, original):>13.1e}{times}")


def layer_bytes(layer: paddle.nn.Layer) -> int:
    return sum(tensor.numpy().nbytes for tensor in layer.state_dict().values())


def export_and_serve(layer: paddle.nn.Layer, folder: Path) -> Model:
    paddle.jit.save(layer, str(folder / "moe"), [paddle.static.InputSpec([None, HIDDEN], "float32")])
    (program,) = [*folder.glob("moe.json"), *folder.glob("moe.pdmodel")]  # Paddle 3's name, or Paddle 2's
    config = paddle.inference.Config(str(program), str(folder / "moe.pdiparams"))
    config.disable_glog_info()
    if paddle.get_device().startswith("gpu"):
        config.enable_use_gpu(100, 0)
    predictor = paddle.inference.create_predictor(config)
    return lambda tokens: predictor.run([tokens])[0]


@paddle.no_grad()
def main() -> None:
    paddle.seed(0)
    layer = pmo.nn.MoE(HIDDEN, INTERMEDIATE, EXPERTS, TOP_K)
    x = np.random.default_rng(0).standard_normal((max(TOKEN_COUNTS), HIDDEN), np.float32)
    print(f"{EXPERTS} experts of {HIDDEN} x {INTERMEDIATE}, top {TOP_K}, random weights, on {paddle.get_device()}\n")
    times = "".join(f"{f'ms, batch of {count}':>16}" for count in TOKEN_COUNTS)
    print(f"{'':<18}{'MiB':>6}{'kernel error':>14}{'total error':>13}{times}")

    original = exact_result(layer, x)
    report("float32", layer_bytes(layer), layer, x, original, original)

    start = time.perf_counter()
    layer.quantize("wint2")
    seconds = time.perf_counter() - start
    exact = exact_result(layer, x)
    report("wint2", layer_bytes(layer), layer, x, exact, original)

    with tempfile.TemporaryDirectory() as name:
        served = export_and_serve(layer, Path(name))
        report(
            "wint2, predictor", sum(path.stat().st_size for path in Path(name).iterdir()), served, x, exact, original
        )

    print(f"\nQuantising took {seconds:.1f} s.")
    print("Errors are relative to float64: on the same weights (kernel) and on the original weights (total).")


if __name__ == "__main__":
    main()
