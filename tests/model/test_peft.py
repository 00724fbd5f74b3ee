"""Adapters against PEFT itself: it runs those that we save, and we run those that it saves."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import paddle_moe_ops as pmo
from tests.model.cases import ADAPTED
from tests.model.small_models import with_trained_adapters

pytestmark = pytest.mark.slow
THEIRS = [(case, name) for case, names in ADAPTED.items() for name in names]
OURS = {"ours": {"rank": 3, "alpha": 7, "rslora": True, "attention": True}, "ours-plain": {"rank": 2}}
FRESH = [*((case, "ours") for case in ADAPTED), ("granitemoe", "ours-plain")]
AGAIN = [("qwen2_moe", "patterns"), ("qwen2_moe", "all-linear"), ("mixtral", "down"), ("gpt_oss", "head")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """One process does both halves, since importing PEFT takes longer than all the rest."""
    if not importlib.util.find_spec("peft"):
        pytest.skip("needs the transformers extra")
    root = tmp_path_factory.mktemp("peft")
    command, log = [sys.executable, Path(__file__).with_name("peft_models.py"), root], root / "log"
    with (
        log.open("w") as errors,
        subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors) as peft,
    ):
        assert b"saved\n" in peft.stdout, log.read_text()[-3000:]
        for case, name in FRESH:
            with_trained_adapters(pmo.load(root / case), **OURS[name]).save_adapter(root / case / name)
        for case, name in AGAIN:
            pmo.load(root / case, adapter=root / case / name).save_adapter(root / case / f"ours-{name}")
        peft.communicate(b"\n")
    assert peft.returncode == 0, log.read_text()[-3000:]
    return root


def assert_gives(model, folder):
    expected = np.load(folder / "expected.npz")
    np.testing.assert_allclose(model(expected["ids"]).numpy(), expected["logits"], rtol=0, atol=1e-4)
    assert np.abs(pmo.load(folder.parent)(expected["ids"]).numpy() - expected["logits"]).max() > 1e-2


@pytest.mark.parametrize(("case", "name"), THEIRS)
def test_we_run_pefts_adapters(device, root, case, name):
    assert_gives(pmo.load(root / case, adapter=root / case / name), root / case / name)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_kind_of_loaded_adapter_gets_gradients(root, dtype):
    model = pmo.load(root / "qwen2_moe", dtype=dtype, adapter=root / "qwen2_moe" / "all-linear")
    model([[3, 1, 4, 1, 5]]).square().mean().backward()
    trained = {name: factor for name, factor in model.named_parameters() if not factor.stop_gradient}
    assert {f"layers.1.mlp.{name}" for name in ("router.lora.a", "shared.lora.b1", "shared.gate_lora.b")} < {*trained}
    assert all("lora" in name and factor.grad.numpy().any() for name, factor in trained.items())


@pytest.mark.parametrize(("case", "name"), FRESH)
def test_peft_runs_our_adapters(root, case, name):
    assert_gives(with_trained_adapters(pmo.load(root / case), **OURS[name]), root / case / name)


@pytest.mark.parametrize(("case", "name"), AGAIN)
def test_peft_runs_its_own_adapters_after_we_save_them(root, case, name):
    assert_gives(pmo.load(root / case, adapter=root / case / name), root / case / f"ours-{name}")
