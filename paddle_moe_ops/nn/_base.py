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
    """A layer whose own buffers follow it from device to device but never change their dtype."""

    def __init__(self, dtype: str) -> None:
        super().__init__(dtype=dtype)
        if PADDLE_2:
            self._buffers = _BuffersHiddenFromAstype()

    def _set_buffer(self, name: str, tensor: paddle.Tensor) -> None:
        if hasattr(self, name):
            delattr(self, name)
        self.register_buffer(name, tensor)

    def _before_loading(self, find: Callable[[str], Any]) -> None:
        """Called before set_state_dict compares shapes. `find` gives the incoming value of a name, or None."""

    # Reached by to, float16, bfloat16 and amp.decorate.
    def _apply(self, func: Callable[..., paddle.Tensor], *arguments: Any, **keywords: Any) -> None:
        exact = {id(buffer) for buffer in self._buffers.values()}

        def apply(tensor: paddle.Tensor, device: Any, dtype: Any, blocking: Any) -> paddle.Tensor:
            return func(tensor, device, None if id(tensor) in exact else dtype, blocking)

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


class _BuffersHiddenFromAstype(OrderedDict[str, paddle.Tensor]):
    """Paddle 2's Layer.astype casts in place whatever named_buffers finds, with no call to the buffer's layer."""

    def items(self) -> Any:
        frame = sys._getframe(1)
        casting = frame.f_code.co_name == "named_buffers" and frame.f_back and frame.f_back.f_code.co_name == "astype"
        return [] if casting else super().items()
