"""Builds the operator library against the Paddle that is installed. The work is in builder/."""

import sys
from pathlib import Path

import setuptools

sys.path.insert(0, str(Path(__file__).resolve().parent))

from builder.command import BuildLibrary

setuptools.setup(
    install_requires=["numpy", "ml_dtypes", "tqdm"],
    ext_modules=[setuptools.Extension("paddle_moe_ops.libops", [])],
    cmdclass={"build_ext": BuildLibrary},
)
