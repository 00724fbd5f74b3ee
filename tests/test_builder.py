"""The build's decisions: which Paddle it sees, what it asks the installer for, and why it stops."""

import os
import subprocess
import sys
import venv

import pytest

from builder import paddle_settings, requirements
from builder.ninja_graph import ROOT
from builder.toolchain import BuildError, find_cxx, gpu_archs

STAND_IN = """
from types import SimpleNamespace as _Names
__version__ = {version!r}
is_compiled_with_cuda, is_compiled_with_rocm = lambda: {cuda}, lambda: False
device = _Names(cuda=_Names(device_count=lambda: 1, get_device_capability=lambda gpu: (9, 0)))
"""
STAND_IN_EXTENSION = """
import setuptools
def CppExtension(sources):
    return setuptools.Extension("x", sources, include_dirs=["include"])
"""
ALWAYS = ["numpy", "ml_dtypes", "tqdm", "setuptools"]


def install_stand_in(site, name, version):
    """As much of a Paddle as the build looks at."""
    (site / "paddle/utils").mkdir(parents=True, exist_ok=True)
    (site / "paddle/__init__.py").write_text(STAND_IN.format(version=version, cuda=name.endswith("gpu")))
    (site / "paddle/utils/cpp_extension.py").write_text(STAND_IN_EXTENSION)
    record = site / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The packages of an empty environment, whose interpreter the build now runs in."""
    venv.create(tmp_path / "user", symlinks=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "user/bin/python"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return next(tmp_path.glob("user/lib/*/site-packages"))


@pytest.fixture
def isolated(site, tmp_path, monkeypatch):
    """Hides `site` as pip does, and returns the folder for the build's requirements."""
    overlay = tmp_path / "overlay"
    overlay.mkdir()
    (overlay / "sitecustomize.py").write_text(f"import sys; sys.path.remove({str(site)!r})")
    monkeypatch.setenv("PYTHONPATH", str(overlay))
    monkeypatch.setenv("PYTHONNOUSERSITE", "1")
    return overlay


def find_paddle():
    return paddle_settings.find_paddle.__wrapped__()


@pytest.mark.parametrize(
    ("installed", "tag", "to_build", "to_run"),
    [
        ({"paddlepaddle": "3.2.2"}, "3.2.2-cpu", [], ["paddlepaddle==3.2.2"]),
        ({"paddlepaddle-gpu": "2.6.2"}, "2.6.2-cuda", ["triton==3.6.0"], []),
        ({"paddlepaddle": "3.3.1", "paddlepaddle-gpu": "3.3.0"}, "3.3.0-cuda", ["triton==3.6.0"], []),
        ({"paddlepaddle-xpu": "3.3.1"}, "3.3.1-cpu", [], []),
    ],
)
def test_an_isolated_build_uses_the_users_paddle(site, isolated, installed, tag, to_build, to_run):
    for name, version in installed.items():
        install_stand_in(site, name, version)
    paddle = find_paddle()
    assert (paddle.tag, paddle.include_dirs) == (tag, ["include"])
    assert requirements.to_build(paddle, sys.prefix) == to_build
    assert requirements.to_run(paddle) == ALWAYS + to_run


def test_without_a_paddle_the_pinned_one_is_added_for_building_and_running(site, isolated):
    (site / "paddle/libs").mkdir(parents=True)  # what uninstalling can leave behind
    assert find_paddle() is None
    assert requirements.to_build(None, "/home/me/venv") == ["paddlepaddle==3.3.1"]
    install_stand_in(isolated, "paddlepaddle", "3.3.1")
    assert requirements.to_run(find_paddle()) == requirements.to_run(None) == [*ALWAYS, "paddlepaddle==3.3.1"]


def test_a_paddle_that_fails_to_load_is_not_replaced(site, isolated):
    install_stand_in(site, "paddlepaddle-gpu", "2.6.2")
    (site / "paddle/__init__.py").write_text("raise ImportError('libcudnn.so.8 is missing')")
    with pytest.raises(BuildError, match=r"fails to load \(ImportError: libcudnn.so.8 is missing\)"):
        find_paddle()


def test_an_old_paddle_is_refused(site):
    install_stand_in(site, "paddlepaddle", "2.5.2")
    with pytest.raises(BuildError, match=r"Paddle 2\.5\.2 is too old"):
        find_paddle()


def test_uv_is_told_to_build_without_isolation():
    with pytest.raises(BuildError, match="--no-build-isolation"):
        requirements.to_build(None, "/home/me/.cache/uv/builds-v0/.tmpAb12Cd")


def test_a_missing_compiler_is_one_sentence():
    hook = "from builder import backend; backend.get_requires_for_build_wheel()"
    environment = os.environ | {"CXX": "no-such-compiler"}
    result = subprocess.run([sys.executable, "-c", hook], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        "paddle_moe_ops: the C++ compiler 'no-such-compiler' was not found; install g++ 11 or newer, or set CXX to one."
    ]


def test_an_old_compiler_is_refused(monkeypatch):
    monkeypatch.setenv("CXX", f"{find_cxx()} -U__GNUC__ -D__GNUC__=9")
    with pytest.raises(BuildError, match="is not a recent g"):
        find_cxx()


@pytest.mark.parametrize(
    ("listed", "present", "archs"),
    [
        ("", [], [80, 90]),
        ("", [[8, 9], [7, 5], [8, 9]], [89]),
        ("8.0;9.0a+PTX", [[8, 6]], [80, 90]),
        ("100", [], [100]),
    ],
)
def test_gpu_architectures(monkeypatch, listed, present, archs):
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", listed)
    assert gpu_archs(present) == archs


@pytest.mark.parametrize(("listed", "message"), [("Hopper", "set it to capabilities"), ("7.5", "sm_75 is too old")])
def test_unusable_architectures_are_named(monkeypatch, listed, message):
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", listed)
    with pytest.raises(BuildError, match=message):
        gpu_archs([])
