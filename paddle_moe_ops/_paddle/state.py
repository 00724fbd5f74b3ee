"""Gives a layer a say in how it is saved and loaded. A parent never calls a child's state_dict or set_state_dict."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import paddle


class Load(NamedTuple):
    """What a loader was asked to do."""

    model: paddle.nn.Layer
    state: Mapping[str, Any]
    by_key: bool = True  # else by the tensors' own names
    skips_other_shapes: bool = False


class StandIn(NamedTuple):
    """As much of a tensor as Paddle's loaders use."""

    name: str
    shape: list[int]
    write: Callable[[], None]

    def set_value(self, _: Any) -> None:
        self.write()


class ChecksLoads(paddle.nn.Layer):
    """Loads all or nothing, where Paddle would skip a tensor of another shape with only a warning.

    Paddle first collects a model's tensors and then sets them one by one. So this layer checks what it is given while
    it is collected, and hands over a stand-in for each tensor. No layer has changed before every layer has agreed.
    """

    def _stand_ins(self, load: Load, prefix: str, tensors: Mapping[str, Any]) -> Mapping[str, StandIn | None]:
        """By their keys among the collected `tensors`. None takes a tensor out of those."""
        raise NotImplementedError

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        tensors = super()._state_dict_impl(
            destination, include_sublayers, structured_name_prefix, *arguments, **keywords
        )
        if (load := _load_in_progress()) and paddle.in_dynamic_mode():
            for key, stand_in in self._stand_ins(load, structured_name_prefix, tensors).items():
                if stand_in:
                    tensors[key] = stand_in
                else:
                    for collected in (tensors, destination or {}):  # which are two in Paddle 2
                        collected.pop(key, None)
        return tensors


def _load_in_progress() -> Load | None:
    """The loader that is collecting tensors does not pass its arguments down."""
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


class SavesEntries(paddle.nn.Layer):
    """Its state_dict holds other tensors than its parameters, under other keys."""

    def _write_back(self) -> None:
        """Take in what was done to the entries that were given out."""
        raise NotImplementedError

    def _entries(self) -> Mapping[str, paddle.Tensor]:
        raise NotImplementedError

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        keep_vars: bool = True,
    ) -> Any:
        self._write_back()
        if include_non_persistable_buffer:  # to_static, which needs the parameters themselves
            return super()._state_dict_impl(destination, include_sublayers, structured_name_prefix, True, use_hook)
        destination = OrderedDict() if destination is None else destination
        for key, tensor in self._entries().items():
            destination[structured_name_prefix + key] = tensor if keep_vars else tensor.detach()
        return destination
