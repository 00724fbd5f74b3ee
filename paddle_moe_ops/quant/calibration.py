"""What a sample of a layer's inputs says about each expert: which errors matter, and how w2 can make up for w1's."""

from typing import cast

import ml_dtypes
import numpy as np

from paddle_moe_ops.formats.registry import find_format
from paddle_moe_ops.formats.scaled import ScaledFormat
from paddle_moe_ops.quant.metric import DAMPING
from paddle_moe_ops.quant.rounding import rounded_rows

SHARED_SHARE = 0.2  # of an average expert's routing weight, given to tokens drawn from all: rare experts lean on them
LEAST_SHARED_TOKENS = 1024
MOST_TOKENS_A_CHANNEL = 6  # for one expert; more take time and tell little
SAMPLE_DAMPING = 0.25  # times sqrt(K / tokens), which is how far a sample's covariance strays from the true one
MOST_SHRINKAGE = 0.95
REFIT_DAMPING = 2.5  # times the covariance's own
SMOOTHING_STRENGTHS = (0, 0.5, 1)
LEAST_PEAK = 0.5  # of the median channel's: a channel that is quiet in the sample may not stay so
DOUBTED_TOKENS = 8  # the peaks of so few count half


def smoothing(activations: np.ndarray, importance: np.ndarray, matrix: np.ndarray, format: str) -> np.ndarray:
    """SmoothQuant's float32 factors [K] for activations [n, K] and a matrix [K, N], which is to be divided by them.

    Smoothing only moves error from the activations to the weights, which can cost more than it saves. So each strength
    is tried, and must lower both the total error and that of the typical token.
    """
    levels = cast(ScaledFormat, find_format(format))
    logs, exact = _balancing_logs(activations, matrix), activations @ matrix
    sizes = np.square(exact, dtype=np.float64).sum(axis=1)
    shares = np.square(importance.ravel(), dtype=np.float64)
    candidates, errors = [np.exp(strength * logs).astype(np.float32) for strength in SMOOTHING_STRENGTHS], []
    for factors in candidates:
        found = rounded_rows(activations * factors, levels) @ rounded_rows(matrix.T / factors, levels).T
        squares = np.square(found - exact, dtype=np.float64).sum(axis=1)
        errors.append([shares @ squares, shares @ (squares / np.where(sizes > 0, sizes, np.inf))])
    return candidates[np.argmin((np.array(errors) / errors[0]).max(axis=1)) if all(errors[0]) else 0]


def _balancing_logs(activations: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Of the factors that give each channel's activations and weights the same peak, up to a common factor."""
    logs = []
    for peaks in (np.abs(matrix).max(axis=1), np.abs(activations).max(axis=0)):
        typical = np.median(peaks[peaks > 0]) if peaks.any() else 1
        logs.append(np.log(np.maximum(peaks.astype(np.float64), LEAST_PEAK * float(typical))))
    halves = (logs[0] - logs[1] * len(activations) / (len(activations) + DOUBTED_TOKENS)) / 2
    return halves - np.median(halves)


class Sample:
    """Hidden states [N, H] with their routing weights and ids [N, k]."""

    def __init__(self, states: np.ndarray, weights: np.ndarray, ids: np.ndarray, experts: int) -> None:
        self.states, self.weights, self.ids = states, weights, ids
        self._squares = np.square(weights / (np.abs(weights).max() or 1), dtype=np.float64)
        count = max(LEAST_SHARED_TOKENS, states.shape[1])
        self._shared = np.sort(np.random.default_rng(0).permutation(len(states))[:count])
        self._shared_square = SHARED_SHARE * self._squares.sum() / experts / len(self._shared)

    def rows(self, expert: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens [n] that stand for an expert's inputs, and how much each one's error counts, float32 [n, 1]."""
        rows, slots = np.nonzero(self.ids == expert)
        squares = np.zeros(len(self.states))
        squares[rows] = self._squares[rows, slots]
        squares[self._shared] += self._shared_square
        squares = _thinned(squares, MOST_TOKENS_A_CHANNEL * len(self._shared))
        rows = np.flatnonzero(squares) if squares.any() else self._shared
        return rows, np.sqrt(squares[rows, None]).astype(np.float32)


def _thinned(weights: np.ndarray, count: int) -> np.ndarray:
    """At most so many are not zero, and every sum of them keeps its expectation: this is priority sampling."""
    if np.count_nonzero(weights) <= count:
        return weights
    priorities = weights / (1 - np.random.default_rng(0).random(len(weights)))
    threshold = np.partition(priorities, -count - 1)[-count - 1]
    return np.where(priorities > threshold, np.maximum(weights, threshold), 0)


def _lower_inverse(factor: np.ndarray) -> np.ndarray:
    """Of a lower triangular matrix. NumPy's own solvers would take it as a full one, and in float64."""
    if (half := len(factor) // 2) < 64:
        return np.linalg.inv(factor)
    first, second = _lower_inverse(factor[:half, :half]), _lower_inverse(factor[half:, half:])
    corner = -second @ factor[half:, :half] @ first
    return np.block([[first, np.zeros_like(corner.T)], [corner, second]])


class Covariance:
    """Of the inputs of one matrix, given as weighted rows [n, K]."""

    def __init__(self, rows: np.ndarray) -> None:
        self._scale = max(rows.max(), -rows.min()) or np.float32(1)
        self._rows = rows / self._scale
        self._matrix = self._rows.T @ self._rows
        self._damping = self._doubt() * self._matrix.diagonal().mean() if self._matrix.any() else 0.0

    def hessian(self) -> np.ndarray:
        """Drawn towards the identity, which is plain quantisation, as far as the sample is in doubt."""
        return self._damped(1)

    def refit(self, matrix: np.ndarray, exact_rows: np.ndarray) -> np.ndarray:
        """The matrix that takes our rows nearest to where `matrix` takes `exact_rows`, by ridge regression."""
        if not self._damping:
            return matrix
        drift = self._rows.T @ (exact_rows / self._scale - self._rows)
        values, largest = matrix.astype(np.float32), float(ml_dtypes.finfo(matrix.dtype).max)
        inverse = _lower_inverse(np.linalg.cholesky(self._damped(REFIT_DAMPING)))
        values += inverse.T @ (inverse @ drift) @ values
        return values.clip(-largest, largest).astype(matrix.dtype)

    def feedback_gains(self, chosen: np.ndarray) -> np.ndarray:
        """By what the encoder's feedback would multiply the squared error of these rows, had it not seen them."""
        if not self._damping:
            return np.ones(len(chosen))
        matrix, rows = self.hessian(), self._rows[chosen]
        matrix.flat[:: len(matrix) + 1] += DAMPING * matrix.diagonal().mean()
        # The weights' errors get a covariance of the matrix's inverse, times the geometric mean of its eigenvalues.
        factor = np.linalg.cholesky(matrix)
        leverages = np.square(rows @ _lower_inverse(factor).T).sum(1, dtype=np.float64)
        mean = np.exp(2 * np.log(factor.diagonal()).mean())
        energies = np.square(rows, dtype=np.float64).sum(1)
        return mean * leverages / (1 - leverages) / np.where(energies > 0, energies, 1)

    def _damped(self, times: float) -> np.ndarray:
        matrix = self._matrix.copy()
        matrix.flat[:: len(matrix) + 1] += times * self._damping
        return matrix

    def _doubt(self) -> float:
        width, energies = len(self._matrix), np.einsum("ij,ij->i", self._rows, self._rows).astype(np.float64)
        total, noise = energies.sum(), np.square(energies).sum()
        effective_tokens = total**2 / noise
        # Ledoit and Wolf's shrinkage: the share of the matrix's distance from a multiple of the identity that is noise.
        distance = np.square(self._matrix).sum(dtype=np.float64) - total**2 / width
        shrinkage = noise / max(distance, noise / MOST_SHRINKAGE)
        return float(SAMPLE_DAMPING * np.sqrt(width / effective_tokens) + shrinkage / (1 - shrinkage))
