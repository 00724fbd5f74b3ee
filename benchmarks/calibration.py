"""What calibration does to the output error of one Granite layer: python -m benchmarks.calibration [LAYER]."""

import argparse
import time

import numpy as np
import paddle

import paddle_moe_ops as pmo
from benchmarks.granite import MODEL, TEXTS
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.model.calibrating.text_calibration import TextCalibration
from paddle_moe_ops.model.layerwise import Run

# A format, and how many calibration tokens it gets; None is all of them.
CASES = [("wint2", None), ("wint2", 512), ("wint2", 16), ("wint2.5", None), ("wint2.75", None)]
CASES += [("trellis2", None), ("trellis3", None)]
CASES += [(format, None) for format in ("wint4", "wint8", "w8a8", "fp8")]


def _states(layer: int, text: str) -> np.ndarray:
    """The layer's inputs in the original model."""
    calibration = TextCalibration.read(Checkpoint(MODEL), TEXTS / text, 2**16)
    return Run(calibration.model, [*calibration.windows, *calibration.held_out]).reach(layer).astype(np.float32)


def _errors(layer: pmo.nn.MoE, original: pmo.nn.MoE, x: paddle.Tensor) -> tuple[float, np.ndarray]:
    """The relative error of the output, and the error of each expert's part in it."""
    exact, routing = original(x, return_routing=True)
    parts = []
    for expert in range(layer.num_experts):
        ids = paddle.to_tensor(np.where(routing.ids.numpy() == expert, expert, -1))
        ours, theirs = (
            pmo.fused_moe(x, *each.expert_weights(), routing.weights, ids, smooth_scale=each.smooth_scale)
            for each in (layer, original)
        )
        parts.append(float((ours - theirs).norm()))
    return float((layer(x) - exact).norm() / exact.norm()), np.array(parts)


@paddle.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("layer", type=int, nargs="?", default=12, choices=range(24), metavar="LAYER")
    number = parser.parse_args().layer
    paddle.set_device("cpu")

    def load() -> pmo.nn.MoE:
        return pmo.nn.MoE.from_pretrained(MODEL, number, dtype="float32")

    seen, unseen, original = _states(number, "calibration.txt"), _states(number, "evaluation.txt"), load()
    x = paddle.to_tensor(unseen)
    print(f"Layer {number}, {len(unseen)} unseen tokens, {pmo.cpu_threads()} threads\n")
    print("| format | calibration tokens | plain | calibrated | ratio | worst expert's ratio | CPU seconds |")
    print("|---" * 7 + "|")
    plain = {format: _errors(load().quantize(format), original, x) for format in dict(CASES)}
    for format, tokens in CASES:
        layer, start = load(), time.process_time()
        layer.quantize(format, seen[:tokens])
        seconds = time.process_time() - start
        (before, parts_before), (after, parts) = plain[format], _errors(layer, original, x)
        worst = (parts[parts_before > 0] / parts_before[parts_before > 0]).max()
        cells = f"{before:.3g} | {after:.3g} | {after / before:.2f} | {worst:.2f} | {seconds:.0f}"
        print(f"| {format} | {len(seen[:tokens])} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
