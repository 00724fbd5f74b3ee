"""The activations, a row each. kernels/activations has their device functions, under the same names.

The build loads this file by itself and renders it into C++ and Triton, so it imports nothing of ours or Paddle's.
"""

import numbers
import struct
from dataclasses import dataclass, field

MAX_PARAMETERS = 2


@dataclass(frozen=True)
class ActivationKind:
    id: int  # stored in graphs: never reuse one
    name: str
    defaults: dict[str, float] = field(default_factory=dict)  # of its parameters, in the device functions' order
    needs_gate: bool = False


KINDS = {
    kind.name: kind
    for kind in (
        ActivationKind(0, "silu"),
        ActivationKind(1, "gelu"),
        ActivationKind(2, "gelu_tanh"),
        ActivationKind(3, "relu"),
        ActivationKind(4, "swiglu_clamped", {"limit": 7.0, "alpha": 1.702}, needs_gate=True),
        ActivationKind(5, "relu2"),
    )
}


def find_kind(name: object) -> ActivationKind:
    if not isinstance(name, str) or name not in KINDS:
        raise ValueError(f"activation is {name!r} but must be one of {', '.join(KINDS)}")
    return KINDS[name]


@dataclass(init=False)
class Activation:
    """An activation with parameters other than its defaults, such as `Activation("swiglu_clamped", limit=10)`."""

    name: str
    parameters: dict[str, float]
    bits: list[int] = field(repr=False)  # of each as a float32, since the ops' spare attribute holds integers

    def __init__(self, name: str, **parameters: float) -> None:
        defaults = find_kind(name).defaults
        for key, value in parameters.items():
            if key not in defaults:
                raise TypeError(f"{name} has no parameter {key}; it has {' and '.join(defaults) or 'none'}")
            if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 1e-37 < float(value) < 1e38:
                raise ValueError(f"{key} is {value!r} but must be a positive number that float32 can hold")
        self.name, self.parameters = name, defaults | {key: float(value) for key, value in parameters.items()}
        self.bits = [struct.unpack("i", struct.pack("f", value))[0] for value in self.parameters.values()]

    def __hash__(self) -> int:
        """So that it can stand wherever a name can."""
        return hash((self.name, *self.bits))


def name_and_bits(activation: str | Activation) -> tuple[str, list[int]]:
    return (activation.name, activation.bits) if isinstance(activation, Activation) else (activation, [])
