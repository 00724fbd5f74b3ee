"""Which CUDA toolkit and which GPUs a build is for, and why it stops. nvcc and nvidia-smi are stand-ins."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from builder import backend, ninja_graph
from builder.cuda import gpu_archs, plan_cuda_build
from builder.paddle_settings import PaddleSettings
from builder.toolchain import BuildError, find_cxx

GPU_PADDLE = PaddleSettings(Path("paddle"), "3.3.1", True, {})
NVCC = """
case $1 in
  --version) echo "Cuda compilation tools, release {release}, V{release}.89";;
  --list-gpu-code) printf '%s\\n' sm_75 sm_80 sm_86 sm_89 sm_90;;
  *) printf '%s\\n' '#$ INCLUDES={includes}' '#$ LIBRARIES=  {libraries}' '{error}' >&2; [ -z '{error}' ];;
esac
"""


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}")
    path.chmod(0o755)
    return path


def install_nvcc(home, release="12.6", includes="", libraries="", error=""):
    return program(home / "bin/nvcc", NVCC.format(release=release, includes=includes, libraries=libraries, error=error))


@pytest.fixture(autouse=True)
def usr(tmp_path, monkeypatch):
    """Its bin/ is first on PATH, and there is no driver."""
    for name in ("CUDA_HOME", "CUDA_PATH", "PADDLE_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    program(tmp_path / "usr/bin/nvidia-smi", "echo NVIDIA-SMI has failed; exit 9")
    monkeypatch.setenv("PATH", str(tmp_path / "usr/bin"), prepend=":")
    return tmp_path / "usr"


def command(rule):
    lines = ninja_graph.render(GPU_PADDLE, find_cxx(), plan_cuda_build(), Path("out"), Path("lib.so")).splitlines()
    return shlex.split(lines[lines.index(f"rule {rule}") + 1].partition("=")[2])


@pytest.mark.parametrize("includes", ["", '"-I/usr/bin/../include"'])
def test_a_toolkit_among_the_systems_headers_leaves_them_usable(usr, includes):
    install_nvcc(usr, includes=includes)
    words = command("cxx")
    check = [*words[: words.index("$isa")], "-fsyntax-only", "-xc++", "-"]
    result = subprocess.run(check, input="#include <cstdlib>", capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_cuda_home_may_keep_its_files_under_targets(usr, tmp_path, monkeypatch):
    install_nvcc(usr)
    home = tmp_path / "my conda"
    named, target = f"{home}/bin/../targets/x86_64-linux", home / "targets/x86_64-linux"
    nvcc = install_nvcc(home, includes=f'"-I{named}/include"', libraries=f'"-L{named}/lib"')
    monkeypatch.setenv("CUDA_HOME", str(home))
    assert command("nvcc")[0] == str(nvcc)
    assert str(target / "include") in command("cxx")
    assert f"-L{target}/lib" in command("link")


def test_a_cuda_home_without_nvcc_is_not_passed_over(usr, tmp_path, monkeypatch):
    install_nvcc(usr)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(BuildError, match=f"CUDA_HOME is {tmp_path}, which has no bin/nvcc"):
        plan_cuda_build()


@pytest.mark.parametrize(("name", "followed"), [("nvcc", True), ("ccache", False)])
def test_a_link_is_followed_only_to_an_nvcc(usr, tmp_path, name, followed):
    target = shutil.copy(install_nvcc(tmp_path / "cuda"), tmp_path / name)
    (usr / "bin/nvcc").symlink_to(target)
    assert plan_cuda_build().toolkit.nvcc == (target if followed else usr / "bin/nvcc")


@pytest.mark.parametrize(
    ("toolkit", "listed", "message"),
    [
        ({"release": "11.8"}, "", "is of CUDA 11.8, which is too old; install the toolkit of CUDA 12 or newer"),
        ({"error": "host_config.h: error: unsupported GNU version"}, "", r"empty file \(.*unsupported GNU version\)"),
        ({}, "9.0;12.0", "cannot compile for sm_120"),
        ({}, "7.5", "sm_75 is too old"),
        ({}, "Hopper", "set it to capabilities"),
    ],
)
def test_what_cannot_be_built_is_refused_before_any_download(usr, monkeypatch, toolkit, listed, message):
    install_nvcc(usr, **toolkit)
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", listed)
    monkeypatch.setattr(backend, "find_paddle", lambda: GPU_PADDLE)
    with pytest.raises(BuildError, match=message):
        backend.get_requires_for_build_wheel()


@pytest.mark.parametrize(
    ("listed", "present", "archs"),
    [("", "8.9 7.5 8.9", [89]), ("8.0;9.0a+PTX", "8.6", [80, 90]), ("100", "", [100]), ("12.0, 8.6", "", [86, 120])],
)
def test_the_list_comes_before_the_gpus_present(usr, monkeypatch, listed, present, archs):
    program(usr / "bin/nvidia-smi", f"printf '%s\\n' {present}")
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", listed)
    assert gpu_archs() == archs


def test_with_no_driver_the_build_is_for_ampere_ada_and_hopper(usr):
    install_nvcc(usr)
    assert [word.rpartition("=")[2] for word in command("nvcc") if "gencode" in word] == ["sm_80", "sm_90"]
    triton = command("triton")
    assert triton[triton.index("--archs") + 1 : triton.index("--depfile")] == ["80", "90"]
