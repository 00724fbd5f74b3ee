"""Compiles what only a GPU build compiles, with that build's own commands, against the installed Paddle's headers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from builder import ninja_graph
from builder.cuda import DEFAULT_ARCHS, CudaBuild, find_nvcc, read_toolkit
from builder.ninja_graph import ROOT
from builder.paddle_settings import find_paddle
from builder.toolchain import find_cxx
from kernels.codegen import tables
from tests.support.tensors import HAS_GPU

pytestmark = pytest.mark.slow


def sources(*patterns):
    return sorted({str(path.relative_to(ROOT)) for pattern in patterns for path in ROOT.glob(f"kernels/**/{pattern}")})


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    if kernels := sources("*_kernel.py"):
        render_headers = [sys.executable, "-m", "kernels.codegen", "--into", folder, "--kernel", *kernels]
        subprocess.run(render_headers, cwd=ROOT, check=True)
    tables.render_headers(folder)
    graph, cuda = folder / "build.ninja", CudaBuild(read_toolkit(find_nvcc()), DEFAULT_ARCHS)
    graph.write_text(ninja_graph.render(find_paddle(), find_cxx(), cuda, folder, folder / "libops.so"))
    listing = subprocess.check_output([sys.executable, "-m", "ninja", "-f", graph, "-t", "compdb", "cxx", "nvcc"])
    return {entry["file"]: entry for entry in json.loads(listing)}


@pytest.mark.skipif(find_nvcc() is None, reason="needs the CUDA toolkit: nvcc is not on PATH or under CUDA_HOME")
@pytest.mark.skipif(HAS_GPU, reason="the library under test is already built from these sources")
@pytest.mark.parametrize("source", sources("*.cu", "gpu*.cc", "gpu/*.cc", "op.cc", "op/*.cc", "paddle/*.cc"))
def test_compiles_with_cuda(commands, source):
    command = commands[source]["command"] + ("" if source.endswith(".cu") else " -fsyntax-only")
    assert "-DPADDLE_WITH_CUDA" in command
    Path(commands[source]["output"]).parent.mkdir(parents=True, exist_ok=True)
    result = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
