"""The GPU suites at tiny sizes on the CPU: their inputs, our calls and their own checks. Nothing is timed.

A peer that needs a GPU does not run here, and neither does what measures time and memory.
"""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support.documents import ROOT
from tests.support.tensors import HAS_GPU


@pytest.mark.skipif(HAS_GPU or not find_spec("torch"), reason="needs PyTorch, and with a GPU the suites themselves run")
def test_the_suites_pass_their_own_checks():
    """In a process of its own, which may replace CUDA's functions."""
    command = [sys.executable, "-m", "tests.docs.gpu_suites_on_cpu"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
