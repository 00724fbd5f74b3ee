"""Finds the user's Paddle, and reads from its files how extensions must be compiled.

Paddle is never imported: a GPU build needs a driver for that, and `docker build` has none.
"""

import os
import runpy
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from builder.toolchain import BuildError, python_headers

PADDLE_2 = "2.6.2"
OLDEST_PADDLE_3 = (3, 2)  # 3.0 has no paddle.jit.marker, and 3.1's to_static loses keyword-only defaults
_LOCATE = "from importlib.util import find_spec; print(getattr(find_spec('paddle'), 'origin', None) or '')"
# Under include/, as paddle.utils.cpp_extension lists them. Older versions lack the last two.
_HEADERS = [".", "third_party", "paddle/phi/api/include/compat", "paddle/phi/api/include/compat/torch/csrc/api/include"]


@dataclass(frozen=True)
class PaddleSettings:
    folder: Path
    version: str
    cuda: bool
    distributions: dict[str, str]  # the installed names that provide `paddle`, with their versions

    @property
    def tag(self) -> str:
        """Names the builds that this Paddle can load; paddle_moe_ops/_paddle/library.py forms the same tag."""
        return f"{self.version}-{'cuda' if self.cuda else 'cpu'}"

    @property
    def include_dirs(self) -> list[Path]:
        folders = [self.folder / "include" / name for name in _HEADERS]
        return [*filter(Path.is_dir, folders), python_headers()]

    @property
    def link_args(self) -> list[str]:
        folders = [f"-L{self.folder / name}" for name in ("libs", "base")]
        return [*folders, "-Wl,--no-as-needed", "-l:libpaddle.so", "-Wl,--as-needed"]


def _locate(environment: dict[str, str]) -> Path | None:
    printed = subprocess.check_output([sys.executable, "-c", _LOCATE], env=environment, text=True)
    origin = printed.splitlines()[-1]
    return Path(origin).parent if origin else None


def _read(folder: Path) -> PaddleSettings:
    try:
        facts = runpy.run_path(str(folder / "version/__init__.py"))
        version, cuda = facts["full_version"], facts["cuda_version"] != "False"
    except Exception as error:  # not the same as having no Paddle: that would install another over this one
        raise BuildError(f"the Paddle in {folder} is damaged ({error!r}); reinstall it, then try again.") from error
    beside = metadata.distributions(path=[str(folder.parent)])
    owners = [owner for owner in beside if (owner.metadata["Name"] or "").startswith("paddlepaddle")]
    return PaddleSettings(folder, version, cuda, {owner.metadata["Name"]: owner.version for owner in owners})


def _require_supported(version: str) -> None:
    release = tuple(map(int, version.split(".")[:2]))
    from_a_branch = release == (0, 0)
    if not (from_a_branch or version == PADDLE_2 or release >= OLDEST_PADDLE_3):
        oldest = "{}.{}".format(*OLDEST_PADDLE_3)
        raise BuildError(f"Paddle {version} is not supported; install Paddle {oldest} or newer, or {PADDLE_2}.")


@cache
def find_paddle() -> PaddleSettings | None:
    """The Paddle that this process can import or, failing that, the one that pip's build isolation hides."""
    # pip isolates a build with these two variables, and keeps the user's interpreter.
    unhidden = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    folder = _locate(dict(os.environ)) or _locate(unhidden)
    if folder is None:
        return None
    paddle = _read(folder)
    _require_supported(paddle.version)
    return paddle
