"""What llama-imatrix records of a GraniteMoE model's experts: the mean square of each input of each expert's matrices.

python -m benchmarks.granite.importance MODEL FILE runs the original model on the text of `quantize --calibrate`.
"""

import argparse
from pathlib import Path

import numpy as np
import paddle
from tqdm import trange

from paddle_moe_ops._paddle import host
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.cli.quantize import CALIBRATION_TOKENS
from paddle_moe_ops.model.calibrating.text_calibration import TextCalibration
from paddle_moe_ops.model.layerwise import HiddenStates, Windows
from paddle_moe_ops.model.stored_model import StoredModel
from paddle_moe_ops.nn import MoE

W1, W2 = (f"model.layers.{{}}.block_sparse_moe.{name}_linear.weight" for name in ("input", "output"))


class RecordingBlock(paddle.nn.Layer):
    """Stands in for a block of SwiGLU experts, whose operator does not show the inputs of w2."""

    def __init__(self, block: MoE) -> None:
        super().__init__()
        self._block, self._counts = block, np.zeros((block.num_experts, 1))
        self._weights = [host.as_array(weight).astype(np.float32) for weight in (block.w1, block.w2)]
        self._squares = [np.zeros(weight.shape[:2]) for weight in self._weights]

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        """[1, tokens, H] to the same."""
        shares, ids = (host.as_array(each)[0] for each in self._block.choose_experts(self._block.router(x)))
        tokens = host.as_array(x)[0].astype(np.float32)
        result = np.zeros_like(tokens)
        for expert, (w1, w2) in enumerate(zip(*self._weights, strict=True)):
            rows, slots = np.nonzero(ids == expert)
            inputs = tokens[rows]
            gate, up = np.split(inputs @ w1, 2, axis=1)
            activations = gate * (1 + np.tanh(gate / 2)) / 2 * up
            result[rows] += activations * shares[rows, slots, None] @ w2
            self._counts[expert] += len(rows)
            for squares, values in zip(self._squares, (inputs, activations), strict=True):
                squares[expert] += np.einsum("tk,tk->k", values, values)
        return host.as_tensor(result[None], x.place)

    def mean_squares(self) -> list[np.ndarray]:
        """[E, K] for w1 and for w2. An expert with no token gets ones, as in llama-quantize."""
        counts = self._counts
        return [np.where(counts, squares / counts.clip(1), 1).astype(np.float32) for squares in self._squares]


@paddle.no_grad()
def measure(model: StoredModel, windows: Windows) -> dict[str, np.ndarray]:
    """By the names of the checkpoint's tensors."""
    states, importance = HiddenStates(model.load_embedding(), windows), {}
    for number in trange(model.num_layers, desc="importance", unit="layer", leave=False):
        layer = model.load_layer(number)
        layer.mlp = RecordingBlock(layer.mlp)
        states.pass_through(layer)
        importance[W1.format(number)], importance[W2.format(number)] = layer.mlp.mean_squares()
    return importance


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.granite.importance", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", type=Path, help="ends in .npz")
    options = parser.parse_args()
    paddle.set_device("cpu")
    calibration = TextCalibration.read(Checkpoint(options.model), None, CALIBRATION_TOKENS)
    np.savez(options.file, **measure(calibration.model, calibration.windows))


if __name__ == "__main__":
    main()
