"""Finds the CUDA toolkit, and the GPU architectures to compile for. Needs no driver."""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from builder.toolchain import BuildError

OLDEST_CUDA = 12  # the first with tensor maps
OLDEST_ARCH = 80
DEFAULT_ARCHS = [80, 90]  # a build for sm_80 serves sm_86 and sm_89 too: see kernels/codegen/compiler.py
_REMEDY = f"install the toolkit of CUDA {OLDEST_CUDA} or newer, whichever CUDA Paddle has, and set CUDA_HOME to it"


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    include_dirs: list[Path]
    library_dirs: list[Path]


@dataclass(frozen=True)
class CudaBuild:
    toolkit: Toolkit
    archs: list[int]

    @property
    def nvcc_archs(self) -> list[int]:
        """The oldest of each generation: its code runs on the others, and the .cu files use nothing that they add."""
        return [arch for arch in self.archs if not any(arch // 10 * 10 <= other < arch for other in self.archs)]


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)


def find_nvcc() -> Path | None:
    variable = next(filter(os.environ.get, ("CUDA_HOME", "CUDA_PATH")), None)
    if variable:
        found = shutil.which(f"{os.environ[variable]}/bin/nvcc")
        if not found:
            raise BuildError(f"{variable} is {os.environ[variable]}, which has no bin/nvcc; {_REMEDY}.")
    else:
        found = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
        if not found:
            return None
    # nvcc looks for its parts beside the name that it was run by. ccache's link to itself must keep its name.
    target = Path(found).resolve()
    return target if target.name == "nvcc" else Path(found).absolute()


def read_toolkit(nvcc: Path) -> Toolkit:
    """NVIDIA, conda and Debian each lay a toolkit out in their own way, so nvcc is asked where its parts are."""
    release = re.search(r"release ((\d+)\.\d+)", _run(nvcc, "--version").stdout)
    if release and int(release[2]) < OLDEST_CUDA:
        raise BuildError(f"{nvcc} is of CUDA {release[1]}, which is too old; {_REMEDY}.")
    trial = _run(nvcc, "--verbose", "-E", "-x", "cu", os.devnull)
    if trial.returncode:
        lines = [line.strip() for line in trial.stderr.splitlines() if not line.startswith("#")]
        cause = next((line for line in lines if re.search("error|fatal", line)), " ".join(lines))
        raise BuildError(f"{nvcc} cannot compile an empty file ({cause}).")
    settings = re.findall(r"^#\$ (?:INCLUDES|SYSTEM_INCLUDES|LIBRARIES)=(.*)", trial.stderr, re.MULTILINE)
    words = [word for word in shlex.split(" ".join(settings)) if word != "-isystem"]
    includes = [Path(word.removeprefix("-I")).resolve() for word in words if not word.startswith("-L")]
    libraries = [Path(word.removeprefix("-L")).resolve() for word in words if word.startswith("-L")]
    # Naming g++'s own folder would put it before libstdc++'s, whose `#include_next <stdlib.h>` then finds nothing.
    return Toolkit(nvcc, [folder for folder in includes if folder != Path("/usr/include")], libraries)


def _present_capabilities() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    listing = _run("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").stdout
    return re.findall(r"^\d+\.\d$", listing, re.MULTILINE)  # with no driver, it prints a complaint instead


def gpu_archs() -> list[int]:
    """PADDLE_CUDA_ARCH_LIST ("8.0;9.0" or "80 90"), else the GPUs present, else DEFAULT_ARCHS."""
    listed = os.environ.get("PADDLE_CUDA_ARCH_LIST", "")
    words = re.findall(r"[^;,\s]+", listed) or _present_capabilities()
    matches = [re.fullmatch(r"(\d+)\.?(\d)a?(\+PTX)?", word) for word in words]
    if not all(matches):
        raise BuildError(f"PADDLE_CUDA_ARCH_LIST is '{listed}'; set it to capabilities such as '8.0;9.0'.")
    archs = sorted({int(match[1] + match[2]) for match in matches if match}) or DEFAULT_ARCHS
    usable = [arch for arch in archs if arch >= OLDEST_ARCH]
    if not usable:
        raise BuildError(f"sm_{archs[-1]} is too old; use a GPU of sm_80 or newer, or the CPU build of Paddle.")
    return usable


def plan_cuda_build() -> CudaBuild:
    nvcc = find_nvcc()
    if nvcc is None:
        raise BuildError(f"this Paddle has CUDA but nvcc was not found; {_REMEDY}.")
    build = CudaBuild(read_toolkit(nvcc), gpu_archs())
    known = _run(nvcc, "--list-gpu-code").stdout.split()
    for arch in build.nvcc_archs:
        if f"sm_{arch}" not in known:
            raise BuildError(f"{nvcc} cannot compile for sm_{arch}; use a newer CUDA, or set PADDLE_CUDA_ARCH_LIST.")
    return build
