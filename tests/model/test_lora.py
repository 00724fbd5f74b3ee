"""Adding, saving and loading a whole model's adapters."""

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from tests.checkpoint.test_adapters import PEFT, linear, save
from tests.model import small_models
from tests.model.small_models import random_ids, with_trained_adapters
from tests.support import checkpoints, text_models

IDS = random_ids(2, 9)


def trainable(model):
    return {name: factor for name, factor in model.named_parameters() if not factor.stop_gradient}


@pytest.mark.parametrize("attention", [False, True])
def test_new_adapters_change_nothing_and_alone_are_trained(device, model, attention):
    before = model(IDS).numpy()
    logits = model.add_lora(4, attention=attention)(IDS)
    np.testing.assert_allclose(logits.numpy(), before, rtol=0, atol=1e-5)
    logits.square().mean().backward()
    assert len(trainable(model)) == 4 + attention * 2 * 8  # one MoE block, and q, k, v and o in two layers
    for name, factor in trainable(model).items():
        assert factor.grad.numpy().any() == name.rpartition(".")[2].startswith("b")


def test_a_saved_adapter_comes_back_and_can_be_trained_on(device, tmp_path, family):
    folder = small_models.save(tmp_path / "model", family)
    model = with_trained_adapters(pmo.load(folder), 3, 5, attention=True)
    model.save_adapter(tmp_path / "adapter")
    loaded = pmo.load(folder, adapter=tmp_path / "adapter")
    np.testing.assert_array_equal(loaded(IDS).numpy(), model(IDS).numpy())
    assert trainable(loaded).keys() == trainable(model).keys()
    cache = loaded.new_cache()
    steps = paddle.concat([loaded(ids, cache) for ids in (IDS[:, :8], IDS[:, 8:])], 1)
    np.testing.assert_allclose(steps.numpy(), model(IDS).numpy(), rtol=0, atol=1e-4)


def test_an_adapted_model_is_exported(tmp_path):
    folder = text_models.save_ernie(tmp_path / "model")
    a, b = np.random.default_rng(0).standard_normal((2, 64, 2), np.float32) / 8
    names = ("self_attn.q_proj", "mlp.shared_experts.up_proj", "mlp.experts.1.down_proj")
    tensors = {key: value for name in names for key, value in linear(f"model.layers.1.{name}", a, b.T).items()}
    tensors |= linear("model.layers.1.mlp.gate", a, b.T[:, :4])
    model = pmo.load(folder, dtype="float32", adapter=save(tmp_path, tensors, PEFT))
    expected = model(IDS).numpy()
    paddle.jit.save(model, str(tmp_path / "graph"), [paddle.static.InputSpec([None, None], "int64")])
    exported = paddle.jit.load(str(tmp_path / "graph"))
    np.testing.assert_allclose(exported(paddle.to_tensor(IDS)).numpy(), expected, rtol=0, atol=1e-4)


def test_misuse_is_named_and_loses_nothing(model, tmp_path):
    with pytest.raises(ValueError, match="no adapters to save"):
        model.save_adapter(tmp_path / "adapter")
    with pytest.raises(ValueError, match="rank is 0"):
        model.add_lora(0)
    model.add_lora(2).save_adapter(tmp_path / "adapter")
    with pytest.raises(ValueError, match="already has adapters"):
        model.add_lora(2, attention=True)
    saved, factor = checkpoints.contents(tmp_path / "adapter"), model.layers[1].mlp.lora.b2
    factor.set_value(factor.numpy() + np.nan)
    with pytest.raises(FloatingPointError, match="down_proj holds NaN"):
        model.save_adapter(tmp_path / "adapter")
    assert checkpoints.contents(tmp_path / "adapter") == saved
