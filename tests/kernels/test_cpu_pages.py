"""Bringing in a new buffer's pages reaches each huge page and nothing else."""

import ctypes
import mmap

import numpy as np
import pytest

from tests.support.hooks import fault_in

HUGE_PAGE = 2 << 20
PAGES = 40


def new_memory() -> np.ndarray:
    """PAGES aligned huge pages that have never been used."""
    memory = np.frombuffer(mmap.mmap(-1, (PAGES + 1) * HUGE_PAGE, mmap.MAP_PRIVATE), np.uint8)
    return memory[-memory.ctypes.data % HUGE_PAGE :][: PAGES * HUGE_PAGE]


def present_pages(memory: np.ndarray) -> list[int]:
    flags = np.zeros(memory.size // mmap.PAGESIZE, np.uint8)
    address, result = ctypes.c_void_p(memory.ctypes.data), ctypes.c_void_p(flags.ctypes.data)
    assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(memory.size), result) == 0
    return [*np.flatnonzero(flags[:: HUGE_PAGE // mmap.PAGESIZE] & 1)]


@pytest.mark.parametrize(
    ("begin", "end", "whole"),
    [
        (0, PAGES * HUGE_PAGE, range(PAGES)),
        (1, PAGES * HUGE_PAGE - 1, range(1, PAGES - 1)),
        (HUGE_PAGE, 2 * HUGE_PAGE, [1]),
        (1, 2 * HUGE_PAGE - 1, []),
        (1, 2, []),
    ],
)
def test_only_the_whole_huge_pages_come_in(begin: int, end: int, whole: list[int]) -> None:
    memory = new_memory()
    fault_in(memory.ctypes.data + begin, end - begin)
    assert present_pages(memory) == [*whole]
