"""Calibration from text, in which each layer sees the quantised ones before it."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import paddle

from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.model.calibrating.scale_training import LoadBlock, train_scales
from paddle_moe_ops.model.calibrating.survey import survey
from paddle_moe_ops.model.calibrating.windows import built_in_windows, first_tokens, hold_out, text_windows
from paddle_moe_ops.model.chat_template import find_chat_template
from paddle_moe_ops.model.layerwise import Run, Windows, check_run
from paddle_moe_ops.model.stored_model import StoredModel
from paddle_moe_ops.model.text_file import read_text
from paddle_moe_ops.model.tokenizer import load_tokenizer
from paddle_moe_ops.nn import MoE

WINDOW = 512
HELD_OUT_TOKENS = 2048
SURVEYED_TOKENS = 4096
_BYTES_A_CHANNEL = 4 + 2  # float32 states, and a block's 16-bit inputs


class TextCalibration:
    """The converter's `Calibration`. The windows that are `held_out` take no part in it."""

    def __init__(self, model: StoredModel, windows: Windows, held_out: Windows = (), training_tokens: int = 0) -> None:
        self.model, self.windows, self.tokens = model, windows, sum(map(len, windows))
        self.held_out, self.training_tokens = held_out, training_tokens
        # The converter expands the layer that it works on, which a quantised source runs packed.
        expanded = 2 * model.checkpoint.weights_per_layer if model.checkpoint.quantization.source else 0
        check_run(model, windows, self.tokens * model.hidden_size * _BYTES_A_CHANNEL + expanded)
        self._digest = hashlib.sha256(json.dumps(windows).encode()).hexdigest()

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, path: Path | None, tokens: int, training_tokens: int = 0
    ) -> "TextCalibration":
        """At most so many tokens of a file, or of the built-in text."""
        text, model = read_text(path) if path else None, StoredModel(checkpoint)
        tokenizer, window = load_tokenizer(checkpoint.source, model.vocab_size), min(WINDOW, model.context_length)
        if text is None:
            template = find_chat_template(checkpoint.source, tokenizer)
            windows = built_in_windows(tokenizer, template, tokens + HELD_OUT_TOKENS, window)
        elif not (windows := text_windows(text, tokenizer, tokens + HELD_OUT_TOKENS, window)):
            raise ValueError(f"{path}: holds nothing that the model's tokenizer knows")
        windows, held_out = hold_out(windows, HELD_OUT_TOKENS)
        return cls(model, first_tokens(windows, tokens), held_out, training_tokens)

    def digest(self, layer: int, earlier: Sequence[str]) -> str:
        return " ".join([self._digest, *earlier])

    def sensitivities(self, shared: bool = False) -> Mapping[tuple[int, str], float]:
        windows = first_tokens(self.windows, SURVEYED_TOKENS)
        check_run(self.model, windows, 4 * sum(map(len, windows)) * self.model.hidden_size * self.model.num_layers)
        return survey(self.model, windows, shared)

    @paddle.no_grad()
    def inputs(self, layer: int, converted: Callable[[int], MoE]) -> np.ndarray:
        """A resumed run goes through the finished layers again, which is quicker than quantising them."""
        return self._quantized.reach(layer, converted)

    def trained_scales(self, converted: LoadBlock) -> Mapping[tuple[int, str], np.ndarray]:
        vars(self).pop("_quantized", None)  # to make room
        original = Run(self.model, self.windows).finish()
        return train_scales(self.model, converted, self.windows, original, self.training_tokens)

    @cached_property
    def _quantized(self) -> Run:
        return Run(self.model, self.windows)
