"""paddle-moe-ops quantize."""

import fcntl
import json
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import paddle_moe_ops as pmo
from tests.support import checkpoints
from tests.support.checkpoints import (
    HIDDEN,
    LAYERS,
    command,
    contents,
    ernie_tensors,
    failure,
    save,
    stacked,
    weight_bytes,
)
from tests.support.moe_cases import FORMATS
from tests.support.tensors import assert_same_bits, relative_error, rounded, to_numpy, to_tensor

load = pmo.nn.MoE.from_pretrained


@pytest.fixture
def source(tmp_path):
    """Every test also checks that the source is left as it was."""
    folder = save(tmp_path / "source")
    (folder / "tokenizer.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("the same weights again")
    before = contents(folder)
    yield folder
    assert contents(folder) == before


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def encoded(monkeypatch):
    """The layers that the converter has encoded."""
    from paddle_moe_ops.checkpoint import convert

    layers, encode_layer = [], convert.encode_layer
    monkeypatch.setattr(convert, "encode_layer", lambda *args: layers.append(args[0].number) or encode_layer(*args))
    return layers


def formats_in(folder):
    weights = (load(folder, layer).expert_weights() for layer in LAYERS)
    return [[getattr(weight, "format", None) for weight in pair] for pair in weights]


def tensors_and_descriptions(folder):
    tensors = {name: array.tobytes() for name, array in checkpoints.load(folder).items()}
    return tensors, {name: None if name.endswith("safetensors") else data for name, data in contents(folder).items()}


@pytest.mark.parametrize("format, k_order", [*((format, "natural") for format in FORMATS), ("wint2", "permuted")])
def test_the_result_loads_as_the_quantised_weights(device, source, out, format, k_order):
    assert command("quantize", source, out, "--format", format, "--k-order", k_order, "--device", device) == 0
    for weight, projection in zip(load(out, 3).expert_weights(), ("up_gate_proj", "down_proj"), strict=True):
        expected = pmo.quantize(to_tensor(stacked(ernie_tensors(), 3, projection)), format, k_order=k_order)
        assert weight_bytes(weight) == weight_bytes(expected)


def test_what_is_written(source, out):
    assert command("quantize", source, out, "--format=wint2", "--k-order=permuted") == 0
    tensors, stem = checkpoints.load(out), "ernie.layers.2.mlp.experts.3.down_proj."
    assert {name[len(stem) :]: (a.dtype.name, a.shape) for name, a in tensors.items() if name.startswith(stem)} == {
        "quant_weight": ("uint8", (48, 128)),
        "weight_scale": ("uint8", (2, 128)),
        "super_scales": ("bfloat16", (128,)),
        "code_scale": ("float32", (128,)),
        "code_zp": ("float32", (128,)),
    }
    for name, array in ernie_tensors().items():
        if ".experts." in name:
            assert name not in tensors
        else:
            assert_same_bits(tensors[name], array)
    assert json.loads((out / "config.json").read_text()) == checkpoints.ERNIE | {
        "is_quantized": True,
        "quantization_config": {
            "quant_method": "paddle_moe_ops",
            "format_version": 1,
            "k_order": "permuted",
            "naming": "paddle",
            "dtype": "bfloat16",
            "calibrated": False,
            "formats": {layer: {"up_gate_proj": "wint2", "down_proj": "wint2"} for layer in "123"},
            "source": {},
        },
    }
    shards = [f"model-0000{number}-of-00005.safetensors" for number in range(1, 6)]
    assert sorted(path.name for path in out.iterdir()) == ["config.json", *shards, checkpoints.INDEX, "tokenizer.json"]
    assert {path.stat().st_mode for path in out.iterdir()} == {(source / "config.json").stat().st_mode}
    with pytest.raises(ValueError, match="states the row order 'permuted', but k_order is 'natural'"):
        load(out, 2, k_order="natural")


def test_the_closing_table(source, out, capsys):
    assert command("quantize", source, out, "--format=wint2.5", "--rule=3=keep") == 0
    output = capsys.readouterr()
    rows = {line.split()[0]: line.split()[1:] for line in output.out.splitlines() if line}
    assert "100%" in output.err
    assert rows["2"][:-1] == ["wint2.5", "wint2.5", "576.0", "KiB", "94.0", "KiB", "2.61"]
    assert rows["3"] == ["bfloat16", "bfloat16", "576.0", "KiB", "576.0", "KiB", "16.00", "0.000"]
    layers = [load(folder, 2) for folder in (out, source)]
    x = to_tensor(rounded(np.random.default_rng(7).standard_normal((256, HIDDEN)), "bfloat16"))
    for layer in layers:
        layer.shared = None
    assert float(rows["2"][-1]) == pytest.approx(relative_error(*(to_numpy(layer(x)) for layer in layers)), rel=0.05)


def calibration_states(seed=0):
    """A few directions dominate, as in a real model."""
    generator = np.random.default_rng(seed)
    spread = generator.standard_normal((HIDDEN, HIDDEN)) / np.arange(1, HIDDEN + 1)[:, None]
    return {
        f"layers.{layer}": rounded(generator.standard_normal((300, HIDDEN)) @ spread, "float16") for layer in LAYERS
    }


def test_calibration(device, source, out, tmp_path):
    states, file = calibration_states(), tmp_path / "states.safetensors"
    checkpoints.safetensors.save_file(states, file)
    assert command("quantize", source, out, "--format=wint2", "--rule=3:up=keep", "--calibration", file) == 0
    for layer in (1, 2):
        expected = load(source, layer).quantize("wint2", calibration=states[f"layers.{layer}"])
        assert [*map(weight_bytes, load(out, layer).expert_weights())] == [
            *map(weight_bytes, expected.expert_weights())
        ]
    assert formats_in(out)[2] == [None, "wint2"]
    assert json.loads((out / "config.json").read_text())["quantization_config"]["calibrated"] is True


def test_smooth_scale_is_written_and_loaded(device, source, out, tmp_path):
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.checkpoint.stored_layer import Share, StoredLayer

    states, file = calibration_states(), tmp_path / "states.safetensors"
    checkpoints.safetensors.save_file(states, file)
    assert command("quantize", source, out, "--format=w8a8", "--rule=3:down=wint4", "--calibration", file) == 0
    expected, found = load(source, 2).quantize("w8a8", states["layers.2"]).state_dict(), load(out, 2).state_dict()
    assert set(found) == set(expected)
    for key, tensor in expected.items():
        assert_same_bits(to_numpy(found[key]), to_numpy(tensor))
    part = StoredLayer(Checkpoint(out), 2).read_rest("bfloat16", Share([2, 0], range(64, 128)))
    assert_same_bits(to_numpy(part["smooth_scale"]), to_numpy(expected["smooth_scale"])[[2, 0], 64:128])
    assert load(out, 3).smooth_scale is None
    shard, name = out / "model-00004-of-00005.safetensors", "ernie.layers.2.mlp.experts.1.down_proj.smooth_scale"
    tensors = checkpoints.safetensors.load_file(shard)
    checkpoints.safetensors.save_file(tensors | {name: tensors[name] * np.inf}, shard)
    with pytest.raises(ValueError, match=f"{name} holds NaN or infinity"):
        load(out, 2)


@pytest.mark.parametrize(
    "states, message",
    [
        (None, "the tensor layers.3 is missing"),
        (np.zeros((5, 64), np.float32), "layers.3 has shape [5, 64] but must be [tokens, 128]"),
        (np.zeros((0, HIDDEN), np.float32), "layers.3 has shape [0, 128]"),
        (np.zeros((5, HIDDEN), np.int32), "layers.3 is int32"),
        (np.full((5, HIDDEN), np.inf, np.float16), "layers.3 holds NaN or infinity"),
    ],
)
def test_bad_calibration_states(source, out, tmp_path, capsys, states, message):
    file, arrays = tmp_path / "states.safetensors", calibration_states() | {"layers.3": states}
    checkpoints.safetensors.save_file({name: array for name, array in arrays.items() if array is not None}, file)
    assert f"{file}: {message}" in failure(capsys, "quantize", source, out, "--format=wint2", "--calibration", file)
    assert not out.exists()


@pytest.mark.parametrize("name", ["layers.4", "layers.2.mask"])
def test_calibration_states_of_another_model(source, out, tmp_path, capsys, name):
    file = tmp_path / "states.safetensors"
    checkpoints.safetensors.save_file(calibration_states() | {name: np.ones((5, HIDDEN), np.float32)}, file)
    line = failure(capsys, "quantize", source, out, "--format=wint2", "--calibration", file)
    assert f"{name} names no layer of this model, whose layers are 0-3" in line
    assert not out.exists()


def test_a_tensor_that_the_index_omits_is_copied(out, tmp_path):
    source = save(tmp_path / "model", ernie_tensors() | {"ernie.layers.2.step": np.float32([7])})
    listed = json.loads((source / checkpoints.INDEX).read_text())["weight_map"]
    del listed["ernie.layers.2.step"]
    checkpoints.edit_json(source / checkpoints.INDEX, weight_map=listed)
    assert command("quantize", source, out, "--format=wint8") == 0
    assert checkpoints.load(out)["ernie.layers.2.step"] == 7


def test_later_rules_win(source, out):
    rules = ["--rule=down=wint2.5", "--rule=0-1=wint2.75", "--rule=3:up=keep"]
    assert command("quantize", source, out, "--format=wint2", *rules) == 0
    assert formats_in(out) == [["wint2.75", "wint2.75"], ["wint2", "wint2.5"], [None, "wint2.5"]]
    assert_same_bits(to_numpy(load(out, 3).w1), stacked(ernie_tensors(), 3, "up_gate_proj"))


@pytest.mark.parametrize(
    "option, message",
    [
        *((f"--rule={rule}", "must look like") for rule in ("wint2", "=wint2", "1:=wint2", "1down=wint2", "-1=wint2")),
        *((f"--rule={rule}", "must end in one of =wint2,") for rule in ("1", "1=wint3")),
        *((f"--rule={rule}", "matches no MoE layer; they are 1-3") for rule in ("0=wint2", "3-1=wint2", "9=wint2")),
        ("--rule=1-3=keep", "nothing to convert"),
        ("--device=gpu:99", "--device is 'gpu:99' but this Paddle has only cpu"),
    ],
)
def test_bad_options(source, out, capsys, option, message):
    assert message in failure(capsys, "quantize", source, out, "--format=wint2", option)
    assert not out.exists()


def test_a_converted_checkpoint_is_not_converted_again(source, out, tmp_path, capsys):
    assert command("quantize", source, out, "--format=wint2") == 0
    assert "is already quantised" in failure(capsys, "quantize", out, tmp_path / "again", "--format=wint2")


def test_the_source_is_never_the_destination(source, tmp_path, capsys):
    (tmp_path / "alias").symlink_to(source)
    (links := tmp_path / "links").mkdir()
    for path in save(tmp_path / "single", sharded=False).iterdir():
        (links / path.name).symlink_to(path)
    pairs = [(source, source), (source, source / "inside"), (source, tmp_path / "alias"), (links, tmp_path / "single")]
    for pair in pairs:
        assert "is part of the source" in failure(capsys, "quantize", *pair, "--format=wint2", "--overwrite")


def test_overwriting_must_be_asked_for(source, out, capsys):
    (save(out, sharded=False) / "notes").write_text("mine")
    before = contents(out)
    assert "is not empty" in failure(capsys, "quantize", source, out, "--format=wint2")
    assert "is not a folder" in failure(capsys, "quantize", source, out / "notes", "--format=wint2", "--overwrite")
    assert contents(out) == before
    assert command("quantize", source, out, "--format=wint2", "--overwrite") == 0
    assert formats_in(out) == [["wint2", "wint2"]] * 3
    assert (out / "notes").read_text() == "mine"


@pytest.mark.parametrize("sharded", [False, True])
def test_overwriting_sets_aside_what_the_converter_did_not_write(source, out, capsys, sharded):
    (save(out, sharded=sharded) / "tokenizer.json").write_text('{"mine": 1}')
    before = contents(out)
    (out / "replaced-1").write_text("mine")
    assert command("quantize", source, out, "--format=wint8", "--overwrite") == 0
    assert f"in the way to {out / 'replaced-2'}." in capsys.readouterr().out
    assert contents(out / "replaced-2") == before
    assert formats_in(out) == [["wint8", "wint8"]] * 3


def test_overwriting_a_conversion_removes_it_and_nothing_else(source, out, tmp_path):
    longer = save(tmp_path / "longer", ernie_tensors() | {"ernie.layers.4.norm.weight": np.ones(3, np.float32)})
    assert command("quantize", longer, out, "--format=wint4") == 0
    checkpoints.safetensors.save_file(calibration_states(), out / "model_states.safetensors")
    (out / "model-backup.safetensors").write_bytes((out / "model-00003-of-00006.safetensors").read_bytes())
    mine = {name: contents(out)[name] for name in ("model_states.safetensors", "model-backup.safetensors")}
    options = ("--format=wint8", "--overwrite", "--calibration", out / "model_states.safetensors")
    for folder in (out, out, tmp_path / "new"):
        assert command("quantize", source, folder, *options) == 0
    assert mine.items() <= contents(out).items()
    assert set(contents(out)) == {*contents(tmp_path / "new"), *mine}


def test_a_failed_overwrite_keeps_the_old_checkpoint(source, out, tmp_path, capsys):
    assert command("quantize", source, out, "--format=wint2.5") == 0
    before, tensors = contents(out), ernie_tensors()
    tensors["ernie.layers.3.mlp.experts.1.down_proj.weight"][5, 6] = np.nan
    assert command("quantize", save(tmp_path / "nan", tensors), out, "--format=wint2", "--overwrite") == 1
    assert re.search(r"part-3.safetensors: cannot quantise layer 3: .*\[1, 5, 6\] is nan", capsys.readouterr().err)
    assert before.items() <= contents(out).items()
    assert "is not empty" in failure(capsys, "quantize", source, out, "--format=wint2")


KILLED_WHILE_WRITING_LAYER_3 = """
import os, signal, sys
from paddle_moe_ops import cli
from paddle_moe_ops.checkpoint import convert

def save_file(tensors, path, metadata, save_file=convert.save_file):
    save_file(tensors, path, metadata)
    if any(".layers.3." in name for name in tensors):
        os.truncate(path, 5000)
        os.kill(os.getpid(), signal.SIGKILL)

convert.save_file = save_file
cli.main(sys.argv[1:])
"""


def test_a_killed_run_resumes(source, out, tmp_path, capsys, encoded):
    arguments = ["quantize", source, out, "--format=wint2", "--device=cpu"]
    program = [sys.executable, "-c", KILLED_WHILE_WRITING_LAYER_3, *arguments]
    assert subprocess.run(program, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    assert [path.name for path in out.iterdir()] == [".unfinished"]
    assert "is an unfinished conversion" in failure(capsys, "info", out)
    assert command(*arguments) == 0
    assert encoded == [3]
    assert "Resumed: 2 of 3 layers" in capsys.readouterr().out
    assert command("quantize", source, tmp_path / "whole", *arguments[3:]) == 0
    assert tensors_and_descriptions(out) == tensors_and_descriptions(tmp_path / "whole")


def run_out_of_space_at_layer_3(source, out, *options):
    """A limit on a file's size fails a write as a full disk does. Layer 3, which is kept, has the largest shard."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        assert command("quantize", source, out, "--format=wint2", "--rule=3=keep", *options) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_leaves_nothing_complete_and_resumes(source, out, capsys, encoded):
    run_out_of_space_at_layer_3(source, out)
    assert re.search(r"00005.safetensors: cannot be written .*too large.*resumes", capsys.readouterr().err)
    assert [path.name for path in out.iterdir()] == [".unfinished"]
    assert command("quantize", source, out, "--format=wint2", "--rule=3=keep") == 0
    assert encoded == [1, 2]
    assert formats_in(out) == [["wint2", "wint2"], ["wint2", "wint2"], [None, None]]


def test_resuming_redoes_layers_whose_format_changed(source, out, encoded):
    run_out_of_space_at_layer_3(source, out)
    assert command("quantize", source, out, "--format=wint2", "--rule=2:down=wint2.5") == 0
    assert encoded == [1, 2, 2, 3]
    assert formats_in(out) == [["wint2", "wint2"], ["wint2", "wint2.5"], ["wint2", "wint2"]]


def test_resuming_redoes_layers_whose_calibration_changed(source, out, tmp_path, encoded):
    file = tmp_path / "states.safetensors"
    checkpoints.safetensors.save_file(calibration_states(), file)
    run_out_of_space_at_layer_3(source, out, "--calibration", file)
    checkpoints.safetensors.save_file(calibration_states() | {"layers.1": calibration_states(1)["layers.1"]}, file)
    assert command("quantize", source, out, "--format=wint2", "--rule=3=keep", "--calibration", file) == 0
    assert encoded == [1, 2, 1]


def test_resuming_redoes_all_if_the_source_changed(out, tmp_path, encoded):
    run_out_of_space_at_layer_3(save(tmp_path / "model"), out)
    assert command("quantize", save(tmp_path / "model", ernie_tensors(seed=5)), out, "--format=wint2") == 0
    assert encoded == [1, 2, 1, 2, 3]


def test_resuming_tells_sources_apart_by_their_contents(out, tmp_path):
    first, second = save(tmp_path / "first"), save(tmp_path / "second", ernie_tensors(seed=5))
    for path in (*first.iterdir(), *second.iterdir()):
        os.utime(path, ns=(0, 0))
    run_out_of_space_at_layer_3(first, out)
    for folder in (out, tmp_path / "whole"):
        assert command("quantize", second, folder, "--format=wint2", "--rule=3=keep") == 0
    assert tensors_and_descriptions(out) == tensors_and_descriptions(tmp_path / "whole")


def test_resuming_from_a_copy_of_the_source(source, out, tmp_path, encoded):
    run_out_of_space_at_layer_3(source, out)
    assert command("quantize", save(tmp_path / "copy"), out, "--format=wint2", "--rule=3=keep") == 0
    assert encoded == [1, 2]


def test_resuming_redoes_all_if_the_config_changed(out, tmp_path, encoded):
    run_out_of_space_at_layer_3(save(tmp_path / "model"), out)
    checkpoints.edit_json(tmp_path / "model/config.json", moe_k=3)
    assert command("quantize", tmp_path / "model", out, "--format=wint2", "--rule=3=keep") == 0
    assert encoded == [1, 2, 1, 2]


def test_resuming_leaves_the_users_files(source, out):
    run_out_of_space_at_layer_3(source, out)
    names = ("model_lora.safetensors", "model-00001-of-00002.safetensors", ".unfinished/notes", ".unfinished/.notes")
    for name in names:
        (out / name).write_text("mine")
    assert command("quantize", source, out, "--format=wint2", "--rule=3=keep") == 0
    assert [(out / name).read_text() for name in names] == ["mine"] * len(names)
    assert formats_in(out)[0] == ["wint2", "wint2"]


@pytest.mark.parametrize(
    "name", ["model.safetensors", "model-00002-of-00005.safetensors", checkpoints.INDEX, "tokenizer.json"]
)
def test_resuming_refuses_to_replace_a_users_file(source, out, capsys, name):
    run_out_of_space_at_layer_3(source, out)
    (out / name).write_text("mine")
    before = contents(out)
    assert f"{name}: is in the way" in failure(capsys, "quantize", source, out, "--format=wint2")
    assert contents(out) == before


def test_a_file_that_appears_during_the_run_is_not_replaced(source, out, capsys, monkeypatch):
    from paddle_moe_ops.checkpoint import convert

    encode_layer, mine = convert.encode_layer, out / "tokenizer.json"
    monkeypatch.setattr(convert, "encode_layer", lambda *args: mine.write_text("mine") and encode_layer(*args))
    assert command("quantize", source, out, "--format=wint8") == 1
    assert "tokenizer.json: is in the way" in capsys.readouterr().err
    assert mine.read_text() == "mine"


def test_someone_elses_unfinished_folder(source, out, capsys):
    save(out / ".unfinished")
    assert "was not made by a conversion" in failure(capsys, "quantize", source, out, "--format=wint2", "--overwrite")


def test_two_runs_cannot_share_a_destination(source, out, capsys):
    (out / ".unfinished").mkdir(parents=True)
    with (out / ".unfinished" / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another conversion" in failure(capsys, "quantize", source, out, "--format=wint2")
