"""The build_ext command: settings from Paddle, compilation by ninja."""

import os
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from builder import ninja_graph
from builder.ninja_graph import ROOT, CudaToolkit
from builder.paddle_settings import PaddleSettings, find_paddle
from builder.toolchain import BuildError, find_cxx, find_nvcc, gpu_archs


class BuildLibrary(build_ext):
    @cached_property
    def paddle(self) -> PaddleSettings:
        return find_paddle()

    def get_ext_filename(self, fullname: str) -> str:
        return f"{fullname.replace('.', os.sep)}-{self.paddle.tag}.so"

    def build_extension(self, extension: Extension) -> None:
        folder = Path("build", self.paddle.tag)
        (ROOT / folder).mkdir(parents=True, exist_ok=True)
        graph = ninja_graph.render(self.paddle, find_cxx(), self._cuda_toolkit(), folder, folder / "libops.so")
        (ROOT / folder / "build.ninja").write_text(graph)
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        ninja = [sys.executable, "-m", "ninja", "-j", jobs, "-f", str(folder / "build.ninja")]
        if subprocess.run(ninja, cwd=ROOT, check=False).returncode:
            raise BuildError("compilation failed; the compiler's message is above.")
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / folder / "libops.so", library)

    def _cuda_toolkit(self) -> CudaToolkit | None:
        if not self.paddle.cuda:
            return None
        nvcc = find_nvcc()
        if nvcc is None:
            raise BuildError("this Paddle has CUDA but nvcc was not found; install CUDA 12 or newer, or set CUDA_HOME.")
        return CudaToolkit(nvcc, gpu_archs(self.paddle.gpu_capabilities))
