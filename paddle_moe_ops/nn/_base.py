"""What Paddle's Layer lacks: tensors that casts leave alone, a say in what a parent loads, and a way to trace again.

A parent layer calls none of a child's public methods when it casts or loads, so this overrides private ones.
"""

import gc
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import paddle
from paddle.jit.dy2static.program_translator import ProgramCache

from paddle_moe_ops._paddle.version import PADDLE_2


class ExactBufferLayer(paddle.nn.Layer):
    """A layer whose own buffers follow it from device to device but never change their dtype.

    With `exact_parameters`, the same goes for its own parameters.
    """

    def __init__(self, dtype: str, exact_parameters: bool = False) -> None:
        super().__init__(dtype=dtype)
        self._exact_parameters = exact_parameters
        if PADDLE_2:
            self._buffers = _HiddenFromAstype()
        if exact_parameters:
            self._parameters = _HiddenFromAstype()

    @property
    def _dtype(self) -> Any:
        """That of the last cast."""
        return self._cast_to

    @_dtype.setter
    def _dtype(self, dtype: Any) -> None:
        if dtype is not None:  # which Paddle stores when a layer only moves
            self._cast_to = dtype

    def _set_buffer(self, name: str, tensor: paddle.Tensor) -> None:
        if hasattr(self, name):
            delattr(self, name)
        self.register_buffer(name, tensor)

    # Reached by to, float16, bfloat16 and amp.decorate.
    def _apply(self, func: Callable[..., paddle.Tensor], *arguments: Any, **keywords: Any) -> None:
        buffers = {id(buffer) for buffer in self._buffers.values()}

        def apply(tensor: paddle.Tensor, device: Any, dtype: Any, blocking: Any) -> paddle.Tensor:
            exact = self._exact_parameters or id(tensor) in buffers
            return func(tensor, device, None if exact else dtype, blocking)

        super()._apply(apply, *arguments, **keywords)


class Load(NamedTuple):
    """What a loader was asked to do."""

    model: paddle.nn.Layer
    state: Mapping[str, Any]
    by_key: bool = True  # else by the tensors' own names
    skips_other_shapes: bool = False


def load_in_progress() -> Load | None:
    """For `_state_dict_impl`, since the loader that is collecting tensors does not pass its arguments down."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name == "_state_dict_impl":
        frame = frame.f_back
    if frame and frame.f_code.co_name == "set_state_dict" and "state_dict" in frame.f_locals:
        found = frame.f_locals
        return Load(found["self"], found["state_dict"], found.get("use_structured_name", True))
    while frame and frame.f_code.co_name == "state_dict":
        frame = frame.f_back
    if frame and frame.f_code is paddle.Model.load.__code__:
        found = frame.f_locals
        return Load(found["self"].network, found["param_state"], skips_other_shapes=found["skip_mismatch"])
    return None


def drop_graphs_holding(tensor: paddle.Tensor) -> None:
    """Make to_static trace again every function that reads this tensor. Paddle keeps no list of those functions."""
    for cache in [found for found in gc.get_objects() if type(found) is ProgramCache]:
        held = paddle.utils.flatten([program.parameters for program in cache.concrete_programs()])
        if any(parameter is tensor for parameter in held):
            cache.clear()


class _HiddenFromAstype(OrderedDict[str, paddle.Tensor]):
    """Layer.astype casts what named_parameters finds, and in Paddle 2 named_buffers, with no call to its layer."""

    def items(self) -> Any:
        caller = sys._getframe(1).f_back
        return [] if caller and caller.f_code.co_name == "astype" else super().items()
