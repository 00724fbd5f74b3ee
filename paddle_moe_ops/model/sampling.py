"""Chooses the next tokens from logits, on the host, so that a seed draws alike on every device."""

import numpy as np

from paddle_moe_ops.ops.arguments import finite, integer


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        self._temperature, self._top_p = finite("temperature", temperature), finite("top_p", top_p)
        if self._temperature < 0:
            raise ValueError(f"temperature is {temperature} but must be 0 or more")
        if not 0 < self._top_p <= 1:
            raise ValueError(f"top_p is {top_p} but must be above 0 and at most 1")
        self._random = np.random.default_rng(None if seed is None else integer("seed", seed, 0, 2**64 - 1))

    def draw(self, logits: np.ndarray) -> np.ndarray:
        """[B, vocabulary] to [B]."""
        if not np.isfinite(logits).all():
            raise FloatingPointError("the logits hold NaN or infinity: a weight is damaged, or float16 has overflowed")
        return np.array([self._draw_one(row) for row in logits]) if self._temperature else logits.argmax(-1)

    def _draw_one(self, logits: np.ndarray) -> int:
        weights = np.exp((logits.astype(np.float64) - logits.max()) / self._temperature)
        # Those left out hold less than 1 - top_p between them, and sorting a whole vocabulary takes milliseconds.
        total = weights.sum()
        tokens = np.flatnonzero(weights >= (1 - self._top_p) * total / len(weights))
        if self._top_p < 1:
            tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
            tokens = tokens[: np.searchsorted(weights[tokens].cumsum(), self._top_p * total) + 1]
        return int(self._random.choice(tokens, p=weights[tokens] / weights[tokens].sum()))
