"""What the machine can do at best on a number of threads: read memory, and multiply dense matrices."""

import contextlib
import ctypes
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from threading import Barrier
from typing import NamedTuple

import ml_dtypes
import numpy as np
from paddle.base import core

_READ_BYTES = 384 << 20
_ROWS, _WIDTH, _PRODUCTS = 512, 1024, 16
_HOPELESS = 10  # times as slow as the fastest product
_Job = Callable[[], object]


class Limit(NamedTuple):
    name: str
    work: float  # bytes or FLOP
    ways: Sequence[_Job]  # each does that work; the fastest counts


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """Threads on which oneDNN starts no more. Paddle's setting is also MKL's, for all threads, so it is put back."""
    pool, started = ThreadPoolExecutor(threads, initializer=core.set_num_threads, initargs=(1,)), Barrier(threads)
    list(pool.map(lambda _: started.wait(), range(threads)))
    core.set_num_threads(threads)
    return pool


def _together(jobs: Sequence[_Job]) -> None:
    """One job on each thread. The jobs must release the GIL."""
    for future in [_pool(len(jobs)).submit(job) for job in jobs]:
        future.result()


@cache
def read_limit(threads: int) -> Limit:
    """NumPy's maximum and the C library's memchr, far outside the cache."""
    parts = np.array_split(np.ones(_READ_BYTES, np.uint8), threads)
    memchr = ctypes.CDLL(None).memchr
    memchr.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t]

    def search(part: np.ndarray) -> _Job:
        return lambda: memchr(part.ctypes.data, 0, part.size)

    ways = ([part.max for part in parts], [*map(search, parts)])
    return Limit("read rate", _READ_BYTES, [partial(_together, jobs) for jobs in ways])


def _product(multiply: Callable[[np.ndarray, np.ndarray, np.ndarray], object], dtype: type) -> _Job:
    left, right = (np.random.default_rng(0).standard_normal((rows, _WIDTH)).astype(dtype) for rows in (_ROWS, _WIDTH))
    return partial(multiply, left, right, np.zeros((_ROWS, _WIDTH), np.float32))


def _repeat(job: _Job) -> None:
    for _ in range(_PRODUCTS):
        job()


def _onednn(name: str, left: np.ndarray, right: np.ndarray, sums: np.ndarray) -> None:
    a, b, c = (ctypes.c_void_p(array.ctypes.data) for array in (left, right, sums))
    plain, rows, width = ctypes.c_char(b"N"), ctypes.c_int64(_ROWS), ctypes.c_int64(_WIDTH)
    gemm = getattr(ctypes.CDLL("libdnnl.so.3"), name)
    if gemm(plain, plain, rows, width, width, ctypes.c_float(1), a, width, b, width, ctypes.c_float(0), c, width):
        raise OSError(f"{name} does not run on this processor")


@cache
def dense_limit(threads: int, bfloat16: bool) -> Limit:
    """NumPy's BLAS and the oneDNN that Paddle brings, if it does, with operands that stay in the cache."""
    kinds = [(np.matmul, np.float32), (partial(_onednn, "dnnl_sgemm"), np.float32)]
    kinds += [(partial(_onednn, "dnnl_gemm_bf16bf16f32"), ml_dtypes.bfloat16)] * bfloat16
    seconds = {}
    for kind in kinds:
        with contextlib.suppress(OSError, AttributeError):
            seconds[kind] = min(timeit.repeat(_product(*kind), number=1, repeat=2))
    # Without bfloat16 instructions oneDNN falls back on plain loops, which would take minutes.
    rivals = [kind for kind in seconds if seconds[kind] < _HOPELESS * min(seconds.values())]
    ways = [partial(_together, [partial(_repeat, _product(*kind)) for _ in range(threads)]) for kind in rivals]
    return Limit("dense product", threads * _PRODUCTS * 2 * _ROWS * _WIDTH**2, ways)
