"""What paddle-moe-ops quantize does to its destination: overwriting, resuming, and the user's own files."""

import fcntl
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
    calibration_states,
    command,
    contents,
    ernie_tensors,
    failure,
    formats_in,
    save,
)

load = pmo.nn.MoE.from_pretrained


@pytest.fixture
def encoded(monkeypatch):
    """The layers that the converter has encoded."""
    from paddle_moe_ops.checkpoint import convert

    layers, encode_layer = [], convert.encode_layer
    monkeypatch.setattr(convert, "encode_layer", lambda *args: layers.append(args[0].number) or encode_layer(*args))
    return layers


def tensors_and_descriptions(folder):
    tensors = {name: array.tobytes() for name, array in checkpoints.load(folder).items()}
    return tensors, {name: None if name.endswith("safetensors") else data for name, data in contents(folder).items()}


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


@pytest.mark.slow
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
