"""What the library exports for tests alone."""

import ast
import ctypes
from contextlib import contextmanager

from paddle_moe_ops._paddle import library
from tests.support.tensors import FLOATS

_LIBRARY = ctypes.CDLL(str(library.library_path()))
_LIBRARY.pmo_poison.restype = ctypes.c_int64
_planners = [_LIBRARY]
DECODE, EXPAND, BLOCKS, PERSISTENT = 1, -1, 2, 3


def poison(byte):
    """Fill later outputs and scratch with a byte, or None. Returns the bytes of scratch filled since the last time."""
    return _LIBRARY.pmo_poison(-1 if byte is None else byte)


@contextmanager
def cpu_kernels_replaced(kernels, library):
    """Run fused_moe's CPU calls with another library's kernels. Plans are then that library's."""
    _LIBRARY.pmo_replace_cpu_kernels(ctypes.c_void_p(kernels))
    _planners.append(library)
    try:
        yield
    finally:
        _planners.pop()
        _LIBRARY.pmo_replace_cpu_kernels(None)


@contextmanager
def forced_plan(path=0, tile_rows=0, splits=(0, 0), chunk_tokens=0):
    """Override the GPU's choices, where the inputs allow. 0 leaves one free."""
    override = _planners[-1].pmo_override_plan
    override(path, tile_rows, *splits, chunk_tokens)
    try:
        yield
    finally:
        override(0, 0, 0, 0, 0)


@contextmanager
def confirmed_plan(path=0, tile_rows=0, splits=(0, 0), chunk_tokens=0):
    """`forced_plan`, which fails unless the last forward pass on a GPU ran as it was told."""
    with forced_plan(path, tile_rows, splits, chunk_tokens):
        yield
    plan = last_plan()
    assert not path or plan["decode"] == (path == DECODE), plan
    tallest = 32 if plan["decode"] and not plan["hopper"] else 128
    assert min(tile_rows, tallest) in (0, plan["tile_rows"]), plan
    assert all(wanted in (0, found) for wanted, found in zip(splits, plan["splits"], strict=True)), plan
    assert not chunk_tokens or plan["chunk_tokens"] <= chunk_tokens, plan  # the chunks are made even


def _plan_from(function, *arguments):
    function.restype = ctypes.c_char_p
    text = function(*arguments).decode()
    if "=" not in text:
        raise ValueError(text)
    return {name: ast.literal_eval(value) for name, value in (word.split("=") for word in text.split())}


def last_plan(backward=False):
    return _plan_from(_planners[-1].pmo_last_plan, backward)


def plan_for(arch, format_id, tokens, hidden, intermediate, experts, top_k, dtype="bfloat16", backward=False):
    """What a GPU of 132 multiprocessors would do with a gated layer."""
    sizes = tokens, hidden, intermediate, experts, top_k
    return _plan_from(_LIBRARY.pmo_plan_for, backward, arch, 132, FLOATS.index(dtype), format_id, *sizes)


def assume_amx():
    """Make the CPU kernels run AMX instructions from now on, whatever the processor has."""
    _LIBRARY.pmo_assume_amx()


def fault_in(address, size):
    """Brings in a buffer's huge pages as the CPU kernels do."""
    _LIBRARY.pmo_fault_in(ctypes.c_void_p(address), ctypes.c_int64(size))
