"""What the library exports for tests alone."""

import ctypes
from contextlib import contextmanager

from paddle_moe_ops import _library

_LIBRARY = ctypes.CDLL(str(_library.library_path()))
_LIBRARY.pmo_poison.restype = ctypes.c_int64
DECODE, EXPAND = 1, -1


def poison(byte):
    """Fill later outputs and scratch with a byte, or None. Returns the bytes of scratch filled since the last time."""
    return _LIBRARY.pmo_poison(-1 if byte is None else byte)


@contextmanager
def forced_plan(path=0, tile_rows=0, splits=(0, 0), chunk_tokens=0):
    """Override the GPU's choices, where the inputs allow. 0 leaves one free."""
    override = getattr(_LIBRARY, "pmo_override_plan", lambda *_: None)
    override(path, tile_rows, *splits, chunk_tokens)
    try:
        yield
    finally:
        override(0, 0, 0, 0, 0)


def fault_in(address: int, size: int, slow_microseconds: int) -> None:
    """Brings in a buffer's huge pages as the CPU kernels do, taking a page for slow from that time on."""
    _LIBRARY.pmo_fault_in(ctypes.c_void_p(address), ctypes.c_int64(size), ctypes.c_int64(slow_microseconds))
