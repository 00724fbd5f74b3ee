"""The state_dict entries of stacked experts. Freezing or filling one acts on the parameter that it is a part of."""

import operator
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import paddle


@dataclass(frozen=True)
class Source:
    """Where a tensor of the original state_dict lies in a stacked parameter."""

    parameter: str
    index: tuple[Any, ...] = (...,)
    interleaved: bool = False  # gate and up columns alternate in the original

    @property
    def whole(self) -> bool:
        return self.index == (...,) and not self.interleaved

    def read(self, stacked: paddle.Tensor) -> tuple[paddle.Tensor, bool]:
        """A view (True), or else a copy on the host: the device may not hold two sets of experts."""
        part = stacked.detach()[self.index]
        if self.interleaved:
            return paddle.stack(part.chunk(2, -1), -1).flatten(-2).cpu(), False
        if not part.is_contiguous():  # safetensors would ignore the strides
            return part.contiguous().cpu(), False
        return part, True

    def write(self, stacked: paddle.Tensor, original: paddle.Tensor) -> None:
        with paddle.no_grad():
            original = original.detach().to(stacked.place)
            stacked[self.index] = halves(original) if self.interleaved else original


def halves(interleaved: paddle.Tensor) -> paddle.Tensor:
    return paddle.concat([interleaved[..., ::2], interleaved[..., 1::2]], -1)


class Parts:
    """The original tensors that one stacked parameter holds, by key."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self.sources = dict(sources)
        self.requested: dict[str, bool] = {}  # the stop_gradient of parts that differ from the parameter
        self.lent: dict[int, weakref.ref[Entry]] = {}

    def set_stop_gradient(self, stacked: paddle.Tensor, key: str, value: bool) -> None:
        """Parts are frozen one at a time, so the parameter follows when all agree."""
        self.requested[key] = value
        if value == stacked.stop_gradient:
            del self.requested[key]
        elif len(self.requested) == len(self.sources):
            stacked.stop_gradient = value
            self.requested.clear()

    def write_back(self) -> None:
        for reference in list(self.lent.values()):
            if (entry := reference()) is not None:
                entry.write_back()


class Entry(paddle.Tensor):
    """Loaders fill a tensor in place, or swap its memory for their own. Either is written back to the parameter."""

    def __init__(self, stacked: paddle.Tensor, parts: Parts, key: str) -> None:
        part, self.is_view = parts.sources[key].read(stacked)
        # Checkpoints file an optimiser's state under the key of the tensor that has its parameter's name.
        name = stacked.name if key == next(iter(parts.sources)) else f"{stacked.name}.{key}"
        super().__init__(value=part, place=part.place, name=name)
        self.stacked, self.parts, self.key = stacked, parts, key
        self.form, self.written = (part.shape, part.dtype), self._contents()
        parts.lent[id(self)] = weakref.ref(self)

    @property
    def stop_gradient(self) -> bool:
        return self.parts.requested.get(self.key, bool(self.stacked.stop_gradient))

    @stop_gradient.setter
    def stop_gradient(self, value: bool) -> None:
        self.parts.set_stop_gradient(self.stacked, self.key, bool(value))

    @property
    def trainable(self) -> bool:
        return not self.stop_gradient

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self.stop_gradient = not value

    # These two leave inplace_version as it was.
    def set_value(self, value: Any) -> None:
        super().set_value(value)
        self._write()

    def copy_(self, *arguments: Any, **keywords: Any) -> "Entry":
        super().copy_(*arguments, **keywords)
        self._write()
        return self

    def write_back(self) -> None:
        if self._contents() != self.written and self.data_ptr() and (self.shape, self.dtype) == self.form:
            self._write()

    def _write(self) -> None:
        self.is_view = self.is_view and self.data_ptr() == self.written[0]
        if not self.is_view:
            self.parts.sources[self.key].write(self.stacked, self)
        self.written = self._contents()

    def _contents(self) -> tuple[int | None, int]:
        """Changes when a write is due. A view needs none, and its version counts the optimiser's steps."""
        return self.data_ptr(), 0 if self.is_view else self.inplace_version

    def __del__(self) -> None:
        del self.parts.lent[id(self)]
        self.write_back()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickled as a plain tensor: paddle.save knows tensors by their exact class."""
        return operator.getitem, ([self.detach()], 0)
