"""Where a call's tokens stand: their rotary tables and attention masks, and the cache of the tokens before them."""

from typing import Any, NamedTuple

import numpy as np
import paddle

_SPARE_SLOTS = 32  # attention reads them all, and the cache is copied whenever they run out
_HIDDEN = -1e30  # a masked score


class Rotary(NamedTuple):
    """A head x at position p becomes (x * cos(p * speeds) + x[partners] * sin(p * speeds)) * sizes.

    That one form covers adjacent and distant pairs, heads that turn only in part, and the scale of the scores.
    """

    speeds: np.ndarray  # [D]; negative in the first channel of a pair, and zero in one that does not turn
    sizes: np.ndarray  # [D]
    partners: np.ndarray  # [D]

    @classmethod
    def of(
        cls, head_dim: int, turned: range, frequencies: np.ndarray, adjacent: bool, amplitude: float, scale: float
    ) -> "Rotary":
        firsts, seconds = np.reshape(turned, (-1, 2)).T if adjacent else np.reshape(turned, (2, -1))
        speeds, sizes = np.zeros(head_dim, np.float32), np.full(head_dim, scale**0.5, np.float32)
        partners = np.arange(head_dim, dtype=np.int32)
        speeds[firsts], speeds[seconds] = -frequencies, frequencies
        sizes[turned] *= amplitude
        partners[firsts], partners[seconds] = seconds, firsts
        return cls(speeds, sizes, partners)


class Cache:
    """What a model keeps of the tokens that it has read, so that the next call can go on from them."""

    def __init__(self) -> None:
        self.length = 0
        self.spans: dict[int, range] = {}  # by window: the positions that the layers' keys and values have slots for
        self.states: dict[paddle.nn.Layer, Any] = {}
        self._rows: int | None = None
        self._is_open = False

    def state(self, layer: paddle.nn.Layer, first: Any) -> Any:
        """What the layer left, or `first` if there are no tokens yet."""
        if self.length and layer not in self.states:
            raise ValueError("the cache holds the tokens of another model")
        return self.states.get(layer, first)

    def open(self, rows: int) -> None:
        if self._is_open:
            raise ValueError("the cache is unusable, since a call failed while filling it; start a new one")
        if self._rows not in (None, rows):
            raise ValueError(f"input_ids has {rows} rows but the cache holds {self._rows}")
        self._rows, self._is_open = rows, True

    def close(self, tokens: int, spans: dict[int, range]) -> None:
        self.length, self.spans, self._is_open = self.length + tokens, spans, False


class Positions:
    """Serves every layer in one call. `x` is [B, T, ...], and `group` is the number of query heads to a key head."""

    def __init__(self, x: paddle.Tensor, rotary: Rotary, group: int, cache: Cache | None = None) -> None:
        self.cache, self._group = cache, group
        self._start, (self._rows, self._count) = cache.length if cache else 0, x.shape[:2]
        count = self._count if paddle.in_dynamic_mode() else paddle.shape(x)[1].astype("int64")
        self._positions = paddle.arange(self._start, self._start + count, dtype="int64")
        speeds, sizes, partners = map(paddle.to_tensor, rotary)
        angles = self._positions.astype("float32").unsqueeze(1) * speeds
        self.tables = angles.cos() * sizes, angles.sin() * sizes, partners
        self._swap = paddle.to_tensor(np.eye(len(rotary.partners), dtype=np.float32)[rotary.partners])
        self.is_decoding = cache is not None and self._count == 1
        self._masks: dict[int, paddle.Tensor] = {}
        self._spans: dict[int, range] = {}
        if cache:
            cache.open(self._rows)

    def turn(self, heads: paddle.Tensor) -> paddle.Tensor:
        """Queries or keys, [B, heads, T, D]."""
        cosines, sines, _ = self.tables
        return heads * cosines + paddle.matmul(heads, self._swap) * sines  # quicker than Paddle's gathers

    def mask(self, window: int) -> paddle.Tensor:
        """[group * T, keys], to add to the scores. A token sees `window` tokens, itself included, or with 0 all."""
        if window not in self._masks:
            keys = self._positions
            if self.cache:
                keys = paddle.arange(self._span(window).start, self._span(window).stop, dtype="int64")
            ages = self._positions.unsqueeze(1) - keys.unsqueeze(0)
            hidden = paddle.logical_or(ages < 0, ages >= window) if window else ages < 0
            self._masks[window] = paddle.concat([hidden.astype("float32") * _HIDDEN] * self._group)
        return self._masks[window]

    def remember(self, layer: paddle.nn.Layer, window: int, *new: paddle.Tensor) -> list[paddle.Tensor]:
        """Add a layer's keys and values, [B, heads, T, D], to the cache, and return all that it holds of them."""
        if not self.cache:
            return list(new)
        tensors = self.make_room(layer, window, [(tensor.shape[1], tensor.shape[3]) for tensor in new])
        slots = self._positions - self._span(window).start
        return [tensor.index_add_(slots, 2, rows) for tensor, rows in zip(tensors, new, strict=True)]

    def make_room(self, layer: paddle.nn.Layer, window: int, sizes: list[tuple[int, int]]) -> list[paddle.Tensor]:
        """The layer's cached keys and values, of these (heads, D), with zeros in the new tokens' slots."""
        assert self.cache
        held, span, tensors = self.cache.spans.get(window), self._span(window), self.cache.state(layer, [])
        if held != span:
            added = span.stop - (held.stop if held else 0)
            grown = [paddle.zeros([self._rows, heads, added, width], "float32") for heads, width in sizes]
            if held and span.start < held.stop:
                kept = [tensor[:, :, span.start - held.start :] for tensor in tensors]
                grown = [paddle.concat(pair, 2) for pair in zip(kept, grown, strict=True)]
            self.cache.states[layer] = tensors = grown
        return tensors

    def first_slot(self, window: int) -> int:
        """That of the first new token."""
        return self._start - self._span(window).start if self.cache else 0

    def slots_seen(self, window: int) -> range:
        """By the first new token, whose own is the last."""
        return range(self._first_seen(window) - self._span(window).start, self.first_slot(window) + 1)

    def advance(self) -> None:
        """Call this once every layer has run."""
        if self.cache:
            self.cache.close(self._count, self._spans)

    def _span(self, window: int) -> range:
        assert self.cache
        if window not in self._spans:
            span, end = self.cache.spans.get(window), self._start + self._count
            if not span or span.stop < end:
                span = range(self._first_seen(window), end + _SPARE_SLOTS)
            self._spans[window] = span
        return self._spans[window]

    def _first_seen(self, window: int) -> int:
        return max(0, self._start - window + 1) if window else 0
