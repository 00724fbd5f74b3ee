"""Format: all that the rest of the package asks of a format, and what a format's module must supply."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from paddle_moe_ops.formats.arrays import Packed, as_floats, side_by_side
from paddle_moe_ops.formats.layout import Header, Layout
from paddle_moe_ops.formats.table import GROUP_ROWS, StoredFormat

Shapes = dict[str, tuple[int, ...]]
# The fields of a row that only some formats read.
FEATURES = ("zero_point_bits", "record_scale_bits", "rotation", "window_bits", "multiplier")


class Format:
    """A format's module names a subclass as its FORMAT. Packed arrays are one expert's, unless a method says not."""

    encoder: str  # the module of paddle_moe_ops.quant whose `encode` makes the packed arrays
    qweight_type: str
    column_names: tuple[str, ...]  # the packed arrays that the row's column floats hold, the scale first
    group_sizes: tuple[int | None, ...]  # what quantize takes
    optional_names: tuple[str, ...] = ()  # packed arrays that a weight may have too
    qweight_column_axis = -1
    k_orders: tuple[str, ...] = ("natural",)
    shrinks = True  # its nearest codes are too small on average, which the scale of a whole column can make up for
    encodes_on_gpu = False  # by the op pmo_quantize_on_gpu, which takes no metric
    features: tuple[str, ...] = ()  # those of FEATURES that it honours

    def __init__(self, forms: Sequence[StoredFormat]) -> None:
        """`forms` are the table's rows of one name."""
        self.forms, self.name, self.id = forms, forms[0].name, forms[0].id
        self.quantizes_activations, self.min_arch = bool(forms[0].operand), forms[0].min_arch
        self.needs_k_order = self.has_code_map = len(self.k_orders) > 1  # the second is its released name
        for form, feature in itertools.product(forms, FEATURES):
            if feature not in self.features and getattr(form, feature) != getattr(StoredFormat, feature):
                raise ValueError(f"{form.key} sets {feature}, which the module {form.decoder} would ignore")
        if len({layout.expert_bytes for layout in self.layouts(GROUP_ROWS, 1)}) < len(forms):
            raise ValueError(f"the rows of {self.name} must differ in size: a graph has nothing else to tell them by")

    @property
    def qweight_rows(self) -> int:
        """The elements of qweight that hold one column's group."""
        return (32 * self.forms[0].words + self.forms[0].spare_bits) // (8 * np.dtype(self.qweight_type).itemsize)

    def check_shape(self, shape: Sequence[int], name: str) -> None:
        if len(shape) != 3 or min(shape) < 1:
            raise ValueError(f"{name} has shape {list(shape)} but must be [E, K, N], none of them 0")
        if shape[1] % GROUP_ROWS:
            raise ValueError(f"{name} has shape {list(shape)} but {self.name} needs K to be a multiple of {GROUP_ROWS}")

    def check_k_order(self, k_order: str | None) -> str:
        if k_order is None and self.needs_k_order:
            raise ValueError(
                f"{self.name} needs {' or '.join(f'k_order={order!r}' for order in self.k_orders)}: the arrays do not "
                "show which they were made with, and the wrong one gives wrong weights"
            )
        if k_order not in (None, *self.k_orders):
            allowed = " or ".join(map(repr, self.k_orders))
            raise ValueError(f"k_order is {k_order!r} but must be {allowed} for {self.name}")
        return k_order or self.k_orders[0]

    def check_group_size(self, group_size: int | None) -> None:
        if group_size not in self.group_sizes:
            allowed = " or ".join(map(str, reversed(self.group_sizes)))
            raise ValueError(f"group_size is {group_size!r} but must be {allowed} for {self.name}")

    # The public arrays. These and the shards suit a qweight of [groups * qweight_rows, N], with other arrays of [N].

    def packed_shapes(self, shape: Sequence[int], group_size: int | None = None) -> Shapes:
        """Those of all the experts of an [E, K, N] weight."""
        experts, rows, columns = shape
        shapes: Shapes = {"qweight": (experts, rows // GROUP_ROWS * self.qweight_rows, columns)}
        return shapes | dict.fromkeys(self.column_names, (experts, columns))

    def accepted_shapes(self, rows: int, columns: int) -> dict[str, list[tuple[int, ...]]]:
        """The shapes under which a checkpoint may hold each of one expert's arrays."""
        return {name: [shape[1:]] for name, shape in self.packed_shapes((1, rows, columns)).items()}

    def typed(self, name: str, array: np.ndarray) -> np.ndarray:
        """One of the arrays, viewed as its documented type. Packed bits may come with either sign."""
        if name in self.column_names[:1]:
            return as_floats(array, name)
        if name in self.column_names:
            return self._viewed(name, array, "float32")
        size = 8 * np.dtype(self.qweight_type).itemsize
        return self._viewed(name, array, self.qweight_type, f"int{size}", f"uint{size}")

    def _viewed(self, name: str, array: np.ndarray, *allowed: str) -> np.ndarray:
        """As the first of the types that it may have."""
        if array.dtype.name not in allowed or not array.dtype.isnative:
            raise TypeError(
                f"{name} is {array.dtype} but must be {' or '.join(dict.fromkeys(allowed))} for {self.name}"
            )
        return array.view(allowed[0])

    def weight_shape(self, arrays: Packed) -> tuple[tuple[int, int, int], Packed]:
        """The [E, K, N] that all the experts' arrays agree on, and those arrays in their documented shapes."""
        found = arrays["qweight"].shape
        if len(found) != 3 or min(found) < 1 or found[1] % self.qweight_rows:
            wanted = f"[E, {self.qweight_rows} * K/{GROUP_ROWS}, N]"
            raise ValueError(f"qweight has shape {list(found)} but must be {wanted} for {self.name}, none of them 0")
        return self._agreed((found[0], found[1] // self.qweight_rows * GROUP_ROWS, found[2]), arrays)

    def _agreed(self, shape: tuple[int, int, int], arrays: Packed) -> tuple[tuple[int, int, int], Packed]:
        """`shape` is qweight's."""
        for name, expected in self.packed_shapes(shape).items():
            if arrays[name].shape != expected:
                raise ValueError(
                    f"{name} has shape {list(arrays[name].shape)} but must be {list(expected)}, "
                    f"as qweight holds a {self.name} weight of shape {list(shape)}"
                )
        return shape, arrays

    def check_packed(self, arrays: Packed) -> tuple[tuple[int, int, int], Packed]:
        """`weight_shape` for what a user gives."""
        names = list(self.packed_shapes((0, 0, 0)))
        if set(arrays) - set(self.optional_names) != set(names):
            wanted = ", ".join([*names, *(f"perhaps {name}" for name in self.optional_names)])
            raise TypeError(f"{self.name} is made of {wanted}, but got {', '.join(arrays) or 'no tensor'}")
        return self.weight_shape({name: self.typed(name, array) for name, array in arrays.items()})

    # The stored bytes

    def layouts(self, rows: int, columns: int) -> list[Layout]:
        return [Layout(form, rows, columns) for form in self.forms]

    def form_for(self, packed: Packed) -> StoredFormat:
        """The row that stores these arrays. A format with several must override this."""
        (form,) = self.forms
        return form

    @abstractmethod
    def write(self, layout: Layout, stored: np.ndarray, packed: Packed, k_order: str, expert: int) -> None:
        """Check the values, and fill `stored`, which is zeros. `expert` is for the messages."""

    @abstractmethod
    def read(self, layout: Layout, stored: np.ndarray) -> Packed:
        """The inverse of `write`."""

    @abstractmethod
    def dequantize(self, layout: Layout, stored: np.ndarray) -> np.ndarray:
        """float32 [K, N]."""

    def group_size(self, header: Header) -> int | None:
        return header.group_size or None

    # Shards

    def cut(self, packed: Packed, rows: range, columns: Sequence[range]) -> dict[str, np.ndarray]:
        """The arrays of some whole groups of rows, and of runs of columns put side by side."""
        groups = packed["qweight"].reshape(-1, self.qweight_rows, packed["qweight"].shape[1])
        kept = groups[self._in_units(rows, GROUP_ROWS, "rows")].reshape(-1, groups.shape[2])
        return {name: side_by_side(array, columns) for name, array in {**packed, "qweight": kept}.items()}

    def join_columns(self, pieces: Sequence[Packed]) -> dict[str, np.ndarray]:
        return {name: self._stack_columns(name, pieces) for name in self._common_names(pieces)}

    def join_rows(self, pieces: Sequence[Packed]) -> dict[str, np.ndarray]:
        joined = {}
        for name in self._common_names(pieces):
            first = pieces[0][name]
            if first.ndim == 1 and any(piece[name].tobytes() != first.tobytes() for piece in pieces):
                raise ValueError(
                    f"pieces of a {self.name} weight differ in {name}, so they were not cut from one weight"
                )
            joined[name] = first if first.ndim == 1 else self._stack_rows(name, pieces)
        return joined

    def _common_names(self, pieces: Sequence[Packed]) -> list[str]:
        if odd := {name for piece in pieces for name in piece.keys() ^ pieces[0].keys()}:
            raise ValueError(f"some pieces of a {self.name} weight have a {min(odd)} and some have none")
        return list(pieces[0])

    def _stack_columns(self, name: str, pieces: Sequence[Packed]) -> np.ndarray:
        return np.concatenate([piece[name] for piece in pieces], self.qweight_column_axis if name == "qweight" else -1)

    def _stack_rows(self, name: str, pieces: Sequence[Packed]) -> np.ndarray:
        return np.concatenate([piece[name] for piece in pieces])

    def _in_units(self, run: range, unit: int, name: str) -> slice:
        if run.start % unit or run.stop % unit:
            raise ValueError(f"{name} is {run} but {self.name} can be cut only at multiples of {unit}")
        return slice(run.start // unit, run.stop // unit)
