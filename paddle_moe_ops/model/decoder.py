"""The language model."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.amp import no_auto_cast
from paddle_moe_ops._paddle.tracing import eager_under_sot
from paddle_moe_ops.model.layer import DecoderLayer
from paddle_moe_ops.model.lora import add_lora
from paddle_moe_ops.model.parts import Embedding, Head
from paddle_moe_ops.model.positions import Cache
from paddle_moe_ops.model.sampling import Sampler
from paddle_moe_ops.ops.arguments import integer

_PREFILL_TOKENS = 256  # of a prompt at a time, since attention's memory grows with their number times the prompt's


class Origin(NamedTuple):
    """What a saved adapter must know of the checkpoint."""

    name: str
    model_type: str


class Decoder(paddle.nn.Layer):
    """Token ids [B, T] to float32 logits [B, T, vocab_size]. `load` makes one.

    Ids may be a tensor, an array or lists. Rows of unequal length are padded on the right, with any id.

    Attributes:
        vocab_size: the number of logits for each token.
        context_length: the most tokens in a row, prompt and continuation together.
        end_tokens: the ids at which generation stops. Assign `()` to never stop.
    """

    def __init__(
        self,
        embedding: Embedding,
        layers: Sequence[DecoderLayer],
        head: Head,
        context_length: int,
        end_tokens: tuple[int, ...],
        origin: Origin,
    ) -> None:
        super().__init__()
        self.embedding, self.layers, self.head, self.origin = embedding, paddle.nn.LayerList(layers), head, origin
        self.vocab_size, self.context_length, self.end_tokens = embedding.weight.shape[0], context_length, end_tokens

    def forward(self, input_ids: Any, cache: Cache | None = None) -> paddle.Tensor:
        """With a KV cache, the tokens continue those in it and are appended to it. No gradients are then recorded."""
        return self._logits(input_ids, cache)

    def new_cache(self) -> Cache:
        """An empty KV cache for `forward`."""
        return Cache()

    def add_lora(
        self, rank: int, alpha: float | None = None, *, rslora: bool = False, attention: bool = False
    ) -> "Decoder":
        """Give the routed experts adapters as `MoE.add_lora` does, freeze all else, and return the model.

        With `attention`, each of its projections gets one too.
        """
        add_lora(self, rank, alpha, rslora, attention)
        return self

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapters as PEFT's two files, in place of any that the folder has."""
        from paddle_moe_ops.model.adapter_files import save_adapter  # it needs optional packages

        save_adapter(self, Path(folder).expanduser())

    def stream(
        self,
        input_ids: Any,
        max_new_tokens: int,
        *,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
    ) -> Iterator[Any]:
        """`generate` a step at a time. It yields an int for a prompt [T], and a list of B for prompts [B, T]."""
        sampler, ids = Sampler(temperature, top_p, seed), _as_ids(input_ids)
        prompts = self._checked(ids[None] if ids.ndim == 1 else ids)
        room = self.context_length - prompts.shape[1]
        if (count := integer("max_new_tokens", max_new_tokens, 0)) > room:
            raise ValueError(
                f"max_new_tokens is {count} but only {room} more fit in the model's context of {self.context_length}"
            )
        return (tokens[0] if ids.ndim == 1 else tokens for tokens in self._continue(prompts, count, sampler))

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int,
        *,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
    ) -> paddle.Tensor:
        """The new ids, int64: [n] for a prompt [T], and [B, n] for prompts [B, T], which must hold no padding.

        A row ends with one of `end_tokens`, and repeats it until every row has ended.

        Args:
            temperature: divides the logits. With 0 the likeliest token is taken.
            top_p: draw only from the fewest likeliest tokens whose probabilities reach this sum.
            seed: makes the draws repeatable.
        """
        ids = _as_ids(input_ids)
        steps = list(self.stream(ids, max_new_tokens, temperature=temperature, top_p=top_p, seed=seed))
        return host.as_tensor(np.array(steps, np.int64).reshape(len(steps), *ids.shape[:-1]).T, paddle.get_device())

    @eager_under_sot  # the checks read the ids; a full graph records the rest as it runs
    def _logits(self, ids: Any, cache: Cache | None) -> paddle.Tensor:
        if cache is not None and not isinstance(cache, Cache):
            raise TypeError(f"cache is a {type(cache).__name__} but must come from new_cache(); there is no mask")
        if paddle.in_dynamic_mode():
            ids = paddle.to_tensor(self._checked(_as_ids(ids), cache))
        elif cache:
            raise ValueError("a static graph takes no cache")
        with paddle.set_grad_enabled(paddle.is_grad_enabled() and not cache), no_auto_cast():
            return self.head(self._hidden_states(ids, cache))

    def _continue(self, ids: np.ndarray, count: int, sampler: Sampler) -> Iterator[list[int]]:
        cache, ended = Cache(), np.zeros(len(ids), bool)
        for _ in range(count):
            tokens = np.where(ended, ids[:, -1], sampler.draw(self._last_logits(ids, cache)))
            yield tokens.tolist()
            ids, ended = tokens[:, None], np.isin(tokens, list(self.end_tokens))
            if ended.all():
                return

    def _last_logits(self, ids: np.ndarray, cache: Cache) -> np.ndarray:
        with paddle.no_grad(), no_auto_cast():
            for first in range(0, ids.shape[1], _PREFILL_TOKENS):
                x = self._hidden_states(paddle.to_tensor(ids[:, first : first + _PREFILL_TOKENS]), cache)
            return self.head(x[:, -1]).numpy()

    def _hidden_states(self, ids: paddle.Tensor, cache: Cache | None) -> paddle.Tensor:
        x = self.embedding(ids)
        positions = self.layers[0].find_positions(x, cache=cache)
        for layer in self.layers:
            x = layer(x, positions)
        positions.advance()
        return x

    def _checked(self, ids: np.ndarray, cache: Cache | None = None) -> np.ndarray:
        if ids.ndim != 2 or not ids.size:
            raise ValueError(f"input_ids has shape {list(ids.shape)} but must have shape [B, T], with neither 0")
        if (length := ids.shape[1] + (cache.length if cache else 0)) > self.context_length:
            raise ValueError(f"the input has {length} tokens but the model's context holds {self.context_length}")
        if (outside := ids[(ids < 0) | (ids >= self.vocab_size)]).size:
            raise ValueError(f"input_ids holds {outside[0]} but ids must be from 0 to {self.vocab_size - 1}")
        return ids.astype(np.int64)


def _as_ids(input_ids: Any) -> np.ndarray:
    try:
        ids = host.as_array(input_ids) if isinstance(input_ids, paddle.Tensor) else np.asarray(input_ids)
    except ValueError as error:
        raise ValueError("the rows of input_ids differ in length") from error
    if ids.size and ids.dtype.kind not in "iu":
        found = "text" if ids.dtype.kind in "US" else ids.dtype
        raise TypeError(f"input_ids is {found} but must be integers: a tokenizer's ids")
    return ids
