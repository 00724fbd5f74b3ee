"""Asks the user's Paddle how extensions must be compiled."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

_PROBE = """
import json, paddle, paddle.utils.cpp_extension as cpp
extension = cpp.CppExtension(sources=["x.cc"])
cuda = paddle.is_compiled_with_cuda() and not paddle.is_compiled_with_rocm()
gpus = range(paddle.device.cuda.device_count() if cuda else 0)
print(json.dumps(dict(
    version=paddle.__version__, cuda=cuda, include_dirs=extension.include_dirs,
    library_dirs=extension.library_dirs, link_args=extension.extra_link_args,
    gpu_capabilities=[paddle.device.cuda.get_device_capability(gpu) for gpu in gpus])))
"""


@dataclass(frozen=True)
class PaddleSettings:
    version: str
    cuda: bool
    include_dirs: list[str]
    library_dirs: list[str]
    link_args: list[str]
    gpu_capabilities: list[list[int]]

    @property
    def tag(self) -> str:
        """Names the builds that this Paddle can load; paddle_moe_ops/_library.py forms the same tag."""
        return f"{self.version}-{'cuda' if self.cuda else 'cpu'}"


def find_paddle() -> PaddleSettings:
    answer = subprocess.run([sys.executable, "-c", _PROBE], env=os.environ, capture_output=True, text=True, check=True)
    return PaddleSettings(**json.loads(answer.stdout.splitlines()[-1]))
