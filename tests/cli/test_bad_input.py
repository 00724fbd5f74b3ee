"""The commands that read text refuse bad input in one line, before they load a weight or write a file."""

import io
import json

import pytest

from tests.support.checkpoints import edit_json, failure
from tests.support.text_models import CONTEXT, TEXT, save_ernie, save_granite, save_sentencepiece, save_tokenizer

COMMANDS = {
    "quantize": ["quantize", "model", "out", "--format=wint2", "--text=text.txt"],
    "perplexity": ["perplexity", "model", "--text=text.txt"],
    "generate": ["generate", "model", "Hello"],
    "chat": ["chat", "model"],
}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    monkeypatch.setattr("paddle_moe_ops.model.stored_model.StoredModel.load_embedding", lambda _: pytest.fail("loaded"))
    (tmp_path / "text.txt").write_text(TEXT)
    yield save_granite(tmp_path / "model")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["quantize", "perplexity"])
@pytest.mark.parametrize(
    "data, message",
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"\x89PNG\r\n", "is not UTF-8 text, on line 1"),
        (bytes(100), "is not UTF-8 text, as it holds NUL bytes"),
        ("one\ncafé".encode("cp1252"), "is not UTF-8 text, on line 2; if it is text, save it as UTF-8"),
        (TEXT.encode("utf-16"), "is not UTF-8 text"),
        (None, "No such file"),
    ],
    ids=["empty", "blank", "picture", "zeros", "cp1252", "utf-16", "absent"],
)
def test_a_bad_text(tmp_path, capsys, name, data, message):
    (tmp_path / "text.txt").unlink() if data is None else (tmp_path / "text.txt").write_bytes(data)
    assert f"text.txt: {message}" in failure(capsys, *COMMANDS[name])


@pytest.mark.parametrize("name", COMMANDS)
def test_no_tokenizer(model, capsys, name):
    (model / "tokenizer.json").unlink()
    assert "model: has no tokenizer" in failure(capsys, *COMMANDS[name])


@pytest.mark.parametrize(
    "file, text, message",
    [
        ("tokenizer.json", "{", "is not valid JSON"),
        ("tokenizer.json", '{"added_tokens": [3]}', "is not a tokenizer"),
        ("tokenizer.model", "words", "is not a SentencePiece model"),
    ],
)
def test_a_damaged_tokenizer(model, capsys, file, text, message):
    (model / "tokenizer.json").unlink()
    (model / file).write_text(text)
    assert f"{file}: {message}" in failure(capsys, *COMMANDS["generate"])


def test_another_models_tokenizer(model, capsys):
    (save_sentencepiece(model) / "tokenizer.json").unlink()
    assert "has 330 tokens but the model has 264" in failure(capsys, *COMMANDS["generate"])


@pytest.mark.parametrize(
    "template, message",
    [
        (None, "model: has no chat template"),
        (5, "chat_template is 5 but must be a template"),
        ("{% if %}", "has a faulty chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "fails on these messages (Roles must alternate)"),
        ("{{ messages.append(1) }}", "is unsafe"),
        ("{{ messages.__class__.__name__ }}", "is unsafe"),
        ("{# nothing #}", "has a chat template that gives no text"),
    ],
)
def test_a_bad_chat_template(model, capsys, template, message):
    save_tokenizer(model, template)
    assert message in failure(capsys, *COMMANDS["chat"])


@pytest.mark.parametrize("name", COMMANDS)
def test_a_model_too_large_for_memory(model, capsys, name):
    edit_json(model / "config.json", hidden_size=2**18, intermediate_size=2**18, num_local_experts=1024, head_dim=16)
    line = failure(capsys, *COMMANDS[name])
    assert "out of memory" in line
    assert "needs at least" in line


def test_a_message_past_the_context(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a" * CONTEXT))
    assert "the message has 260 tokens, which leaves no room" in failure(capsys, *COMMANDS["chat"])


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["generate", "model", ""], "the prompt is empty"),
        (["generate", "model", "caf\udce9"], "is not UTF-8, at character 4"),
        (["generate", "model", "a" * (CONTEXT - 1)], "has 256 tokens, which leaves no room in a context of 256"),
        ([*COMMANDS["generate"], "--max-tokens=0"], "--max-tokens is 0"),
        ([*COMMANDS["generate"], "--temperature=-1"], "temperature is -1"),
        ([*COMMANDS["chat"], "--top-p=0"], "top_p is 0"),
        ([*COMMANDS["perplexity"], "--window=1"], "--window is 1"),
        ([*COMMANDS["perplexity"], "--window=257"], "--window is 257 but the model's context holds 256"),
        ([*COMMANDS["perplexity"], "--reference-revision=main"], "is for --reference"),
        (["info", "--revision=main"], "--revision is for a checkpoint"),
        (["bench", "--shape", 64, 64, 2, 1, "--revision=main"], "--revision"),
        *(([*words, "--revision=main"], "needs a name on the hub") for words in COMMANDS.values()),
        *(([name, "model", "--revision=main"], "needs a name on the hub") for name in ("info", "bench")),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert message in failure(capsys, *arguments)


def test_a_reference_with_another_vocabulary(tmp_path, capsys):
    save_ernie(tmp_path / "other")
    assert "other: has another vocabulary" in failure(capsys, *COMMANDS["perplexity"], "--reference=other")


def test_a_text_of_one_token(model, tmp_path, capsys):
    description = json.loads((model / "tokenizer.json").read_text())
    (model / "tokenizer.json").write_text(json.dumps(description | {"post_processor": None}))
    (tmp_path / "text.txt").write_text("a")
    assert "has fewer than two tokens" in failure(capsys, *COMMANDS["perplexity"])
