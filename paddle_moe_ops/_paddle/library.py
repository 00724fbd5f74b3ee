"""Loads the built library, which registers its ops with Paddle."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import paddle
from paddle.utils.cpp_extension import extension_utils

from paddle_moe_ops._paddle.version import PADDLE_2

_REBUILD = "reinstall it beside this Paddle with `pip install --force-reinstall --no-deps --no-cache-dir <its source>`"


def _load(folder: Path) -> Path:
    # As the builder reads it. is_compiled_with_cuda() is true of ROCm too, for which only the CPU kernels are built.
    tag = f"{paddle.__version__}-{'cpu' if paddle.version.cuda_version == 'False' else 'cuda'}"
    library = folder / f"libops-{tag}.so"
    if not library.exists():
        others = " and ".join(sorted(path.stem.removeprefix("libops-") for path in folder.glob("libops-*.so")))
        if others:
            raise ImportError(f"paddle_moe_ops was built for Paddle {others} but this is Paddle {tag}; {_REBUILD}.")
        raise ImportError(f"paddle_moe_ops has no compiled library in {folder}; run `pip install -e .` in its source.")
    try:
        extension_utils.load_op_meta_info_and_register_op(str(library))
        if not PADDLE_2:
            ctypes.CDLL(str(library)).pmo_attach_symbolic_shapes()
    except (RuntimeError, OSError, AttributeError) as error:
        raise ImportError(f"paddle_moe_ops cannot load {library} into Paddle {tag}; {_REBUILD}.") from error
    return library


_LIBRARY = _load(Path(__file__).parents[1])


def library_path() -> Path:
    return _LIBRARY


@functools.cache
def direct_call(name: str) -> Callable[..., list[paddle.Tensor]]:
    try:
        return ctypes.PYFUNCTYPE(ctypes.py_object)((f"{name}_function", ctypes.PyDLL(str(_LIBRARY))))()
    except AttributeError as error:
        raise ImportError(f"{_LIBRARY} is older than paddle_moe_ops' Python; {_REBUILD}.") from error


def cpu_instructions() -> str:
    """The instruction set that the CPU kernels use: the processor's best, capped by PADDLE_MOE_OPS_ISA."""
    number: int = ctypes.CDLL(str(_LIBRARY)).pmo_best_isa()
    if number < 0:
        raise ValueError("PADDLE_MOE_OPS_ISA must be portable, avx2, avx512 or amx")
    return ("portable", "AVX2", "AVX-512", "AMX")[number]


def cpu_threads() -> int:
    """How many threads the CPU kernels use: PADDLE_MOE_OPS_NUM_THREADS, else every core that the process may use."""
    count: int = ctypes.CDLL(str(_LIBRARY)).pmo_thread_count()
    if not count:
        raise ValueError("PADDLE_MOE_OPS_NUM_THREADS must be a whole number from 1 to 1024")
    return count
