"""Runs part of a test in a process of its own, for settings that are read only once."""

import os
import subprocess
import sys
from pathlib import Path


def run_with(function, **settings):
    """The lines that the function prints. `isa="avx2"` sets PADDLE_MOE_OPS_ISA."""
    environment = os.environ | {f"PADDLE_MOE_OPS_{name.upper()}": str(value) for name, value in settings.items()}
    command = [sys.executable, "-c", f"from {function.__module__} import {function.__name__} as run; run()"]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()
