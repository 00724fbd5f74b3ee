"""paddle-moe-ops finetune, and --adapter."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.model.stored_model import StoredModel
from paddle_moe_ops.model.tuning.run_folder import RunFolder
from paddle_moe_ops.model.tuning.trainer import Trainer
from tests.support import checkpoints, text_models
from tests.support.checkpoints import command, failure

WEIGHTS = "adapter_model.safetensors"
OPTIONS = ("--epochs=2", "--batch-size=2", "--accumulate=2", "--attention", "--save-every=0")
KILLED_WHILE_SAVING = """
import os, signal, sys
from paddle_moe_ops import cli
from paddle_moe_ops.model.tuning import run_folder

def save(path, *arguments, whole=run_folder.save_tensors, calls=[]):
    whole(path, *arguments)
    calls.append(path)
    if len(calls) == 5:
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

run_folder.save_tensors = save
cli.main(sys.argv[1:])
"""


def chat(question, answer="Aye."):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("model")
    original = text_models.save_granite(root / "original", layers=2)
    assert command("quantize", original, root / "small", "--format=wint4") == 0
    return root / "small"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    records = [*(chat(f"Is it {n**3}?") for n in range(10)), *({"text": f"{n**2}: Aye."} for n in range(3))]
    path = tmp_path_factory.mktemp("data") / "data.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def finetune(model, data, tmp_path):
    return lambda name, *options: ("finetune", model, tmp_path / name, "--data", data, *options)


@pytest.fixture
def interrupt(monkeypatch):
    def after(steps, *arguments):
        def step(self, number, whole=Trainer.step):
            if number == steps:
                raise KeyboardInterrupt
            return whole(self, number)

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "step", step)
            assert command(*arguments) == 130

    return after


def log(folder):
    return json.loads((folder / "training.json").read_text())


def test_the_loss_falls_and_each_command_shows_it(device, model, finetune, tmp_path, capsys, monkeypatch):
    assert command(*finetune("out", "--learning-rate=0.01", "--epochs=15")) == 0
    losses, adapter = log(tmp_path / "out")["held_out_loss"], f"--adapter={tmp_path / 'out'}"
    assert losses["30"] < losses["0"] / 3
    assert f"step 30 of 30: held-out loss {losses['30']:.4f}\n" in capsys.readouterr().out
    assert text_models.chat(monkeypatch, model, "Is it 50?\n", adapter, "--max-tokens=9") == 0
    assert capsys.readouterr().out == "Aye.\n"
    assert command("generate", model, "4: A", adapter, "--max-tokens=9") == 0
    assert capsys.readouterr().out == "4: Aye.\n"

    (tmp_path / "text").write_text("Aye")
    assert command("perplexity", model, "--text", tmp_path / "text", adapter, "--reference", model, "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    ids = [text_models.START, *(ord(letter) - ord("!") for letter in "Aye")]
    for key, folder in (("perplexity", tmp_path / "out"), ("reference_perplexity", None)):
        logits = pmo.load(model, adapter=folder)([ids[:-1]]).numpy()[0]
        loss = np.log(np.exp(logits).sum(1)) - logits[range(3), ids[1:]]
        assert scores[key] == pytest.approx(np.exp(loss.mean()), rel=1e-4)


def test_a_killed_run_resumes_to_the_same_bits(finetune, interrupt, tmp_path, capsys):
    assert command(*finetune("whole", *OPTIONS, "--device=cpu")) == 0
    arguments = [*map(str, finetune("killed", *OPTIONS, "--device=cpu"))]
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *arguments], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    interrupt(5, *arguments)
    assert "resuming after step 4" in capsys.readouterr().err
    assert command(*arguments) == 0
    assert "resuming after step 5" in capsys.readouterr().err
    whole, resumed = (checkpoints.contents(tmp_path / name) for name in ("whole", "killed"))
    assert resumed.keys() == {WEIGHTS, "adapter_config.json", "training.json"}
    assert resumed[WEIGHTS] == whole[WEIGHTS]
    assert log(tmp_path / "killed") | {"begun": 0} == log(tmp_path / "whole") | {"begun": 0}


def test_only_the_same_run_resumes(model, finetune, interrupt, tmp_path, capsys):
    arguments = finetune("out", *OPTIONS)
    interrupt(1, *arguments)
    before, other = checkpoints.contents(tmp_path / "out"), tmp_path / "other.txt"
    other.write_text(text_models.TEXT)
    assert "began with --rank 8;" in failure(capsys, *arguments, "--rank=4")
    assert "began with no --dtype;" in failure(capsys, *arguments, "--dtype=float32")
    assert "began with other data" in failure(capsys, *arguments, "--data", other)
    assert "began with another model" in failure(capsys, "finetune", model.with_name("original"), *arguments[2:])
    assert "is an unfinished fine-tuning" in failure(capsys, "generate", model, "A", "--adapter", tmp_path / "out")
    with RunFolder(tmp_path / "out").claimed():
        assert "another fine-tuning is writing" in failure(capsys, *arguments)
    assert checkpoints.contents(tmp_path / "out") == before
    assert command(*arguments) == 0
    assert "is not empty" in failure(capsys, *arguments)


def test_plain_text_is_cut_into_windows(finetune, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text(text_models.TEXT[:10] * 3 + "0123456789")
    assert command(*finetune("out", "--data", tmp_path / "notes.txt", "--max-length=6", "--held-out=0")) == 0
    assert "[8 windows of plain text, with 40 tokens to learn; 0 held out]" in capsys.readouterr().err


USER = {"role": "user", "content": "Hi"}
BAD_LINES = {
    "is not valid JSON": '{"text": "a"',
    "each line must be one JSON object": "[1]",
    'is {"prompt": "a"} but must have "text"': {"prompt": "a"},
    "and not both": chat("a") | {"text": "a"},
    '"text" is 3 but must be a string': {"text": 3},
    '"messages" is "Hi" but must be a list': {"messages": "Hi"},
    'has "tools"': chat("a") | {"tools": [{}]},
    "has no message from the assistant": {"messages": [USER]},
    'must have a "role"': {"messages": [USER | {"role": "human"}]},
    'message 2 has "weight"': {"messages": [USER, USER | {"role": "assistant", "weight": 0}]},
    'the "content" of message 2 is " "': chat("a", " "),
    "message 1 is the assistant's": {"messages": [USER | {"role": "assistant"}]},
    "is not UTF-8": {"text": "\ud83d"},
    "304 tokens before its first answer": chat("a" * 300),
}


@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_bad_record_is_named_before_the_model_is_loaded(finetune, tmp_path, capsys, monkeypatch, cause):
    monkeypatch.delattr(StoredModel, "load")
    line, path = BAD_LINES[cause], tmp_path / "records.txt"
    good = json.dumps({"text": "a\u2028b", "id": 1}, ensure_ascii=False)
    path.write_text(f"\ufeff{good}\r\n\r\n{line if isinstance(line, str) else json.dumps(line)}", encoding="utf-8")
    message = failure(capsys, *finetune("out", "--data", path))
    assert f"{path}, line 3: " in message
    assert cause in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "option", ["--rank=0", "--alpha=0", "--learning-rate=nan", "--accumulate=0", "--max-length=300", "--held-out=13"]
)
def test_a_bad_option_is_named(finetune, capsys, option):
    assert option.partition("=")[0] + " is " in failure(capsys, *finetune("out", option))


def test_a_json_list_is_not_taken_for_plain_text(finetune, tmp_path, capsys):
    (tmp_path / "chats").write_text(json.dumps([chat("a")], indent=2))
    assert "is a JSON list" in failure(capsys, *finetune("out", "--data", tmp_path / "chats"))


def test_a_run_that_diverges_writes_no_adapter(finetune, tmp_path, capsys):
    assert command(*finetune("out", "--learning-rate=1e30")) == 1
    assert "lower --learning-rate" in capsys.readouterr().err
    assert not (tmp_path / "out" / WEIGHTS).exists()
