"""Adapters that PaddleFormers 1.2.0 saves, against the model into which it merges them."""

import json

import numpy as np
import pytest

import paddle_moe_ops as pmo
from tests.support import checkpoints
from tests.support.patch_cases import SIZES, require_paddleformers, seeded, text

require_paddleformers("1.2.0")
from paddleformers.peft import LoRAConfig, LoRAModel  # noqa: E402
from paddleformers.transformers import Ernie4_5_MoeConfig, Ernie4_5_MoeForCausalLM  # noqa: E402

ERNIE = SIZES | {"moe_num_experts": 4, "moe_k": 2, "moe_group": "dummy", "num_nextn_predict_layers": 0}


@pytest.mark.parametrize("rslora", [False, True])
def test_every_projection_of_ernie(tmp_path, rslora):
    base = seeded(Ernie4_5_MoeForCausalLM(Ernie4_5_MoeConfig(**ERNIE)))
    model = LoRAModel(base, LoRAConfig(target_modules=[".*_proj"], r=3, lora_alpha=5, rslora=rslora))
    seeded(model).save_pretrained(str(tmp_path / "adapter"))
    base.save_pretrained(str(tmp_path / "original"))
    model.merge()
    base.save_pretrained(str(tmp_path / "merged"))
    for name in ("original", "merged"):  # it saves the adapters there too
        tensors, config = checkpoints.load(tmp_path / name), json.loads((tmp_path / name / "config.json").read_text())
        checkpoints.save(tmp_path / name, {k: v for k, v in tensors.items() if "lora" not in k}, config, sharded=False)
    expected = pmo.load(tmp_path / "merged")(text()).numpy()
    adapted = pmo.load(tmp_path / "original", adapter=tmp_path / "adapter")
    np.testing.assert_allclose(adapted(text()).numpy(), expected, rtol=0, atol=1e-4)
    assert np.abs(pmo.load(tmp_path / "original")(text()).numpy() - expected).max() > 1e-2
