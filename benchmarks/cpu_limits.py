"""What the machine can do at best on a number of threads: read memory, and multiply dense matrices."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import paddle

_READ_BYTES = 512 << 20
_ROWS, _WIDTH, _PRODUCTS = 512, 1024, 4


def _seconds_together(jobs: list[Callable[[], object]], repeats: int) -> float:
    """The best time of one job on each thread. The jobs must release the GIL."""
    best = float("inf")
    with ThreadPoolExecutor(len(jobs), initializer=paddle.base.core.set_num_threads, initargs=(1,)) as pool:
        for _ in range(repeats):
            start = time.perf_counter()
            for future in [pool.submit(job) for job in jobs]:
                future.result()
            best = min(best, time.perf_counter() - start)
    return best


def read_rate(threads: int) -> float:
    """Bytes a second: the faster of NumPy's maximum and the C library's memchr, far outside the cache."""
    parts = np.array_split(np.ones(_READ_BYTES, np.uint8), threads)
    memchr = ctypes.CDLL(None).memchr
    memchr.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t]

    def search(part: np.ndarray) -> Callable[[], object]:
        return lambda: memchr(part.ctypes.data, 0, part.size)

    return _READ_BYTES / min(_seconds_together(jobs, 10) for jobs in ([p.max for p in parts], list(map(search, parts))))


def _onednn_job(name: str, dtype: type) -> Callable[[], object]:
    gemm = getattr(ctypes.CDLL("libdnnl.so.3"), name)
    size, real, matrix = ctypes.c_int64, ctypes.c_float, [ctypes.c_void_p, ctypes.c_int64]
    gemm.argtypes = [ctypes.c_char, ctypes.c_char, size, size, size, real, *matrix, *matrix, real, *matrix]
    left, right = (np.random.default_rng(0).standard_normal((rows, _WIDTH)).astype(dtype) for rows in (_ROWS, _WIDTH))
    sums = np.zeros((_ROWS, _WIDTH), np.float32)

    def job() -> None:
        a, b, c = left.ctypes.data, right.ctypes.data, sums.ctypes.data
        for _ in range(_PRODUCTS):
            if gemm(b"N", b"N", _ROWS, _WIDTH, _WIDTH, 1, a, _WIDTH, b, _WIDTH, 0, c, _WIDTH):
                raise OSError(f"{name} does not run on this processor")

    return job


def dense_rate(threads: int, bfloat16: bool) -> float | None:
    """FLOP a second of the oneDNN that Paddle brings, if it does, with operands that stay in the cache."""
    kinds = [("dnnl_sgemm", np.float32), ("dnnl_gemm_bf16bf16f32", ml_dtypes.bfloat16)]
    seconds = []
    for name, dtype in kinds[: 1 + bfloat16]:
        try:
            seconds.append(_seconds_together([_onednn_job(name, dtype) for _ in range(threads)], 20))
        except (OSError, AttributeError):
            continue
    return threads * _PRODUCTS * 2 * _ROWS * _WIDTH**2 / min(seconds) if seconds else None
