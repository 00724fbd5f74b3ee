"""Finds the C++ compiler and Python's headers."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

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


def python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").exists():
        raise BuildError(f"Python.h is not in {folder}; install Python's headers, such as Debian's python3-dev.")
    return folder
