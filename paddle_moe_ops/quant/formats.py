"""The public formats: the arrays that each one is made of, and their types and shapes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

GROUP_ROWS = 64
K_ORDERS = ("natural", "permuted")
# In the order of DType in kernels/common/dtype.h.
FLOAT_TYPES = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


@dataclass(frozen=True)
class Format:
    name: str
    id: int  # Format in kernels/common/quantized_layout.h
    qweight_type: str
    qweight_rows: int  # for each group
    has_code_map: bool = False  # bytes become codes through code_scale and code_zp, and L is in local_scale
    group_sizes: tuple[int | None, ...] = (None, GROUP_ROWS)  # what quantize takes

    @property
    def column_names(self) -> tuple[str, ...]:
        """The [E, N] arrays, in their stored order."""
        return ("super_scale", "code_scale", "code_zp") if self.has_code_map else ("super_scale",)

    def packed_shapes(self, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        experts, rows, columns = shape
        groups = rows // GROUP_ROWS
        shapes: dict[str, tuple[int, ...]] = {"qweight": (experts, groups * self.qweight_rows, columns)}
        if self.has_code_map:
            shapes["local_scale"] = (experts, (groups + 1) // 2, columns)
        return shapes | dict.fromkeys(self.column_names, (experts, columns))

    def check_shape(self, shape: Sequence[int], name: str) -> None:
        if len(shape) != 3 or min(shape) < 1:
            raise ValueError(f"{name} has shape {list(shape)} but must be [E, K, N], none of them 0")
        if shape[1] % GROUP_ROWS:
            raise ValueError(f"{name} has shape {list(shape)} but {self.name} needs K to be a multiple of {GROUP_ROWS}")

    def check_k_order(self, k_order: str | None) -> str:
        if k_order is None and self.has_code_map:
            raise ValueError(
                f"{self.name} needs k_order='natural' or k_order='permuted': the arrays do not show which they "
                "were made with, and the wrong one gives wrong weights"
            )
        allowed = K_ORDERS if self.has_code_map else K_ORDERS[:1]
        if k_order is not None and k_order not in allowed:
            raise ValueError(f"k_order is {k_order!r} but must be {' or '.join(map(repr, allowed))} for {self.name}")
        return k_order or "natural"

    def check_group_size(self, group_size: int | None) -> None:
        if group_size not in self.group_sizes:
            allowed = " or ".join(map(str, reversed(self.group_sizes)))
            raise ValueError(f"group_size is {group_size!r} but must be {allowed} for {self.name}")

    def check_packed(self, arrays: Mapping[str, np.ndarray]) -> tuple[tuple[int, int, int], dict[str, np.ndarray]]:
        """Return the weight's [E, K, N], and the arrays viewed as their documented types."""
        names = list(self.packed_shapes((0, 0, 0)))
        if set(arrays) != set(names):
            raise TypeError(f"{self.name} is made of {', '.join(names)}, but got {', '.join(arrays) or 'no tensor'}")
        found = arrays["qweight"].shape
        if len(found) != 3 or min(found) < 1 or found[1] % self.qweight_rows:
            wanted = f"[E, {self.qweight_rows} * K/{GROUP_ROWS}, N]"
            raise ValueError(f"qweight has shape {list(found)} but must be {wanted} for {self.name}, none of them 0")
        shape = (found[0], found[1] // self.qweight_rows * GROUP_ROWS, found[2])
        for name, expected in self.packed_shapes(shape).items():
            if arrays[name].shape != expected:
                raise ValueError(
                    f"{name} has shape {list(arrays[name].shape)} but must be {list(expected)}, "
                    f"as qweight holds a {self.name} weight of shape {list(shape)}"
                )
        return shape, {name: self.typed(name, arrays[name]) for name in names}

    def cut(self, packed: Mapping[str, np.ndarray], rows: range, columns: Sequence[range]) -> dict[str, np.ndarray]:
        """Of one expert's arrays, those of some whole groups of rows, and of runs of columns put side by side."""
        first, last = self._in_units(rows, GROUP_ROWS, "rows")
        kept = {**packed, "qweight": packed["qweight"][first * self.qweight_rows : last * self.qweight_rows]}
        if self.has_code_map:
            kept["local_scale"] = pack_local_scale(unpack_local_scale(packed["local_scale"])[first:last])
        return {name: _side_by_side(array, columns) for name, array in kept.items()}

    def _in_units(self, run: range, unit: int, name: str) -> tuple[int, int]:
        if run.start % unit or run.stop % unit:
            raise ValueError(f"{name} is {run} but {self.name} can be cut only at multiples of {unit}")
        return run.start // unit, run.stop // unit

    def typed(self, name: str, array: np.ndarray) -> np.ndarray:
        """One of the format's arrays, viewed as its documented type."""
        if name == "super_scale":
            return as_floats(array, name)
        wanted = np.dtype({"qweight": self.qweight_type, "local_scale": "uint8"}.get(name, "float32"))
        # Checkpoints differ in the sign that they give to packed bits.
        allowed = [wanted] if wanted.kind == "f" else [np.dtype(f"{kind}{wanted.itemsize}") for kind in "ui"]
        if array.dtype not in allowed:
            raise TypeError(f"{name} is {array.dtype} but must be {' or '.join(map(str, allowed))} for {self.name}")
        return array.view(wanted)


@dataclass(frozen=True)
class ScaledFormat(Format):
    """Levels times a `scale`, which is [E, N] or, where groups are allowed, [E, groups, N]."""

    @property
    def column_names(self) -> tuple[str, ...]:
        return ("scale",)

    def qweight_shapes(self, rows: int, columns: int) -> list[tuple[int, int]]:
        """Those that one expert's qweight may have; the first is the one that we give."""
        raise NotImplementedError

    def scale_shape(self, rows: int, columns: int, group_size: int | None) -> tuple[int, ...]:
        return (-(-rows // group_size), columns) if group_size else (columns,)

    def packed_shapes(self, shape: Sequence[int], group_size: int | None = None) -> dict[str, tuple[int, ...]]:
        experts, rows, columns = shape
        return {
            "qweight": (experts, *self.qweight_shapes(rows, columns)[0]),
            "scale": (experts, *self.scale_shape(rows, columns, group_size)),
        }

    def check_packed(self, arrays: Mapping[str, np.ndarray]) -> tuple[tuple[int, int, int], dict[str, np.ndarray]]:
        if set(arrays) != {"qweight", "scale"}:
            raise TypeError(f"{self.name} is made of qweight, scale, but got {', '.join(arrays) or 'no tensor'}")
        qweight, scale = (self.typed(name, arrays[name]) for name in ("qweight", "scale"))
        if scale.ndim not in (2, 3) or not scale.size:
            raise ValueError(
                f"scale has shape {list(scale.shape)} but must be [E, N] or [E, groups, N], none of them 0"
            )
        experts, columns = len(scale), scale.shape[-1]
        rows = qweight.size // (experts * math.prod(self.qweight_shapes(GROUP_ROWS, columns)[0])) * GROUP_ROWS
        allowed = [(experts, *shape) for shape in self.qweight_shapes(rows, columns)]
        if not rows or qweight.shape not in allowed:
            sizes = ", ".join("K" if size < 0 else str(size) for size in self.qweight_shapes(-1, columns)[0])
            raise ValueError(
                f"qweight has shape {list(qweight.shape)} but must be [{experts}, {sizes}] for {self.name}, with K a "
                f"multiple of {GROUP_ROWS}, as scale has shape {list(scale.shape)}"
            )
        shapes = [(experts, *self.scale_shape(rows, columns, size)) for size in self.group_sizes]
        if scale.shape not in shapes and scale.shape != (experts, 1, columns):
            raise ValueError(
                f"scale has shape {list(scale.shape)} but must be {' or '.join(str(list(s)) for s in shapes)}, "
                f"as qweight holds a {self.name} weight of shape {[experts, rows, columns]}"
            )
        scale = scale if scale.shape in shapes else scale[:, 0]
        return (experts, rows, columns), {"qweight": qweight.reshape(allowed[0]), "scale": scale}

    def typed(self, name: str, array: np.ndarray) -> np.ndarray:
        if name == "scale":
            return as_floats(array, name)
        allowed = dict.fromkeys([self.qweight_type, "int8", "uint8"])
        if array.dtype.name not in allowed:
            raise TypeError(f"{name} is {array.dtype} but must be {' or '.join(allowed)} for {self.name}")
        return array.view(self.qweight_type)


@dataclass(frozen=True)
class WeightOnlyFormat(ScaledFormat):
    """wint4 and wint8, as paddle.nn.quant.weight_quantize packs them. `id` is that with a scale per column."""

    group_sizes: tuple[int | None, ...] = (None, 64, 128)

    @property
    def bits(self) -> int:
        return 8 * self.qweight_rows // GROUP_ROWS

    def qweight_shapes(self, rows: int, columns: int) -> list[tuple[int, int]]:
        width = 2 * -(-columns * self.bits // 16)  # Paddle interleaves as many columns as fill two bytes
        return [(width, rows), (rows, width)]  # its fused_moe and FastDeploy reshape the same bytes to the second

    def cut(self, packed: Mapping[str, np.ndarray], rows: range, columns: Sequence[range]) -> dict[str, np.ndarray]:
        together, scale = 16 // self.bits, packed["scale"]
        blocks = packed["qweight"].reshape(-(-scale.shape[-1] // together), -1, 2 * GROUP_ROWS)
        groups = slice(*self._in_units(rows, GROUP_ROWS, "rows"))
        if scale.ndim == 2:
            # A piece that starts inside a group of 128 rows gets the same scales in groups of 64.
            step = 1 if len(scale) == blocks.shape[1] or groups.start % 2 else 2
            scale = scales_for_64_rows(scale, blocks.shape[1])[groups][::step]
        kept = np.concatenate([blocks[slice(*self._in_units(run, together, "columns")), groups] for run in columns])
        return {"qweight": kept.reshape(-1, len(rows)), "scale": _side_by_side(scale, columns)}


@dataclass(frozen=True)
class EightBitFormat(ScaledFormat):
    """w8a8 and fp8, whose products quantise their other operand too."""

    group_sizes: tuple[int | None, ...] = (None,)

    def qweight_shapes(self, rows: int, columns: int) -> list[tuple[int, int]]:
        return [(rows, columns)]


FORMATS = {
    format.name: format
    for format in (
        Format("wint2", 1, "uint8", 16, has_code_map=True),
        Format("wint2.5", 2, "int16", 10),
        Format("wint2.75", 3, "int8", 22),
        WeightOnlyFormat("wint4", 4, "int8", 32),
        WeightOnlyFormat("wint8", 7, "int8", 64),
        EightBitFormat("w8a8", 10, "int8", 64),
        EightBitFormat("fp8", 11, "float8_e4m3fn", 64),
    )
}


def find_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format is {name!r} but must be one of {', '.join(FORMATS)}")
    return FORMATS[name]


def pack_local_scale(scales: np.ndarray) -> np.ndarray:
    """wint2's local_scale, from L of shape [groups, N]."""
    pairs = scales[0::2].astype(np.uint8) << 4
    pairs[: len(scales) // 2] |= scales[1::2].astype(np.uint8)
    return pairs


def unpack_local_scale(pairs: np.ndarray) -> np.ndarray:
    """L, with a spare last row if the groups are odd."""
    return np.stack([pairs >> 4, pairs & 15], axis=1).reshape(-1, pairs.shape[1])


def scales_for_64_rows(scale: np.ndarray, groups: int) -> np.ndarray:
    """[groups, N] from the scales of a wint4 or wint8 weight of 64 * groups rows, in groups of 64 or 128."""
    return scale if len(scale) == groups else scale.repeat(2, axis=0)[:groups]


def _side_by_side(array: np.ndarray, columns: Sequence[range]) -> np.ndarray:
    return np.hstack([array[..., run.start : run.stop] for run in columns])


def as_floats(array: np.ndarray, name: str) -> np.ndarray:
    """uint16 is taken as bfloat16, which is how Paddle hands that type to NumPy."""
    array = array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array
    if array.dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} is {array.dtype} but must be float32, float16 or bfloat16")
    return array
