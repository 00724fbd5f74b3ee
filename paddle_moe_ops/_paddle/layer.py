"""What Paddle's Layer lacks: tensors that casts and broadcasts leave alone, and a way to trace again.

A parent layer calls none of a child's public methods for these, so this overrides private ones.
"""

import gc
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import ProgramCache

from paddle_moe_ops._paddle.tracing import traced_whole
from paddle_moe_ops._paddle.version import PADDLE_2


class ExactBufferLayer(paddle.nn.Layer):
    """A layer whose own buffers follow it from device to device but never change their dtype.

    With `exact_parameters`, the same goes for its own parameters.
    """

    _rank_buffers: tuple[str, ...] = ()  # the names of those that differ from rank to rank
    _traced = False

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

    def _set_buffer(self, name: str, tensor: paddle.Tensor | None, persistable: bool = True) -> None:
        """Whatever had this name before. None leaves a plain attribute."""
        self._drop_graphs()
        if hasattr(self, name):
            delattr(self, name)
        if tensor is None:
            setattr(self, name, None)
        else:
            self.register_buffer(name, tensor, persistable)

    @traced_whole
    def _note_tracing(self) -> None:
        if not paddle.in_dynamic_mode():
            self._traced = True

    def _drop_graphs(self) -> None:
        """Make to_static trace again each function that reads this layer, or it would run the tensors that it saw."""
        if not self._traced:
            return
        own = {id(tensor) for tensor in (*self.parameters(), *self.buffers())}
        for cache in [found for found in gc.get_objects() if type(found) is ProgramCache]:  # Paddle keeps no list
            held = paddle.utils.flatten([program.parameters for program in cache.concrete_programs()])
            if own & {*map(id, held)}:
                cache.clear()
        self._traced = False

    # Reached by to, float16, bfloat16 and amp.decorate.
    def _apply(self, func: Callable[..., paddle.Tensor], *arguments: Any, **keywords: Any) -> None:
        buffers = {id(buffer) for buffer in self._buffers.values()}

        def apply(tensor: paddle.Tensor, device: Any, dtype: Any, blocking: Any) -> paddle.Tensor:
            exact = self._exact_parameters or id(tensor) in buffers
            return func(tensor, device, None if exact else dtype, blocking)

        super()._apply(apply, *arguments, **keywords)

    # What DataParallel broadcasts. Buffers cannot be marked like parameters: Paddle 2's take no attributes.
    def _obtain_parameters_buffers(
        self, destination: Any = None, include_sublayers: bool = True, structured_name_prefix: str = ""
    ) -> Any:
        tensors = super()._obtain_parameters_buffers(None, include_sublayers, structured_name_prefix)
        for name in self._buffers.keys() & self._rank_buffers:
            tensors.pop(structured_name_prefix + name, None)
        destination = {} if destination is None else destination
        destination.update(tensors)
        return destination


class Unallocated(paddle.nn.initializer.Initializer):
    """Leaves a parameter with a shape and a dtype but no memory."""

    def forward(self, *arguments: Any, **keywords: Any) -> None:
        pass


class _HiddenFromAstype(OrderedDict[str, paddle.Tensor]):
    """Layer.astype casts what named_parameters finds, and in Paddle 2 named_buffers, with no call to its layer."""

    def items(self) -> Any:
        caller = sys._getframe(1).f_back
        return [] if caller and caller.f_code.co_name == "astype" else super().items()
