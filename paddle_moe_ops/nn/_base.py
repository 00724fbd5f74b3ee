"""What Paddle's Layer lacks: buffers that casts leave alone, and a say in what a parent loads.

A parent layer calls none of a child's public methods when it casts or loads, so this overrides private ones.
"""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import paddle

from paddle_moe_ops._library import PADDLE_2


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

    def _before_loading(self, find: Callable[[str], Any]) -> None:
        """Called before set_state_dict compares shapes. `find` gives the incoming value of a name, or None."""

    # Reached by to, float16, bfloat16 and amp.decorate.
    def _apply(self, func: Callable[..., paddle.Tensor], *arguments: Any, **keywords: Any) -> None:
        buffers = {id(buffer) for buffer in self._buffers.values()}

        def apply(tensor: paddle.Tensor, device: Any, dtype: Any, blocking: Any) -> paddle.Tensor:
            exact = self._exact_parameters or id(tensor) in buffers
            return func(tensor, device, None if exact else dtype, blocking)

        super()._apply(apply, *arguments, **keywords)

    # Reached by set_state_dict, which would skip a tensor of another shape with only a warning.
    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        state, structured = state_being_loaded()
        if state is not None:
            self._before_loading(
                lambda name: state.get(
                    structured_name_prefix + name if structured else getattr(getattr(self, name, None), "name", "")
                )
            )
        return super()._state_dict_impl(destination, include_sublayers, structured_name_prefix, *arguments, **keywords)


def state_being_loaded() -> tuple[Mapping[str, Any] | None, bool]:
    """The arguments of the set_state_dict that is collecting tensors, if one is: it does not pass them down."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame and frame.f_code.co_name == "_state_dict_impl":
        frame = frame.f_back
    if frame and frame.f_code.co_name == "set_state_dict":
        return frame.f_locals.get("state_dict"), frame.f_locals.get("use_structured_name", True)
    return None, True


class _HiddenFromAstype(OrderedDict[str, paddle.Tensor]):
    """Layer.astype casts what named_parameters finds, and in Paddle 2 named_buffers, with no call to its layer."""

    def items(self) -> Any:
        caller = sys._getframe(1).f_back
        return [] if caller and caller.f_code.co_name == "astype" else super().items()
