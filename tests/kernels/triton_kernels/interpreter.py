"""Runs a kernel's variant in Triton's interpreter, with the plain twins of its inline assembly."""

import ctypes

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_DTYPES = {"fp32": "float32", "fp16": "float16", "i32": "int32", "i8": "int8", "fp8e4nv": "float8_e4m3fn"}
_patch_tensor, _convert_float = interpreter._patch_lang_tensor, interpreter._convert_float
_patch_language, _patched_in_this_launch = interpreter._patch_lang, set()


def _patch_tensor_for_numpy(tensor, scope):
    """Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def _convert_as_a_gpu_does(values, source, target, rounding):
    """The interpreter's own fp8 does not round ties to even."""
    if tl.float8e4nv not in (source, target):
        return _convert_float(values, source, target, rounding)
    source, target = (np.dtype(getattr(ml_dtypes, name, name)) for name in (_DTYPES[source.name], _DTYPES[target.name]))
    return values.view(source).astype(target).view(f"u{target.itemsize}")


def _patch_language_once(function):
    """Triton patches its whole language again at every call of a device function, which is most of its time."""
    if function.__module__ not in _patched_in_this_launch:
        _patched_in_this_launch.add(function.__module__)
        return _patch_language(function)


interpreter._patch_lang_tensor, interpreter._convert_float = _patch_tensor_for_numpy, _convert_as_a_gpu_does
interpreter._patch_lang = _patch_language_once
# Otherwise it repeats all integer arithmetic in 64 bits, for assertions that it then drops.
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


class Pointer:
    """As much of a tensor as the interpreter needs."""

    def __init__(self, address, element):
        self.address, self.dtype = address, _DTYPES[element]

    def data_ptr(self):
        return self.address

    def _self(self, *args, **kwargs):
        return self

    untyped_storage = cpu = new_empty = set_ = copy_ = storage_offset = size = stride = _self


def array_at(address, count, dtype):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


def interpret(kernel, variant, grid, arguments):
    """`arguments` holds numbers: a pointer is its address."""
    values = variant | {"PTX": False, "HOPPER": False} | arguments
    for argument in kernel.parsed_arguments:
        if argument.pointer and argument.name in arguments:
            values[argument.name] = Pointer(arguments[argument.name], argument.triton_type(variant)[1:])
    _patched_in_this_launch.clear()
    with np.errstate(all="ignore"):
        variant["function"][grid](**{name: values[name] for name in variant["function"].arg_names})


class WithOutType:
    """sm_80's decode_product in place of sm_90's, which can also leave its sums in 16 bits."""

    def __init__(self, function):
        self.function, self.__name__, self.arg_names = function, function.__name__, [*function.arg_names, "out_type"]

    def __getitem__(self, grid):
        return lambda out, out_type, **rest: self.function[grid](
            out=Pointer(out.address, ("fp32", "fp16")[out_type]), **rest
        )
