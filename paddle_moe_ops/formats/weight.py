"""QuantizedWeight: stacked expert matrices in the order that the kernels read."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops._paddle.tracing import eager_under_sot
from paddle_moe_ops.formats.arrays import FLOAT_TYPES, Packed
from paddle_moe_ops.formats.base import Format
from paddle_moe_ops.formats.layout import Layout
from paddle_moe_ops.formats.registry import find_format


class QuantizedWeight:
    """A quantised [E, K, N] weight for `fused_moe`. Make one with `quantize` or `from_packed`.

    The constructor wraps the `data` of an earlier weight. It does not read it, so it also takes static-graph values.

    Attributes:
        format: the format's name.
        shape: [E, K, N], as before quantisation.
        k_order, group_size: as in `quantize`. They are read from the data, so they wait for a GPU.
        data: the one uint8 tensor that holds everything, in the stored layout.
        nbytes: its size.
    """

    @eager_under_sot  # the tracer cannot follow the table's dataclass
    def __init__(self, format: str, shape: Sequence[int], data: paddle.Tensor) -> None:
        self._format = find_format(format)
        self._format.check_shape(shape, "the weight")
        self._shape = [int(size) for size in shape]
        layouts = self._format.layouts(self._shape[1], self._shape[2])
        shapes = [[self._shape[0], layout.expert_bytes] for layout in layouts]
        if list(data.shape) not in shapes:
            wanted = " or ".join(map(str, shapes))
            raise ValueError(f"data has shape {list(data.shape)} but must be {wanted} for {self!r}")
        self._layout = layouts[shapes.index(list(data.shape))]
        if dtype_name(data) != "uint8":
            raise TypeError(f"data is {data.dtype} but must be uint8")
        self.data = data

    @classmethod
    def from_packed(
        cls, format: str, *, k_order: str | None = None, **tensors: paddle.Tensor | np.ndarray
    ) -> "QuantizedWeight":
        """Load a format's public arrays, each with a leading expert axis. wint2 must state its `k_order`.

        The result is on the device of `qweight`, or of another tensor given, or else on the current device.
        """
        found = find_format(format)
        k_order = found.check_k_order(k_order)
        for name, value in tensors.items():
            host.require_array(value, name)
        shape, arrays = found.check_packed({name: host.as_array(value) for name, value in tensors.items()})
        place = host.place_of(tensors["qweight"], *tensors.values())
        return assemble(found, shape, k_order, place, lambda expert: {name: arrays[name][expert] for name in arrays})

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def shape(self) -> list[int]:
        """[E, K, N], that of the weight before quantisation."""
        return list(self._shape)

    @property
    def nbytes(self) -> int:
        return self._shape[0] * self._layout.expert_bytes

    @property
    def k_order(self) -> str:
        """Read from the data, so it waits for a GPU."""
        return self._layout.read_header(host.expert_array(self.data, 0)).k_order

    @property
    def group_size(self) -> int | None:
        """The rows that share a scale, or None if a whole column does. Read from the data, so it waits for a GPU."""
        return self._format.group_size(self._layout.read_header(host.expert_array(self.data, 0)))

    @property
    def op_attribute(self) -> list[int]:
        """What an op must know about `data` before reading it: format, layout, K and N."""
        return list(self._layout.op_attribute)

    def check_headers(self, name: str = "the weight") -> None:
        """Raise ValueError unless every expert's bytes are of this format and shape, and agree. It waits for a GPU."""
        kinds = set()
        for expert in range(self._shape[0]):
            try:
                header = self._layout.read_header(host.expert_array(self.data, expert))
            except ValueError as error:
                raise ValueError(f"expert {expert} of {name} is damaged: its {error}") from None
            kinds.add((header.k_order, header.group_size, header.zero_points))
            if len(kinds) > 1:
                raise ValueError(
                    f"expert {expert} of {name} must have the k_order and group_size of expert 0, and zero points "
                    "only if that has them"
                )

    def to(self, device: host.Place) -> "QuantizedWeight":
        """The same weight on `device`: a place, or a name such as "cpu" or "gpu:1"."""
        return QuantizedWeight(self.format, self._shape, host.moved(self.data, device))

    def to_packed(self) -> dict[str, Any]:
        """The keywords with which `from_packed` makes this weight again; the tensors are on this weight's device."""
        outputs: dict[str, tuple[paddle.Tensor, np.ndarray]] = {}
        for expert in range(self._shape[0]):
            for name, array in self.packed_expert(expert).items():
                if name not in outputs:
                    outputs[name] = host.zeros([self._shape[0], *array.shape], array.dtype)
                outputs[name][1][expert] = array
        packed = {name: host.moved(tensor, self.data.place) for name, (tensor, _) in outputs.items()}
        return packed | ({"k_order": self.k_order} if self._format.needs_k_order else {})

    def dequantize(self, dtype: object = "float32") -> paddle.Tensor:
        """The [E, K, N] values: computed in float32, then rounded once to `dtype`."""
        try:
            element = host.numpy_type(dtype)
        except TypeError:
            element = np.dtype(object)
        if element not in (*FLOAT_TYPES, np.float64):
            raise TypeError(f"dtype is {dtype!r} but must be float32, float16, bfloat16 or float64")
        tensor, values = host.zeros(self._shape, element)
        for expert in range(self._shape[0]):
            values[expert] = self.dequantize_expert(expert)
        return host.moved(tensor, self.data.place)

    def packed_expert(self, expert: int) -> Packed:
        """One expert's public arrays, in NumPy. Some may be views of `data`."""
        return self._format.read(self._layout, host.expert_array(self.data, expert))

    def dequantize_expert(self, expert: int) -> np.ndarray:
        """One expert's float32 [K, N] values, in NumPy."""
        return self._format.dequantize(self._layout, host.expert_array(self.data, expert))

    def __getstate__(self) -> dict[str, Any]:
        """Plain values: paddle.load does not rebuild a tensor that lies inside an object."""
        return {"format": self.format, "shape": self._shape, "data": host.as_array(self.data)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_format" in state:  # 0.1.0 pickled its attributes, and paddle.save made a tensor its name and array
            data = state["data"][1] if isinstance(state["data"], tuple) else host.as_array(state["data"])
            state = {"format": state["_format"].name, "shape": state["_shape"], "data": data}
        QuantizedWeight.__init__(self, state["format"], state["shape"], host.as_tensor(state["data"], host.place_of()))
        self.check_headers()

    # Unlike a weight that is loaded, a copy stays on its device.
    def __copy__(self) -> "QuantizedWeight":
        return QuantizedWeight(self.format, self._shape, self.data)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        return QuantizedWeight(self.format, self._shape, copy.deepcopy(self.data, memo))

    def __repr__(self) -> str:
        return f"QuantizedWeight(format={self.format!r}, shape={self._shape})"


def assemble(
    format: Format, shape: Sequence[int], k_order: str, place: host.Place, packed_expert: Callable[[int], Packed]
) -> QuantizedWeight:
    """Build a weight from the public arrays of one expert at a time."""
    first = packed_expert(0)
    layout = Layout(format.form_for(first), shape[1], shape[2])
    data, stored = host.zeros([shape[0], layout.expert_bytes], np.dtype(np.uint8))
    for expert in range(shape[0]):
        packed = packed_expert(expert) if expert else first
        if _kinds(packed) != _kinds(first):
            raise ValueError(f"expert {expert} is made of {_kinds(packed)} but expert 0 of {_kinds(first)}")
        format.write(layout, stored[expert], packed, k_order, expert)
    return QuantizedWeight(format.name, shape, host.moved(data, place))


def _kinds(packed: Packed) -> str:
    return ", ".join(f"{name} {array.dtype} {list(array.shape)}" for name, array in sorted(packed.items()))
