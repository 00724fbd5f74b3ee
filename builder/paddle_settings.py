"""Finds the user's Paddle, and asks it how extensions must be compiled."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache

from builder.toolchain import BuildError

OLDEST_PADDLE = (2, 6)

# Its arguments are the build's own import paths, which lend setuptools to a Paddle that came without it.
_PROBE = """
import importlib.metadata, importlib.util, json, sys
found = importlib.util.find_spec("paddle")
if found is None or found.origin is None:
    print("null")
    sys.exit()
sys.path += sys.argv[1:]
import paddle, paddle.utils.cpp_extension as cpp
extension = cpp.CppExtension(sources=["x.cc"])
cuda = paddle.is_compiled_with_cuda() and not paddle.is_compiled_with_rocm()
gpus = range(paddle.device.cuda.device_count() if cuda else 0)
beside = importlib.metadata.distributions(path=[found.origin.rsplit("/", 2)[0]])
owners = [owner for owner in beside if (owner.metadata["Name"] or "").startswith("paddlepaddle")]
print(json.dumps(dict(
    version=paddle.__version__, cuda=cuda, include_dirs=extension.include_dirs,
    library_dirs=extension.library_dirs, link_args=extension.extra_link_args,
    gpu_capabilities=[paddle.device.cuda.get_device_capability(gpu) for gpu in gpus],
    distributions={owner.metadata["Name"]: owner.version for owner in owners})))
"""


@dataclass(frozen=True)
class PaddleSettings:
    version: str
    cuda: bool
    include_dirs: list[str]
    library_dirs: list[str]
    link_args: list[str]
    gpu_capabilities: list[list[int]]
    distributions: dict[str, str]  # the installed names that provide `paddle`, with their versions

    @property
    def tag(self) -> str:
        """Names the builds that this Paddle can load; paddle_moe_ops/_library.py forms the same tag."""
        return f"{self.version}-{'cuda' if self.cuda else 'cpu'}"


def _ask(environment: dict[str, str]) -> PaddleSettings | None:
    command = [sys.executable, "-c", _PROBE, *sys.path]
    answer = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    if answer.returncode:
        # Not the same as having none: that would install another Paddle over this one.
        cause = (answer.stderr.strip().splitlines() or [f"exit status {answer.returncode}"])[-1]
        raise BuildError(f"Paddle is installed but fails to load ({cause}); repair or uninstall it, then try again.")
    fields = json.loads(answer.stdout.splitlines()[-1])
    return PaddleSettings(**fields) if fields else None


@cache
def find_paddle() -> PaddleSettings | None:
    """The Paddle that this process can import or, failing that, the one that pip's build isolation hides."""
    # pip isolates a build with these two variables, and keeps the user's interpreter.
    unhidden = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    paddle = _ask(dict(os.environ)) or _ask(unhidden)
    # A Paddle built from a development branch calls itself 0.0.0.
    if paddle and (0, 0) < tuple(map(int, paddle.version.split(".")[:2])) < OLDEST_PADDLE:
        raise BuildError(f"Paddle {paddle.version} is too old; install Paddle 3.3, or paddlepaddle-gpu 2.6.2.")
    return paddle
