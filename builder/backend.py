"""setuptools' build backend, with requirements that depend on the user's Paddle."""

import sys
from typing import Any

from setuptools.build_meta import *  # noqa: F403

from builder import requirements
from builder.cuda import plan_cuda_build
from builder.paddle_settings import find_paddle
from builder.toolchain import find_cxx, python_headers


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    # An unfit compiler fails now, not after Paddle or Triton has been downloaded.
    find_cxx()
    python_headers()
    paddle = find_paddle()
    if paddle and paddle.cuda:
        plan_cuda_build()
    return requirements.to_build(paddle, sys.prefix)


get_requires_for_build_editable = get_requires_for_build_wheel  # type: ignore[assignment]
