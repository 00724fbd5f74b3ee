"""Runs declared kernels on NumPy arrays in Triton's interpreter, with the plain twins of their inline assembly."""

import numpy as np
from triton.runtime import interpreter

from kernels.codegen.declaration import COMPILER_OPTIONS

_DTYPES = {"fp32": "float32", "fp16": "float16", "i32": "int32", "i8": "int8"}
_patch_tensor = interpreter._patch_lang_tensor


def _patch_tensor_for_numpy(tensor, scope):
    """Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


interpreter._patch_lang_tensor = _patch_tensor_for_numpy


class Pointer:
    """As much of a tensor as the interpreter needs."""

    def __init__(self, array, dtype):
        self.array, self.dtype = array, dtype

    def data_ptr(self):
        return 0 if self.array is None else self.array.ctypes.data

    def _self(self, *args, **kwargs):
        return self

    untyped_storage = cpu = new_empty = set_ = copy_ = storage_offset = size = stride = _self


def launch(kernel, keys, grid, **arguments):
    """Run the variant with these keys, sm_80's if it has one. `grid` gives the grid from the variant's constants."""
    candidates = (*kernel.variants_for(80), *kernel.variants_for(90))
    variant = next(v for v in candidates if all(v[key] == value for key, value in keys.items()))
    values = {name: value for name, value in variant.items() if name not in COMPILER_OPTIONS}
    values |= {"PTX": False, "HOPPER": False}
    for argument in (argument for argument in kernel.parsed_arguments if not argument.block):
        value = arguments.pop(argument.name)
        if argument.pointer:
            assert value is None or value.flags.c_contiguous
            value = Pointer(value, _DTYPES[argument.triton_type(variant)[1:]])
        values[argument.name] = value
    assert not arguments
    with np.errstate(all="ignore"):
        variant["function"][grid(variant)](**{name: values[name] for name in variant["function"].arg_names})


def poisoned(shape, dtype):
    return np.full(shape, np.nan, dtype)


def cdiv(count, unit):
    return -(-count // unit)


def sort(ids, experts, tile_rows):
    """What routing/sort.h promises, with one spare tile."""
    ids = ids.reshape(-1)
    order = np.concatenate([np.flatnonzero(ids == expert) for expert in range(experts)])
    counts = np.bincount(ids[order], minlength=experts)
    row_starts = np.concatenate([[0], counts.cumsum()])
    tiles = [
        (expert, row_starts[expert] + row, min(tile_rows, count - row), 0)
        for expert, count in enumerate(counts)
        for row in range(0, count, tile_rows)
    ]
    rows = np.full(ids.size, -1)
    rows[order] = np.arange(order.size)
    arrays = {
        "order": np.pad(order, (0, ids.size - order.size), constant_values=-1),
        "rows": rows,
        "row_starts": row_starts,
        "tile_starts": np.concatenate([[0], cdiv(counts, tile_rows).cumsum()]),
        "tiles": [*tiles, (0, 0, 0, 0)],
    }
    return {name: np.array(array, np.int32) for name, array in arrays.items()}
