"""Trains the column scales of quantised experts, on the CPU, to bring a model's predictions nearer the original's."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import paddle
from tqdm import tqdm

from paddle_moe_ops._paddle import host
from paddle_moe_ops.checkpoint.budget import ERRORS
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from paddle_moe_ops.formats import FORMATS, QuantizedWeight
from paddle_moe_ops.model.calibrating.windows import first_tokens
from paddle_moe_ops.model.layerwise import HiddenStates, Windows
from paddle_moe_ops.model.memory import host_bytes
from paddle_moe_ops.model.parts import frozen, probabilities
from paddle_moe_ops.model.stored_model import StoredModel
from paddle_moe_ops.nn import MoE
from paddle_moe_ops.nn.axes import QUANTIZABLE
from paddle_moe_ops.ops.fused_call import Options
from paddle_moe_ops.ops.scale_gradients import fused_moe_with_scales
from paddle_moe_ops.ops.signature import Tensors
from paddle_moe_ops.quant.scales import column_scales, set_column_scales

# The first step in a scale's logarithm, over the format's relative squared error. Each step also adds noise.
RATE = 0.17
WINT2_ERROR = 0.11  # the wint2.x formats differ little
DECAYS = (0.5, 0.99)  # Adam's betas; a run is too short for the usual momentum
MOST_PASSES = 4  # over a short text, which more would only learn by heart
LoadBlock = Callable[[int, type[MoE]], MoE]  # a layer's quantised block, as an instance of that class


class _Scales:
    """Those of one weight, and an Adam for them that is made for a few, noisy steps."""

    def __init__(self, weight: QuantizedWeight) -> None:
        self.weight, self._values = weight, column_scales(weight)
        self.logs = paddle.to_tensor(np.zeros_like(self._values), stop_gradient=False)  # only its gradient is used
        self._moments, self._steps = np.zeros((2, *self._values.shape), np.float32), 0

    def step(self, rate: float, tokens: int) -> None:
        gradient = host.as_array(self.logs.grad)
        # A few windows, chats above all, have many times the usual gradient, and would drown the others.
        gradient = gradient / (np.abs(gradient).mean() or 1) * tokens**0.5
        self.logs.clear_grad()
        self._steps += 1
        for moment, decay, value in zip(self._moments, DECAYS, (gradient, gradient**2), strict=True):
            moment += (value - moment) * ((1 - decay) / (1 - decay**self._steps))
        mean, size = self._moments[0], np.sqrt(self._moments[1])
        # With the median for an epsilon, a scale that the text says little about moves little.
        direction = mean / (size + np.median(size) + 1e-8)
        self._values *= np.exp(-rate * ERRORS.get(self.weight.format, WINT2_ERROR) * direction)
        set_column_scales(self.weight, self._values)


class _Block(MoE):
    @cached_property
    def scales(self) -> dict[str, _Scales]:
        """Those that are trained: none beside a smooth_scale, since the gradient would need its 8-bit product."""
        weights = self.expert_tensors() if self.smooth_scale is None else {}
        quantized = {name: weight for name, weight in weights.items() if isinstance(weight, QuantizedWeight)}
        return {name: _Scales(weight) for name, weight in quantized.items() if FORMATS[weight.format].shrinks}

    def run_op(self, tensors: Tensors, options: Options) -> paddle.Tensor:
        if not self.scales:
            return super().run_op(tensors, options)
        log1, log2 = (self.scales[name].logs if name in self.scales else paddle.zeros([1]) for name in QUANTIZABLE)
        return fused_moe_with_scales(tensors, options, log1, log2)


def require_training_memory(model: StoredModel, expert_bytes: int, shared: bool) -> None:
    """`expert_bytes` are those of all the routed experts, and with `shared` of the shared ones, once quantised."""
    needed = model.check() - model.routed_bytes() + expert_bytes
    for number in model.checkpoint.moe_layers if shared else ():
        layer = StoredLayer(model.checkpoint, number, keep_quantized=True)
        needed -= layer.shared.loaded_bytes(layer.dtype) if layer.shared else 0
    if needed > (available := host_bytes()):
        raise MemoryError(
            f"training the scales needs the quantised model in memory, at least {needed / 2**30:.1f} GiB, but "
            f"{available / 2**30:.1f} GiB is available; --training-tokens 0 leaves that step out"
        )


def train_scales(
    model: StoredModel, load_block: LoadBlock, windows: Windows, original: HiddenStates, tokens: int
) -> Mapping[tuple[int, str], np.ndarray]:
    """The new scales, [E, N], by layer and weight. `original` holds what the original's head takes for the windows."""
    steps = len(first_tokens([*windows] * MOST_PASSES, tokens))  # each takes a window
    with _on_cpu():
        decoder = frozen(model.assemble(lambda number: load_block(number, _Block)))
        blocks = {number: decoder.layers[number].mlp for number in model.checkpoint.moe_layers}
        trained = {(number, name): scales for number in blocks for name, scales in blocks[number].scales.items()}
        if not trained:
            return {}
        for step in tqdm(range(steps), "training scales", unit="step", smoothing=0):
            window = step % len(windows)
            with paddle.no_grad():
                wanted = probabilities(decoder.head(original[original.windows[window]]))
            logits = decoder([windows[window]])
            gradient = probabilities(logits)
            gradient -= wanted  # that of the KL divergence
            logits.backward(host.as_tensor(gradient[None], logits.place))
            for scales in trained.values():
                scales.step(RATE * (1 - step / steps), len(windows[window]))
        return {key: column_scales(scales.weight) for key, scales in trained.items()}


@contextmanager
def _on_cpu() -> Iterator[None]:
    device = paddle.get_device()
    paddle.set_device("cpu")
    try:
        yield
    finally:
        paddle.set_device(device)
