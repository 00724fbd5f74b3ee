"""Builds the operator library against the Paddle that is installed. The work is in builder/."""

import sys
from pathlib import Path

import setuptools

sys.path.insert(0, str(Path(__file__).resolve().parent))

from builder import requirements
from builder.command import BuildLibrary
from builder.paddle_settings import find_paddle

setuptools.setup(
    install_requires=requirements.to_run(find_paddle()),
    ext_modules=[setuptools.Extension("paddle_moe_ops.libops", [])],
    cmdclass={"build_ext": BuildLibrary},
)
