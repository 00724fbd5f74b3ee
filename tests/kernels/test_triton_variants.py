"""Every variant of every kernel compiles for each GPU that the default build serves, and so does its launcher."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from builder.cuda import DEFAULT_ARCHS
from builder.ninja_graph import ROOT
from builder.toolchain import find_cxx
from tests.support.tensors import HAS_GPU

KERNELS = sorted(path.relative_to(ROOT) for path in ROOT.glob("kernels/**/*_kernel.py"))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(HAS_GPU, reason="the library under test is already built from these kernels"),
]


def run(*command):
    compiling = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run([*map(str, command)], cwd=ROOT, env=compiling, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture(scope="module")
def results(folder):
    command = [sys.executable, "-m", "kernels.codegen", "--into", folder, "--archs", *DEFAULT_ARCHS, "--kernel"]
    slowest_first = sorted(KERNELS, key=lambda kernel: -(ROOT / kernel).stat().st_size)  # roughly; none then ends alone
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return dict(zip(slowest_first, pool.map(lambda kernel: run(*command, kernel), slowest_first), strict=True))


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda path: path.stem)
def test_variants_compile(results, folder, kernel):
    assert results[kernel].returncode == 0, results[kernel].stderr
    cubins = list((folder / kernel.with_suffix("")).glob("*.cubin"))
    assert len(cubins) >= (1 if kernel.parent.name == "hopper" else len(DEFAULT_ARCHS))
    assert all(cubin.read_bytes().startswith(b"\x7fELF") for cubin in cubins)


@pytest.mark.usefixtures("results")
@pytest.mark.parametrize(("gpu", "shared_kib"), [(80, 163), (86, 99), (89, 99)])
@pytest.mark.parametrize(
    "kernel", [path for path in KERNELS if path.parent.name != "hopper"], ids=lambda path: path.stem
)
def test_each_sm_8x_has_every_variant_within_its_shared_memory(folder, kernel, gpu, shared_kib):
    pattern = r'\{ \{(.*)\},\s+\{"\w+", \w+, (\d+), (\d+), \d+, (\d+)\}'
    entries = [
        (key, *map(int, rest)) for key, *rest in re.findall(pattern, (folder / kernel.with_suffix(".cc")).read_text())
    ]
    chosen = {key: shared for key, first, last, shared in entries if first <= gpu <= last}
    needed = {key for key, first, _, _ in entries if first == 80 or (gpu == 89 and key.startswith("11, "))}  # fp8's id
    assert needed and set(chosen) == needed
    assert max(chosen.values()) <= shared_kib * 1024


@pytest.mark.usefixtures("results")
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda path: path.stem)
def test_launcher_compiles(folder, kernel):
    result = run(*shlex.split(find_cxx()), "-std=c++17", "-fsyntax-only", "-I.", folder / kernel.with_suffix(".cc"))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("arch", "last_served"), [(80, 89), (120, 120)])
def test_small_tiles_pipeline_their_weights_off_hopper(arch, last_served):
    result = run(sys.executable, "-m", "tests.kernels.small_tile_loads", arch)
    assert result.returncode == 0, result.stderr
    tiles = [*map(json.loads, result.stdout.splitlines())]
    assert len(tiles) == 8
    for tile in tiles:
        assert tile["asynchronous"] > 0 and tile["through_registers"] == 0
        assert tile["stages"] >= 3 and tile["last_arch"] == last_served
