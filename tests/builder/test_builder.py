"""The build's decisions: which Paddle it sees, what it asks the installer for, and why it stops."""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import paddle
import pytest
from packaging.requirements import Requirement
from paddle.utils.cpp_extension import CppExtension

from builder import paddle_settings, requirements
from builder.ninja_graph import ROOT
from builder.toolchain import BuildError, find_cxx

ALWAYS = ["numpy", "ml_dtypes>=0.5", "tqdm>=4.58", "setuptools"]
NO_DRIVER = "raise ImportError('libcuda.so.1: cannot open shared object file')\n"


def install_stand_in(site, name, version):
    """As much of a Paddle as the build looks at."""
    (site / "paddle/version").mkdir(parents=True, exist_ok=True)
    (site / "paddle/__init__.py").write_text(NO_DRIVER)
    cuda = "12.6" if name.endswith("gpu") else "False"
    (site / "paddle/version/__init__.py").write_text(f"full_version = {version!r}\ncuda_version = {cuda!r}")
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
    found = find_paddle()
    assert (found.tag, found.folder) == (tag, site / "paddle")
    assert requirements.to_build(found, sys.prefix) == to_build
    assert requirements.to_run(found) == ALWAYS + to_run


def test_without_a_paddle_the_pinned_one_is_added_for_building_and_running(site, isolated):
    (site / "paddle/libs").mkdir(parents=True)  # what uninstalling can leave behind
    assert find_paddle() is None
    assert requirements.to_build(None, "/home/me/venv") == ["paddlepaddle==3.3.1"]
    install_stand_in(isolated, "paddlepaddle", "3.3.1")
    assert requirements.to_run(find_paddle()) == requirements.to_run(None) == [*ALWAYS, "paddlepaddle==3.3.1"]


def test_a_damaged_paddle_is_not_replaced(site, isolated):
    install_stand_in(site, "paddlepaddle-gpu", "2.6.2")
    (site / "paddle/version/__init__.py").unlink()
    with pytest.raises(BuildError, match=r"is damaged \(FileNotFoundError"):
        find_paddle()


def test_the_settings_are_those_that_paddle_gives_its_extensions(monkeypatch):
    monkeypatch.delenv("PADDLE_CUDA_ARCH_LIST", raising=False)
    found, extension = find_paddle(), CppExtension(sources=["x.cc"])
    assert (found.version, found.cuda) == (paddle.__version__, paddle.is_compiled_with_cuda())
    assert set(found.include_dirs) >= set(filter(Path.is_dir, map(Path, extension.include_dirs)))
    assert set(found.link_args) >= {*(f"-L{folder}" for folder in extension.library_dirs), *extension.extra_link_args}


@pytest.mark.parametrize(
    "last_line",
    ["is_compiled_with_cuda = base.core.is_compiled_with_cuda = lambda: True\n", NO_DRIVER],
    ids=["with a driver", "without"],
)
def test_the_real_paddle_with_its_cuda_test_forced_true(tmp_path, monkeypatch, last_line):
    real, forced = Path(paddle.__file__).parent, tmp_path / "paddle"
    (forced / "version").mkdir(parents=True)
    (forced / "__init__.py").write_text((real / "__init__.py").read_text() + last_line)
    facts = (real / "version/__init__.py").read_text()
    (forced / "version/__init__.py").write_text(re.sub(r"(?m)^(cuda_version *=).*", r"\1 '12.6'", facts))
    for name in set(os.listdir(real)) - {"__init__.py", "__pycache__", "version"}:
        (forced / name).symlink_to(real / name)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", "8.0;9.0")  # on which a CUDA Paddle 3's CppExtension raises
    found = find_paddle()
    assert (found.folder, found.tag) == (forced, f"{paddle.__version__}-cuda")
    assert (found.include_dirs[0] / "paddle/extension.h").is_file()
    assert requirements.to_build(found, sys.prefix) == ["triton==3.6.0"]


@pytest.mark.parametrize("version", ["2.5.2", "2.6.1", "3.0.0b2", "3.0.0", "3.1.0"])
def test_a_paddle_that_lacks_what_we_use_is_refused(site, version):
    install_stand_in(site, "paddlepaddle", version)
    with pytest.raises(BuildError, match=re.escape(f"Paddle {version} is not supported; install Paddle 3.")):
        find_paddle()


@pytest.mark.parametrize("version", ["2.6.2", "3.2.0", "3.10.0.dev20270101", "0.0.0"])
def test_other_paddles_are_accepted(site, version):
    install_stand_in(site, "paddlepaddle", version)
    assert find_paddle().version == version


@pytest.mark.parametrize(
    ("name", "version"),
    [("ml_dtypes", "0.4.1"), ("tqdm", "4.57.0"), ("safetensors", "0.5.3"), ("huggingface_hub", "0.8.1")],
)
def test_a_dependency_that_lacks_what_we_use_is_not_accepted(name, version):
    extra = re.search(r"(?ms)^models = \[(.*?)\]", (ROOT / "pyproject.toml").read_text())[1]
    wanted = map(Requirement, [*requirements.to_run(None), *re.findall(r'"(.*?)"', extra)])
    assert version not in {requirement.name: requirement.specifier for requirement in wanted}[name]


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
