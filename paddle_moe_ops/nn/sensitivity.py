"""How much a relative squared error of 1 in w1 or w2, spread as the encoder spreads it, changes the predictions."""

import numpy as np

from paddle_moe_ops.nn.quantizing import AnyExperts, activate, expert_matrix, preactivations, route_sample
from paddle_moe_ops.quant.calibration import Covariance

_TRIED_ERROR = 0.03  # the activation is not linear, so w1's noise is tried at about its true size


def sensitivities(block: AnyExperts, states: np.ndarray, gradient: np.ndarray) -> dict[str, float]:
    """KL divergences a token. `gradient` is that of the block's output, [tokens, H], as survey.py finds it."""
    sample, generator, sums = route_sample(block, states), np.random.default_rng(0), np.zeros(2)
    for expert in range(block.num_experts):
        rows, importance = sample.rows(expert)
        shares = (sample.weights[rows] * (sample.ids[rows] == expert)).sum(1)
        if not len(own := np.flatnonzero(shares)):
            continue
        w1, w2 = (expert_matrix(block, name, expert).astype(np.float32) for name in ("w1", "w2"))
        tokens, upstream = sample.states[rows].astype(np.float32), gradient[rows[own]] * shares[own, None]
        exact = activate(block, expert, before := preactivations(block, expert, tokens, w1))

        # Columns' errors are independent, so their squared effects add up.
        sizes = np.sqrt(_TRIED_ERROR * _variances(tokens, importance, own) * np.square(w1).mean(0))
        noisy = activate(block, expert, before[own] + sizes * generator.standard_normal(sizes.shape, np.float32))
        sums[0] += np.square((noisy - exact[own]) * (upstream @ w2.T)).sum(dtype=np.float64) / _TRIED_ERROR
        sums[1] += _variances(exact, importance, own)[:, 0] @ (np.square(upstream) @ np.square(w2).mean(0))
    return dict(zip(("w1", "w2"), (sums / 2 / len(gradient)).tolist(), strict=True))


def _variances(rows: np.ndarray, importance: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """[chosen, 1]: that of each row's product with a column whose weights have errors of variance 1."""
    gains = Covariance(rows * importance).feedback_gains(chosen)
    return (gains * np.square(rows[chosen]).sum(1)).astype(np.float32)[:, None]
