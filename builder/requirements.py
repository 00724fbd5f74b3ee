"""What to install for building and for running, given the Paddle that the user has.

paddlepaddle and paddlepaddle-gpu write the same files, so neither can be a fixed requirement.
"""

import re

from builder.paddle_settings import PaddleSettings
from builder.toolchain import BuildError

DEFAULT_PADDLE = "paddlepaddle==3.3.1"
TRITON_VERSION = "3.6.0"
_ALWAYS_TO_RUN = [
    "numpy",
    "ml_dtypes>=0.5",  # for float8_e8m0fnu
    "tqdm>=4.58",  # for delay
    "setuptools",  # Paddle imports it, but does not always require it
]
# Where uv, and pip when told to isolate with venv, keep a build's own interpreter.
_SEALED_PREFIX = re.compile(r"/(builds-v\d+/|pip-build-env-)")


def to_build(paddle: PaddleSettings | None, prefix: str) -> list[str]:
    """`prefix` is the building interpreter's sys.prefix."""
    if paddle:
        return [f"triton=={TRITON_VERSION}"] if paddle.cuda else []
    if _SEALED_PREFIX.search(prefix):
        raise BuildError(
            "this installer hides your Paddle from the build; install Paddle, setuptools, ninja and jinja2 "
            f"(for a GPU also triton=={TRITON_VERSION}), then try again with --no-build-isolation."
        )
    return [DEFAULT_PADDLE]


def to_run(paddle: PaddleSettings | None) -> list[str]:
    """The library loads only into the version it was built for, so a build on plain CPU Paddle names that version.

    Where the user has it, that installs nothing. Any other Paddle may come from an index of its own and is not named.
    """
    if paddle is None:
        return [*_ALWAYS_TO_RUN, DEFAULT_PADDLE]
    if not paddle.cuda and list(paddle.distributions) == ["paddlepaddle"]:
        return [*_ALWAYS_TO_RUN, f"paddlepaddle=={paddle.distributions['paddlepaddle']}"]
    return list(_ALWAYS_TO_RUN)
