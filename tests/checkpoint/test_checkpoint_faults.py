"""A faulty checkpoint gives one line that names the file and the cause, from Python and from each command."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

import paddle_moe_ops as pmo
from tests.support.checkpoints import HIDDEN, INDEX, WIDTH, edit_json, ernie_tensors, failure, safetensors, save

SHARD, DOWN = "part-2.safetensors", "ernie.layers.2.mlp.experts.3.down_proj.weight"
BLOCK, ONES = "ernie.layers.2.mlp", np.ones((2, 1), np.float32)
STRAYS = (
    "experts.3.down_proj.weight_scale_inv",
    "experts.0.up_gate_proj.weight_scale",
    "experts.0.up_gate_proj.bias",
    "experts.0.up_gate_proj.lora_A",
    "experts.1.down_proj.smooth_scale",
    "experts.1.down_proj.quant_weight",
    "experts.4.down_proj.weight",
    "shared_experts.down_proj.input_scale",
    "gate.bias",
    "gate.weight_1",
    "gate.moe_statics.e_score_correction_bias",
)


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def remove(name):
    return lambda folder: (folder / name).unlink()


def tensor(value):
    return lambda folder: save(folder, ernie_tensors() | {DOWN: value})


def beside(name, value):
    return lambda folder: save(folder, ernie_tensors() | {f"{BLOCK}.{name}": value})


def scale_only_in_the_shard(folder):
    safetensors.save_file(safetensors.load_file(folder / SHARD) | {f"{DOWN}_scale_inv": ONES}, folder / SHARD)


def without_tensor(folder):
    save(folder, {name: array for name, array in ernie_tensors().items() if name != DOWN})


def shard_without_tensor(folder):
    tensors = safetensors.load_file(folder / SHARD)
    safetensors.save_file({name: array for name, array in tensors.items() if name != DOWN}, folder / SHARD)


def fp8_without_scales(folder):
    tensor(np.zeros((WIDTH, HIDDEN), ml_dtypes.float8_e4m3fn))(folder)
    config(quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})(folder)


def only(name):
    def change(folder):
        for path in (folder / INDEX, *folder.glob("*.safetensors")):
            path.unlink()
        (folder / name).write_bytes(b"never read")

    return change


def index_naming(name):
    """The shard really is there, in a sibling of the folder."""

    def change(folder):
        outside = (folder / SHARD).rename(folder.parent / SHARD)
        (folder / "link.safetensors").symlink_to(outside)
        (folder / "linked").symlink_to(folder.parent)
        text = (folder / INDEX).read_text()
        (folder / INDEX).write_text(text.replace(f'"{SHARD}"', json.dumps(name.format(outside=outside))))

    return change


TRUNCATED, OUTSIDE = "is truncated or is not a safetensors file", "outside the checkpoint's folder"
FUTURE = {"quant_method": "paddle_moe_ops", "format_version": 3}
FAULTS = {
    "truncated data": (rewrite(SHARD, lambda data: data[:-1]), SHARD, TRUNCATED),
    "truncated header": (rewrite(SHARD, lambda data: data[:100]), SHARD, TRUNCATED),
    "empty shard": (rewrite(SHARD, lambda data: b""), SHARD, TRUNCATED),
    "lfs pointer": (rewrite(SHARD, lambda data: b"version https://git-lfs.github.com/spec/v1\n"), SHARD, "Git LFS"),
    "missing shard": (remove(SHARD), SHARD, "no such file"),
    "missing index": (remove(INDEX), INDEX, "no such file"),
    "missing config": (remove("config.json"), "config.json", "No such file"),
    "missing tensor": (without_tensor, INDEX, f"the tensor {DOWN} is missing"),
    "tensor only in the index": (shard_without_tensor, SHARD, f"the tensor {DOWN} is missing"),
    "missing scales": (fp8_without_scales, INDEX, f"the tensor {DOWN}_scale_inv is missing"),
    "shape": (
        tensor(np.zeros((HIDDEN, WIDTH), np.float32)),
        SHARD,
        r"\[128, 192\] but config.json implies \[192, 128\]",
    ),
    "integers": (tensor(np.zeros((WIDTH, HIDDEN), np.int8)), SHARD, f"{DOWN} is int8 but must be float32"),
    "fewer experts": (config(moe_num_experts=3), r"part-\d.safetensors", r"gate.weight has shape \[128, 4\]"),
    "unlisted shared expert": (config(moe_num_shared_experts=0), r"part-\d.safetensors", "belongs to a shared expert"),
    **{name: (beside(name, ONES), SHARD, f"{BLOCK}.{name} is no part of the ERNIE-4.5 block") for name in STRAYS},
    "scale that the index omits": (scale_only_in_the_shard, SHARD, f"{DOWN}_scale_inv is no part of"),
    "unlisted selection bias": (config(moe_use_aux_free=False), r"part-\d.safetensors", "correction_bias is no part"),
    "other weights": (config(transformers_weights="tuned.safetensors"), "config.json", "transformers_weights is"),
    "unknown family": (config(model_type="llama"), "config.json", '"llama" but must be a known family: mixtral,'),
    "missing key": (config(moe_k=None), "config.json", "moe_k is missing"),
    "text for a number": (config(hidden_size="128"), "config.json", 'hidden_size is "128" but must be a whole number'),
    "more chosen than exist": (config(moe_k=5), "config.json", "top_k is 5 but must be from 1 to 4"),
    "absurd depth": (config(num_hidden_layers=10**12), "config.json", "num_hidden_layers is 1000000000000"),
    "unsupported option": (config(use_bias=True), "config.json", "use_bias is true but must be false"),
    "unknown activation": (config(hidden_act="mish"), "config.json", 'hidden_act is "mish"'),
    "other quantisation": (config(quantization_config={"quant_method": "hqq"}), "config.json", '"hqq" but must be'),
    "newer version": (config(quantization_config=FUTURE), "config.json", "format_version is 3 but must be at most 2"),
    "cut config": (rewrite("config.json", lambda data: data[:-5]), "config.json", "is not valid JSON"),
    "config is a list": (rewrite("config.json", lambda data: b"[]"), "config.json", "must hold a JSON object"),
    "empty index": (rewrite(INDEX, lambda data: b"{}"), INDEX, "weight_map is missing"),
    "pytorch pickle": (only("pytorch_model.bin"), "pytorch_model.bin", "is a pickle, which is never loaded"),
    "paddle pickle": (only("model_state.pdparams"), "model_state.pdparams", "is a pickle, which is never loaded"),
    "index names a parent": (index_naming(f"../{SHARD}"), INDEX, OUTSIDE),
    "index names an absolute path": (index_naming("{outside}"), INDEX, OUTSIDE),
    "index names a link": (index_naming("link.safetensors"), INDEX, OUTSIDE),
    "index goes through a link": (index_naming(f"linked/{SHARD}"), INDEX, OUTSIDE),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_one_line_names_the_file_and_the_cause(tmp_path, capsys, fault):
    damage, file, cause = FAULTS[fault]
    folder = save(tmp_path / "model")
    damage(folder)
    pattern = rf"{re.escape(str(folder))}/{file}: .*{cause}"
    with pytest.raises(ValueError, match=f"^{pattern}"):
        pmo.nn.MoE.from_pretrained(folder, 2)
    for arguments in (["info"], ["bench", "--layer=2"], ["quantize", tmp_path / "out", "--format=wint2"]):
        assert re.match(f"paddle-moe-ops: {pattern}", failure(capsys, arguments[0], folder, *arguments[1:]))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"layer": 0}, ValueError, "layer 0 is dense; the MoE layers are 1-3"),
        ({"layer": 4}, ValueError, "layer 4 does not exist; the MoE layers are 1-3"),
        ({"layer": -1}, ValueError, "layer is -1"),
        ({"layer": "2"}, TypeError, "layer is '2' but must be an integer"),
        ({"layer": 2, "dtype": "int8"}, TypeError, "dtype is 'int8' but must be float32"),
        ({"layer": 2, "k_order": "sideways"}, ValueError, "k_order is 'sideways'"),
    ],
)
def test_bad_arguments(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        pmo.nn.MoE.from_pretrained(save(tmp_path), **arguments)


@pytest.mark.parametrize("name", ["experts.3.up_gate_proj.weight", "shared_experts.down_proj.weight"])
def test_a_weight_that_float16_cannot_hold(tmp_path, name):
    tensors = ernie_tensors()
    tensors[f"{BLOCK}.{name}"][-1, -1] = -1e5
    with pytest.raises(ValueError, match=f"{SHARD}: {BLOCK}.{name} has a value that is too large for float16"):
        pmo.nn.MoE.from_pretrained(save(tmp_path, tensors), 2, dtype="float16")


def test_a_selection_bias_with_nan(tmp_path):
    beside("moe_statics.e_score_correction_bias", np.float32([[0, np.nan, 0, 0]]))(tmp_path)
    with pytest.raises(ValueError, match=f"{SHARD}: .*e_score_correction_bias holds NaN"):
        pmo.nn.MoE.from_pretrained(tmp_path, 2)


def test_a_layer_in_an_unknown_format_does_not_hinder_the_others(tmp_path):
    ranges = {"first": {"quant_type": "wint1", "quant_start_layer": 0, "quant_end_layer": 1}}
    config(quantization_config={"moe_quant_config": ranges})(save(tmp_path))
    with pytest.raises(ValueError, match=r"config.json: cannot read layer 1: format is 'wint1' but must be one of"):
        pmo.nn.MoE.from_pretrained(tmp_path, 1)
    assert pmo.nn.MoE.from_pretrained(tmp_path, 2).w2.shape == [4, WIDTH, HIDDEN]


def test_what_is_not_a_folder(tmp_path, capsys, monkeypatch):
    def snapshot_download(*arguments, **keywords):
        raise OSError("404 Client Error.\n\nMuch advice.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert failure(capsys, "info", tmp_path / "absent").endswith("absent: no such folder")
    assert "config.json: is a file; name the folder" in failure(capsys, "info", save(tmp_path) / "config.json")
    line = failure(capsys, "bench", "someone/absent")
    assert line.endswith("someone/absent: no such folder, and the hub did not give config.json (404 Client Error.)")
    with pytest.raises(TypeError, match="the checkpoint is None"):
        pmo.nn.MoE.from_pretrained(None, 2)
