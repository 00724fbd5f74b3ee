"""Calibration from text, in which each layer sees the quantised ones before it."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import paddle

from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.model.calibration_text import built_in_windows, text_windows
from paddle_moe_ops.model.chat_template import find_chat_template
from paddle_moe_ops.model.layerwise import HiddenStates, Windows, check_run
from paddle_moe_ops.model.stored_model import StoredModel
from paddle_moe_ops.model.text_file import read_text
from paddle_moe_ops.model.tokenizer import load_tokenizer
from paddle_moe_ops.nn import MoE

WINDOW = 512


class TextCalibration:
    """The converter's `Calibration`."""

    def __init__(self, model: StoredModel, windows: Windows) -> None:
        self._model, self._windows, self.tokens = model, windows, sum(map(len, windows))
        check_run(model, windows, self.tokens * model.hidden_size * (4 + 2))  # float32, and a block's 16-bit inputs
        self._digest = hashlib.sha256(json.dumps(windows).encode()).hexdigest()
        self._attended = -1  # the last layer whose attention the hidden states have been through

    @classmethod
    def read(cls, checkpoint: Checkpoint, path: Path | None, tokens: int) -> "TextCalibration":
        """At most so many tokens of a file, or of the built-in text."""
        text, model = read_text(path) if path else None, StoredModel(checkpoint)
        tokenizer, window = load_tokenizer(checkpoint.source, model.vocab_size), min(WINDOW, model.context_length)
        if text is None:
            template = find_chat_template(checkpoint.source, tokenizer)
            return cls(model, built_in_windows(tokenizer, template, tokens, window))
        if not (windows := text_windows(text, tokenizer, tokens, window)):
            raise ValueError(f"{path}: holds nothing that the model's tokenizer knows")
        return cls(model, windows)

    def digest(self, layer: int, earlier: Sequence[str]) -> str:
        return " ".join([self._digest, *earlier])

    @paddle.no_grad()
    def states(self, layer: int, converted: Callable[[int], MoE]) -> np.ndarray:
        """A resumed run goes through the finished layers again, which is quicker than quantising them."""
        model, hidden = self._model, self._hidden
        for number in range(self._attended + 1, layer + 1):
            if number:
                has_experts = number - 1 in model.checkpoint.moe_layers
                hidden.feed_forward(model.load_layer(number - 1, converted(number - 1) if has_experts else None))
            without_experts = model.load_layer(number, paddle.nn.Identity())
            hidden.attend(without_experts)
        self._attended = layer
        return hidden.mlp_inputs(without_experts)

    @cached_property
    def _hidden(self) -> HiddenStates:
        return HiddenStates(self._model.load_embedding(), self._windows)
