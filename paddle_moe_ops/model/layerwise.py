"""Runs a model on windows of tokens a layer at a time, so that only one layer need be in memory."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import paddle
from tqdm import tqdm

from paddle_moe_ops._paddle import host
from paddle_moe_ops.model.layer import DecoderLayer
from paddle_moe_ops.model.memory import host_bytes
from paddle_moe_ops.model.parts import Embedding
from paddle_moe_ops.model.positions import Cache
from paddle_moe_ops.model.stored_model import StoredModel
from paddle_moe_ops.nn import MoE

Windows = Sequence[list[int]]  # a window's tokens do not see those of another
_Step = TypeVar("_Step")
_QUERIES_AT_ONCE = 512  # attention's memory grows with their number times the window's
_TOKENS_AT_ONCE = 4096  # enough for each expert to pay for unpacking its weights


class HiddenStates:
    """Those of every token, as float32 on the host. Each step changes them in place."""

    def __init__(self, embedding: Embedding, windows: Windows) -> None:
        ids = np.concatenate(windows)
        bounds = itertools.accumulate(map(len, windows), initial=0)
        self.windows = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        self._batches = runs(0, len(ids), _TOKENS_AT_ONCE)
        self._values = np.empty((len(ids), embedding.weight.shape[1]), np.float32)
        for rows in self._batches:
            self._store(rows, embedding(paddle.to_tensor(ids[None, rows])))

    def __getitem__(self, rows: slice) -> paddle.Tensor:
        """[1, tokens, H], on the current device."""
        return host.as_tensor(self._values[None, rows], paddle.get_device())

    def pass_through(self, layer: DecoderLayer) -> None:
        self.attend(layer)
        self.feed_forward(layer)

    def attend(self, layer: DecoderLayer) -> None:
        for window in _progress(self.windows, "attention"):
            cache = Cache() if window.stop - window.start > _QUERIES_AT_ONCE else None
            for rows in runs(window.start, window.stop, _QUERIES_AT_ONCE):
                x = self[rows]
                positions = layer.find_positions(x, cache=cache)
                self._store(rows, layer.attend(x, positions))
                positions.advance()

    def feed_forward(self, layer: DecoderLayer) -> None:
        for rows in _progress(self._batches, "feed-forward"):
            self._store(rows, layer.feed_forward(self[rows]))

    def mlp_inputs(self, layer: DecoderLayer) -> np.ndarray:
        inputs = np.empty(self._values.shape, host.numpy_type(layer.mlp_dtype))
        for rows in self._batches:
            inputs[rows] = host.as_array(layer.mlp_input(self[rows]))[0]
        return inputs

    def _store(self, rows: slice, x: paddle.Tensor) -> None:
        self._values[rows] = host.as_array(x)[0]


class Run:
    """The windows on their way through a model. It pauses before a layer's block."""

    def __init__(self, model: StoredModel, windows: Windows) -> None:
        self._model, self._hidden = model, HiddenStates(model.load_embedding(), windows)
        self._attended = -1  # the last layer whose attention they have been through

    def reach(self, layer: int, load_block: Callable[[int], MoE] | None = None) -> np.ndarray:
        """The inputs of that layer's block. The earlier blocks are the model's own, unless there is a `load_block`."""
        model, hidden = self._model, self._hidden
        for number in range(self._attended + 1, layer + 1):
            if number:
                block = load_block(number - 1) if load_block and number - 1 in model.checkpoint.moe_layers else None
                hidden.feed_forward(model.load_layer(number - 1, block))
                del block  # before the next is loaded
            hidden.attend(model.load_layer(number, paddle.nn.Identity()))
        self._attended = layer
        return hidden.mlp_inputs(model.load_layer(layer, paddle.nn.Identity()))

    @paddle.no_grad()
    def finish(self) -> HiddenStates:
        """Those that the head takes."""
        self.reach(last := self._model.num_layers - 1)
        self._hidden.feed_forward(self._model.load_layer(last))
        return self._hidden


def check_run(model: StoredModel, windows: Windows, state_bytes: int) -> None:
    """Finds what would stop a run later. `state_bytes` are kept beside the layer."""
    if (highest := max(map(max, windows))) >= model.vocab_size:
        raise ValueError(f"the tokenizer gives the id {highest}, but the model has only {model.vocab_size} tokens")
    _require_memory(model, model.checkpoint.weights_per_layer // 4, state_bytes)  # 2 bits, before the download
    _require_memory(model, model.check() // model.num_layers, state_bytes)


def runs(first: int, end: int, length: int) -> list[slice]:
    return [slice(start, min(start + length, end)) for start in range(first, end, length)]


def _require_memory(model: StoredModel, layer_bytes: int, state_bytes: int) -> None:
    if layer_bytes + state_bytes > (available := host_bytes()):
        raise MemoryError(
            f"{model.checkpoint.source.folder}: a layer needs at least {layer_bytes / 2**30:.1f} GiB of memory and the "
            f"tokens' states {state_bytes / 2**30:.1f} GiB, but {available / 2**30:.1f} GiB is available"
        )


def _progress(steps: Sequence[_Step], name: str) -> Iterable[_Step]:
    return tqdm(steps, name, unit="batch", leave=False, delay=2)
