"""The build_ext command: settings from Paddle, compilation by ninja."""

import os
import shutil
import subprocess
import sys
from functools import cached_property
from importlib import metadata, util
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from builder import ninja_graph
from builder.cuda import plan_cuda_build
from builder.ninja_graph import ROOT
from builder.paddle_settings import PaddleSettings, find_paddle
from builder.requirements import DEFAULT_PADDLE, TRITON_VERSION
from builder.toolchain import BuildError, find_cxx


def _require_packages(cuda: bool) -> None:
    """Without build isolation, nobody has installed them for us."""
    missing = [name for name in ("ninja", "jinja2") if not util.find_spec(name)]
    if cuda and not any(
        found.version.split("+")[0] == TRITON_VERSION for found in metadata.distributions(name="triton")
    ):
        missing.append(f"triton=={TRITON_VERSION}")
    if missing:
        raise BuildError(f"the build lacks packages; run `pip install {' '.join(missing)}`, then try again.")


class BuildLibrary(build_ext):
    @cached_property
    def paddle(self) -> PaddleSettings:
        paddle = find_paddle()
        if paddle is None:
            raise BuildError(f"there is no Paddle to build against; install {DEFAULT_PADDLE} or paddlepaddle-gpu.")
        return paddle

    def get_ext_filename(self, fullname: str) -> str:
        # Listing the sources asks for this name too, and needs no Paddle.
        tag = f"-{self.paddle.tag}" if find_paddle() else ""
        return f"{fullname.replace('.', os.sep)}{tag}.so"

    def build_extension(self, extension: Extension) -> None:
        folder = Path("build", self.paddle.tag)
        _require_packages(self.paddle.cuda)
        (ROOT / folder).mkdir(parents=True, exist_ok=True)
        cuda = plan_cuda_build() if self.paddle.cuda else None
        graph = ninja_graph.render(self.paddle, find_cxx(), cuda, folder, folder / "libops.so")
        (ROOT / folder / "build.ninja").write_text(graph)
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        ninja = [sys.executable, "-m", "ninja", "-j", jobs, "-f", str(folder / "build.ninja")]
        if subprocess.run(ninja, cwd=ROOT, check=False).returncode:
            raise BuildError("compilation failed; the compiler's message is above.")
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        for stale in library.parent.glob("libops-*.so"):  # in the staging folder: they would end up in the wheel
            stale.unlink()
        shutil.copy2(ROOT / folder / "libops.so", library)
