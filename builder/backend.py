"""setuptools' build backend, with requirements that depend on the user's Paddle."""

import sys
from typing import Any

from setuptools.build_meta import *  # noqa: F403

from builder import requirements
from builder.paddle_settings import find_paddle
from builder.toolchain import find_cxx


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    find_cxx()  # fails now, not after Paddle has been downloaded
    return requirements.to_build(find_paddle(), sys.prefix)


get_requires_for_build_editable = get_requires_for_build_wheel  # type: ignore[assignment]
