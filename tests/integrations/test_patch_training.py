"""Patched models under the real LoRAModel, Trainer and loaders of PaddleFormers 1.2.0."""

import copy

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from tests.support.patch_cases import (
    assert_same_state,
    logits_of,
    require_paddleformers,
    state_of,
    step,
)
from tests.support.tensors import assert_same_bits, to_numpy

require_paddleformers("1.2.0")
from paddleformers.peft import LoRAConfig, LoRAModel  # noqa: E402
from paddleformers.trainer import Trainer, TrainingArguments  # noqa: E402
from paddleformers.transformers.model_utils import faster_set_state_dict  # noqa: E402

from tests.integrations.test_patch_ernie import ernie, gpt_oss, holder  # noqa: E402

ATTENTION = [".*qkv_proj"]


def small(seed=0):
    with paddle.utils.unique_name.guard():  # as in a new process: an optimiser's state goes by these names
        return ernie(seed, moe_num_experts=4, moe_k=2)


def patched(layer):
    with paddle.utils.unique_name.guard():
        pmo.patch(layer)
    return layer


def adapted(model, targets=ATTENTION, **options):
    return LoRAModel(model, LoRAConfig(target_modules=targets, **{"r": 4, "lora_alpha": 8} | options))


@pytest.mark.parametrize("trainable", [None, [r".*\.experts\..*"]], ids=["frozen", "trained"])
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("format", ["flex_checkpoint", "sharding_io"])
def test_lora_saves_all_that_it_trains(tmp_path, format, patch_first, trainable):
    model = patched(small()) if patch_first else small()
    lora = adapted(model, trainable_modules=trainable)
    if not patch_first:
        patched(model)
    changes = step(model)
    assert {changes[key].any() for key in changes if ".experts." in key} == {bool(trainable)}

    lora.save_pretrained(str(tmp_path), save_checkpoint_format=format)
    loaded = LoRAModel.from_pretrained(patched(small()), str(tmp_path), load_checkpoint_format=format)
    loaded.train()
    assert_same_bits(to_numpy(logits_of(loaded)), to_numpy(logits_of(lora)))


class Texts(paddle.io.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, number):
        ids = np.random.default_rng(number).integers(0, 50, 10)
        return {"input_ids": ids[:-1], "labels": ids[1:]}


def trainer_of(model, folder, format, **options):
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01} | options
    formats = {"save_checkpoint_format": format, "load_checkpoint_format": format}
    settings |= {"amp_master_grad": False, "bf16": False, "save_to_hf": False, "convert_from_hf": False}
    arguments = TrainingArguments(str(folder), device="cpu", report_to=[], do_train=True, **formats, **settings)
    return Trainer(model=model, args=arguments, train_dataset=Texts())


@pytest.mark.parametrize("format", ["flex_checkpoint", "unified_checkpoint", "sharding_io", None])
def test_trainer_resumes_exactly(tmp_path, monkeypatch, format):
    # Without paddlefleet a single process has no such group. Trainer asks for it to resume any model, and ignores it.
    monkeypatch.setattr(paddle.distributed.fleet, "get_hybrid_communicate_group", lambda: None)
    model, resumed = patched(small()), patched(small(1))
    with paddle.utils.unique_name.guard():
        trainer_of(model, tmp_path / "whole", format).train()
    with paddle.utils.unique_name.guard():
        trainer_of(resumed, tmp_path / "rest", format).train(str(tmp_path / "whole/checkpoint-2"))
    assert_same_state(resumed, state_of(model))
    key = "model.layers.1.mlp.experts.3.down_proj.weight"
    assert (state_of(model)[key] != state_of(small())[key]).any()


@pytest.mark.parametrize(
    ("format", "setting", "value", "cause"),
    [
        ("flex_checkpoint", "sharding", ["stage1"], "sharding with the format flex_checkpoint"),
        ("unified_checkpoint", "unified_checkpoint_config", ["skip_save_model_weight"], "skip_save_model_weight"),
    ],
)
def test_a_checkpoint_that_would_lose_the_experts_is_refused_before_training(tmp_path, format, setting, value, cause):
    model = patched(small())
    trainer = trainer_of(model, tmp_path, format)
    setattr(trainer.args, setting, value)  # a single process drops it from the constructor
    with pytest.raises(ValueError, match=f"because of {cause}; pass save_checkpoint_format=None"):
        trainer.train()
    assert_same_state(model, state_of(small()))


def fill_by(write):
    def load(layer, source):
        entries = layer.state_dict()
        with paddle.no_grad():
            for key, tensor in source.state_dict().items():
                write(entries[key], tensor)
        return entries

    return load


LOADERS = {
    "set_value": fill_by(lambda entry, tensor: entry.set_value(tensor.numpy())),
    "copy_": fill_by(lambda entry, tensor: entry.copy_(tensor, True)),
    "assign": fill_by(lambda entry, tensor: paddle.assign(tensor, entry)),
    "indexing": fill_by(lambda entry, tensor: entry.__setitem__(slice(None), tensor)),
    "faster_set_state_dict": lambda layer, source: faster_set_state_dict(layer, source.state_dict()),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("make", [small, gpt_oss, lambda seed=0: holder(seed=seed)], ids=["views", "copies", "whole"])
def test_loaders_that_write_into_the_state_dict(make, loader):
    layer = patched(make())
    kept = LOADERS[loader](layer, make(1))
    assert_same_state(layer, state_of(make(1)))
    del kept


def test_a_write_is_seen_by_the_next_forward_and_an_old_copy_undoes_no_training():
    layer, x = patched(gpt_oss()), paddle.ones([1, 3, 64])
    entries = LOADERS["assign"](layer, gpt_oss(1))
    assert_same_bits(to_numpy(layer(x)[0]), to_numpy(patched(gpt_oss(1))(x)[0]))
    step(layer, lambda mlp: mlp(x)[0])
    trained = state_of(layer)
    del entries
    assert_same_state(layer, trained)
    assert (trained["experts.gate_up_proj"] != state_of(gpt_oss(1))["experts.gate_up_proj"]).any()


def test_a_state_dict_inside_another_object_is_saved_and_copied(tmp_path):
    model, path = patched(small()), str(tmp_path / "all.pdparams")
    paddle.save({"model": model.state_dict(), "step": 3}, path)
    for state in (paddle.load(path)["model"], copy.deepcopy(model.state_dict())):
        other = small(1)
        other.set_state_dict(state)
        assert_same_state(other, state_of(model))


def test_freezing_part_of_a_stack_is_refused_when_training():
    model = patched(small())
    entry = model.state_dict()["model.layers.1.mlp.experts.2.down_proj.weight"]
    entry.stop_gradient = True
    with pytest.raises(ValueError, match=r"experts\.2\.down_proj\.weight is frozen but other parts of experts\.w2"):
        logits_of(model)
    entry.trainable = True
    assert step(model)["model.layers.1.mlp.experts.2.down_proj.weight"].any()
