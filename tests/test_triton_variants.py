"""Every variant of every Triton kernel compiles for sm_80 and sm_90, and so does its launcher."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from builder.cuda import DEFAULT_ARCHS, find_nvcc, read_toolkit
from builder.ninja_graph import ROOT
from builder.toolchain import find_cxx
from tests.tensors import HAS_GPU

KERNELS = sorted(path.relative_to(ROOT) for path in ROOT.glob("kernels/**/*_kernel.py"))

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the library under test is already built from these kernels")


def run(*command):
    compiling = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run([*map(str, command)], cwd=ROOT, env=compiling, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture(scope="module")
def results(folder):
    command = [sys.executable, "-m", "kernels.codegen", "--into", folder, "--archs", *DEFAULT_ARCHS, "--kernel"]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return dict(zip(KERNELS, pool.map(lambda kernel: run(*command, kernel), KERNELS), strict=True))


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda path: path.stem)
def test_variants_compile(results, folder, kernel):
    assert results[kernel].returncode == 0, results[kernel].stderr
    cubins = list((folder / kernel.with_suffix("")).glob("*.cubin"))
    assert len(cubins) >= (1 if kernel.parent.name == "hopper" else len(DEFAULT_ARCHS))
    assert all(cubin.read_bytes().startswith(b"\x7fELF") for cubin in cubins)


@pytest.mark.skipif(find_nvcc() is None, reason="needs the CUDA toolkit: nvcc is not on PATH or under CUDA_HOME")
@pytest.mark.usefixtures("results")
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda path: path.stem)
def test_launcher_compiles(folder, kernel):
    includes = ["-I.", *(f"-isystem{include}" for include in read_toolkit(find_nvcc()).include_dirs)]
    result = run(*shlex.split(find_cxx()), "-std=c++17", "-fsyntax-only", *includes, folder / kernel.with_suffix(".cc"))
    assert result.returncode == 0, result.stderr
