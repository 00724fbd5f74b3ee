"""The activations. Each gives its value and its derivatives by the gate and by `up`, which is 1 with no gate."""

import math
from typing import Any

import numpy as np

from paddle_moe_ops.reference.route import sigmoid

Result = tuple[np.ndarray, np.ndarray, np.ndarray]
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _times_sigmoid(gate: np.ndarray, up: np.ndarray, linear: float, cubic: float = 0) -> Result:
    inner = linear * gate + (cubic * gate**3 if cubic else 0)
    slope = sigmoid(inner) * (1 + gate * sigmoid(-inner) * (linear + 3 * cubic * gate**2))
    return gate * sigmoid(inner) * up, slope * up, gate * sigmoid(inner)


def silu(gate: np.ndarray, up: np.ndarray) -> Result:
    return _times_sigmoid(gate, up, 1)


def gelu(gate: np.ndarray, up: np.ndarray) -> Result:
    share, density = _erfc(-gate / math.sqrt(2)) / 2, np.exp(-gate * gate / 2) / math.sqrt(2 * math.pi)
    return gate * share * up, (share + gate * density) * up, gate * share


def gelu_tanh(gate: np.ndarray, up: np.ndarray) -> Result:
    root = 2 * math.sqrt(2 / math.pi)
    return _times_sigmoid(gate, up, root, root * 0.044715)


def relu(gate: np.ndarray, up: np.ndarray) -> Result:
    return np.maximum(gate, 0) * up, (gate > 0) * up, np.maximum(gate, 0)


def relu2(gate: np.ndarray, up: np.ndarray) -> Result:
    positive = np.maximum(gate, 0)
    return positive**2 * up, 2 * positive * up, positive**2


def swiglu_clamped(gate: np.ndarray, up: np.ndarray, limit: float = 7, alpha: float = 1.702) -> Result:
    value, gate_slope, up_slope = _times_sigmoid(np.minimum(gate, limit), np.clip(up, -limit, limit) + 1, alpha)
    return value, gate_slope * (gate <= limit), up_slope * (np.abs(up) <= limit)


def _evaluate(u: np.ndarray, activation: Any, gated: bool) -> Result:
    function = globals()[getattr(activation, "name", activation)]
    gate, up = np.split(u, 2, axis=-1) if gated else (u, np.ones_like(u))
    return function(gate, up, **getattr(activation, "parameters", {}))


def activate(u: np.ndarray, activation: Any, gated: bool) -> np.ndarray:
    """`activation` is a name, or has a `name` and `parameters`."""
    return _evaluate(u, activation, gated)[0]


def activate_grad(u: np.ndarray, upstream: np.ndarray, activation: Any, gated: bool) -> np.ndarray:
    _, gate_slope, up_slope = _evaluate(u, activation, gated)
    return np.concatenate([upstream * gate_slope, upstream * up_slope], axis=-1) if gated else upstream * gate_slope
