"""Properties of the readers of whole models and training data: any file is read rightly, or refused by name."""

import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_moe_ops as pmo
from paddle_moe_ops.checkpoint.calibration_file import CalibrationFile
from paddle_moe_ops.checkpoint.config import Config
from paddle_moe_ops.checkpoint.errors import CheckpointError
from tests.model import small_models
from tests.support.checkpoints import safetensors
from tests.support.damage import json_with_a_change, may_be_refused, tensors_with_a_change
from tests.support.text_models import save_sentencepiece, save_tokenizer

pytest.importorskip("tokenizers")
from paddle_moe_ops.checkpoint.source import Source
from paddle_moe_ops.model.chat_template import Message, find_chat_template
from paddle_moe_ops.model.tokenizer import load_tokenizer
from paddle_moe_ops.model.tuning.records import read_records

pytestmark = pytest.mark.slow
FEW = settings(max_examples=100)
WORDS = st.text(min_size=1, max_size=8).filter(str.strip)
TURNS = st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=2)
CHAT = {"messages": [{"role": "user", "content": "Is it dark?"}, {"role": "assistant", "content": "No."}]}


def loads_or_is_refused(folder, errors=CheckpointError):
    with may_be_refused(folder, errors):
        assert pmo.load(folder)([[1, 2]]).shape == [1, 2, small_models.VOCABULARY]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_config(tmp_path, monkeypatch, family):
    path, asked, get = small_models.save(tmp_path, family) / "config.json", set(), Config.get
    with monkeypatch.context() as spying:
        spying.setattr(Config, "get", lambda config, key: asked.add(key) or get(config, key))
        pmo.load(tmp_path)
    config = json.loads(path.read_text())
    config["rope_scaling"] = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 100}
    config["rope_scaling"] |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1}

    @FEW
    @given(json_with_a_change(config, sorted(asked)))
    def check(changed):
        path.write_text(json.dumps(changed))
        loads_or_is_refused(tmp_path, (CheckpointError, MemoryError))  # a size may be valid, but too large

    check()


def test_any_tensor(tmp_path, family):
    @FEW
    @given(tensors_with_a_change(small_models.random_tensors(family)))
    def check(tensors):
        shutil.rmtree(tmp_path)
        loads_or_is_refused(small_models.save(tmp_path, family, tensors))

    check()


@pytest.mark.parametrize(
    ("save", "name"),
    [
        *((save_tokenizer, name) for name in ("tokenizer.json", "tokenizer_config.json")),
        *((save_sentencepiece, name) for name in ("added_tokens.json", "tokenizer_config.json")),
    ],
)
def test_any_tokenizer(tmp_path, save, name):
    document = json.loads((save(tmp_path) / name).read_text())

    @FEW
    @given(json_with_a_change(document, ["added_tokens_decoder", "chat_template", "add_bos_token", ""]))
    def check(changed):
        (tmp_path / name).write_text(json.dumps(changed))
        with may_be_refused(tmp_path):
            tokenizer = load_tokenizer(source := Source(tmp_path), 400)
            text = tokenizer.decode(tokenizer.encode("fox"))
            assert text == "fox" or name == "tokenizer.json"  # which may now describe another tokenizer
            if template := find_chat_template(source, tokenizer):
                assert template.encode([Message("user", "fox")])

    check()


@FEW
@given(tensors_with_a_change({f"layers.{layer}": np.ones((3, 8), np.float32) for layer in (0, 1)}))
def test_any_calibration_states(tmp_path_factory, tensors):
    path = tmp_path_factory.mktemp("calibration") / "states.safetensors"
    safetensors.save_file(tensors, path)
    with may_be_refused(path):
        states = CalibrationFile(path, [0, 1], 2, 8)
        assert all(states.inputs(layer, None).shape[1:] == (8,) for layer in (0, 1))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("data") / "data.jsonl"


def as_chat(turns):
    return [Message(role, words) for turn in turns for role, words in zip(("user", "assistant"), turn, strict=True)]


@FEW
@given(
    st.lists(WORDS | TURNS.map(as_chat), min_size=1, max_size=3),
    st.sampled_from(["\n", "\r\n", "\n\n", " \r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.booleans(),
)
def test_records_come_back_however_they_were_saved(data, contents, line_end, encoding, ensure_ascii):
    records = [{"text": c} if isinstance(c, str) else {"messages": [m._asdict() for m in c]} for c in contents]
    data.write_bytes(line_end.join(json.dumps(each, ensure_ascii=ensure_ascii) for each in records).encode(encoding))
    assert [record.content for record in read_records(data)] == contents


@FEW
@given(json_with_a_change(CHAT, ["text", "tools"]).map(lambda record: json.dumps(record).encode()) | st.binary())
def test_any_second_line_is_a_record_or_is_named(data, line):
    data.write_bytes(json.dumps(CHAT).encode() + b"\n" + line)
    try:
        records = read_records(data)
    except ValueError as error:
        assert re.match(rf"{re.escape(str(data))}(, line [2-9]|: is not UTF-8)", str(error))
    else:
        assert all(isinstance(c, str) or "assistant" in dict(c) for _, c in records)
