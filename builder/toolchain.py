"""Finds the compilers, and the GPU architectures to compile for."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

OLDEST_ARCH = 80
DEFAULT_ARCHS = [80, 90]
OLDEST_GCC = 11
_COMPILER_PROBE = f"""
#include <optional>
static_assert(__GNUC__ >= {OLDEST_GCC});
"""


class BuildError(SystemExit):
    """Ends the build with one sentence and no traceback."""

    def __init__(self, sentence: str) -> None:
        super().__init__(f"paddle_moe_ops: {sentence}")


def find_cxx() -> str:
    command = os.environ.get("CXX", "").strip() or "g++"
    remedy = f"install g++ {OLDEST_GCC} or newer, or set CXX to one"
    probe = [*shlex.split(command), "-std=c++17", "-fsyntax-only", "-xc++", "-"]
    if not shutil.which(probe[0]):
        raise BuildError(f"the C++ compiler '{command}' was not found; {remedy}.")
    if subprocess.run(probe, input=_COMPILER_PROBE.encode(), capture_output=True, check=False).returncode:
        raise BuildError(f"the C++ compiler '{command}' is not a recent g++; {remedy}.")
    return command


def find_nvcc() -> Path | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [Path(home, "bin/nvcc") for home in homes if home]
    candidates += [Path(found).resolve() for found in [shutil.which("nvcc")] if found]
    candidates.append(Path("/usr/local/cuda/bin/nvcc"))
    return next((nvcc for nvcc in candidates if (nvcc.parents[1] / "include/cuda_runtime.h").exists()), None)


def gpu_archs(capabilities: list[list[int]]) -> list[int]:
    """PADDLE_CUDA_ARCH_LIST ("8.0;9.0" or "80 90"), else the GPUs present, else sm_80 and sm_90."""
    listed = os.environ.get("PADDLE_CUDA_ARCH_LIST", "").strip()
    if listed:
        words = [re.fullmatch(r"(\d+)\.?(\d)a?(\+PTX)?", word) for word in re.split(r"[;,\s]+", listed) if word]
        if not all(words):
            raise BuildError(f"PADDLE_CUDA_ARCH_LIST is '{listed}'; set it to capabilities such as '8.0;9.0'.")
        capabilities = [[int(word[1]), int(word[2])] for word in words if word]
    archs = sorted({10 * major + minor for major, minor in capabilities}) or DEFAULT_ARCHS
    usable = [arch for arch in archs if arch >= OLDEST_ARCH]
    if not usable:
        raise BuildError(f"sm_{archs[-1]} is too old; use a GPU of sm_80 or newer, or the CPU build of Paddle.")
    return usable
