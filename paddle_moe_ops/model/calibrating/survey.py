"""Runs a model forwards and backwards, a layer at a time, to learn which errors would change its predictions.

The loss is that of tokens drawn from the model's own predictions. With g its gradient at some states, a small error e
there costs a KL divergence of (g . e)^2 / 2 on average.
"""

import copy

import numpy as np
import paddle
from tqdm import tqdm

from paddle_moe_ops._paddle import host
from paddle_moe_ops.model.layerwise import HiddenStates, Windows
from paddle_moe_ops.model.parts import frozen, probabilities
from paddle_moe_ops.model.stored_model import StoredModel
from paddle_moe_ops.nn.quantizing import SHARED
from paddle_moe_ops.nn.sensitivity import sensitivities


def survey(model: StoredModel, windows: Windows, shared: bool) -> dict[tuple[int, str], float]:
    """The `sensitivities` of every layer's weights, with `shared` its shared expert's too. It holds all inputs."""
    hidden, inputs = HiddenStates(model.load_embedding(), windows), []
    found: dict[tuple[int, str], float] = {}
    with paddle.no_grad():
        for number in tqdm(range(model.num_layers), "surveying, forwards", unit="layer", leave=False, delay=2):
            inputs.append(copy.deepcopy(hidden))
            hidden.pass_through(model.load_layer(number))
    gradient = _loss_gradient(frozen(model.load_head()), hidden)
    first = model.checkpoint.moe_layers[0]
    for number in tqdm(range(model.num_layers)[first:][::-1], "surveying", unit="layer", smoothing=0, leave=False):
        layer, hidden, of_output = frozen(model.load_layer(number)), inputs.pop(), gradient.copy()
        for rows in hidden.windows:
            x = _tracked(hidden[rows])
            gradient[rows] = _input_gradient(layer(x), x, of_output[rows])
        if number in model.checkpoint.moe_layers:
            with paddle.no_grad():
                hidden.attend(layer)
                sample = hidden.mlp_inputs(layer), of_output * layer.residual_multiplier
                measured = sensitivities(layer.mlp, *sample)
                if shared:
                    measured |= {SHARED + name: kl for name, kl in sensitivities(layer.mlp.shared, *sample).items()}
                del sample
            found |= {(number, name): value for name, value in measured.items()}
        del layer  # before the next is loaded
    return found


def _loss_gradient(head: paddle.nn.Layer, hidden: HiddenStates) -> np.ndarray:
    generator, gradients = np.random.default_rng(0), []
    for rows in hidden.windows:
        logits = head(x := _tracked(hidden[rows]))
        shares = probabilities(logits)
        drawn = (shares[:, :-1].cumsum(1) < generator.random((len(shares), 1))).sum(1)
        shares[np.arange(len(shares)), drawn] -= 1
        gradients.append(_input_gradient(logits, x, shares))
    return np.concatenate(gradients)


def _tracked(x: paddle.Tensor) -> paddle.Tensor:
    x.stop_gradient = False
    return x


def _input_gradient(y: paddle.Tensor, x: paddle.Tensor, output_gradient: np.ndarray) -> np.ndarray:
    return host.as_array(paddle.grad(y, x, host.as_tensor(output_gradient[None], y.place))[0])[0]
