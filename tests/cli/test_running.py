"""paddle-moe-ops generate, chat and perplexity."""

import json
import re

import numpy as np
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.model.decoder import Decoder
from tests.support import checkpoints
from tests.support.checkpoints import command
from tests.support.text_models import ASSISTANT, CONTEXT, END, EXPERTS, START, TEXT, THINK, USER, chat, save_granite


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_granite(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def tokenizer(folder):
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    return tokenizer


@pytest.fixture(scope="module")
def spell(tokenizer):
    """A token for each byte."""
    return lambda text: [token for letter in text for token in tokenizer.encode(letter, add_special_tokens=False).ids]


@pytest.fixture
def script(monkeypatch):
    """Makes the model say these tokens. The list that it returns gathers the prompts."""

    def play(tokens):
        def stream(self, prompt, count, **sampling):
            prompts.append(prompt)
            return iter(tokens[:count])

        prompts = []
        monkeypatch.setattr(Decoder, "stream", stream)
        return prompts

    return play


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_p": 0.8, "seed": 3}])
def test_generate_prints_what_the_model_generates(device, folder, tokenizer, capsys, sampling):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    assert command("generate", folder, "Once upon", "--max-tokens=12", *options) == 0
    ids = pmo.load(folder).generate(tokenizer.encode("Once upon").ids, 12, **sampling).tolist()
    output = capsys.readouterr()
    assert output.out == "Once upon" + tokenizer.decode(ids, skip_special_tokens=False).rstrip("\ufffd") + "\n"
    assert re.fullmatch(
        r"\[12 tokens, [\d.]+ tokens/s; the prompt's 10 took .* s; stopped at --max-tokens]\n", output.err
    )


@pytest.mark.parametrize("end", [END, 262])
def test_generate_stops_at_the_tokenizers_end_or_the_configs(tmp_path, spell, script, capsys, end):
    script([*spell(" 狐狸"), end, *spell("more")])
    assert command("generate", save_granite(tmp_path, eos_token_id=262), "A") == 0
    output = capsys.readouterr()
    assert output.out == "A 狐狸\n"
    assert output.err.startswith("[7 tokens, ")
    assert "stopped" not in output.err


def test_generate_stops_where_the_context_ends(folder, capsys):
    assert command("generate", folder, "a" * (CONTEXT - 3)) == 0
    assert re.fullmatch(r"\[2 tokens.*the context is full]\n", capsys.readouterr().err)


@pytest.mark.parametrize("typed", [False, True])
def test_chat_remembers_answers_without_their_reasoning(folder, spell, script, capsys, monkeypatch, typed):
    prompts = script([*spell("hm"), THINK, *spell("Yes</s>"), END])
    assert chat(monkeypatch, folder, "One<|user|>\n\n{{ 1 + 1 }}\n", "--system=Be brief", typed=typed) == 0
    first = [START, USER, *spell("Be brief"), END, USER, *spell("One<|user|>"), END, ASSISTANT]
    assert prompts == [first, [*first, *spell("Yes</s>"), END, USER, *spell("{{ 1 + 1 }}"), END, ASSISTANT]]
    assert capsys.readouterr().out.count("hm<think>Yes</s>\n") == 2


def test_a_long_chat_forgets_its_oldest_turns(folder, spell, script, capsys, monkeypatch):
    prompts = script([*spell("ok"), END])
    assert chat(monkeypatch, folder, "".join(letter * 80 + "\n" for letter in "abc")) == 0
    assert prompts[2][:3] == [START, USER, *spell("b")]
    assert capsys.readouterr().err.count("the oldest turns are forgotten") == 1


def test_a_typed_message_that_is_too_long_does_not_end_the_chat(folder, spell, script, capsys, monkeypatch):
    prompts = script([END])
    assert chat(monkeypatch, folder, "a" * CONTEXT + "\nb\n", typed=True) == 0
    assert prompts == [[START, USER, *spell("b"), END, ASSISTANT]]
    assert "[the message has 260 tokens" in capsys.readouterr().err


def log_probabilities(folder, windows):
    model = pmo.load(folder, dtype="float32")
    logits = np.concatenate([model([window]).numpy()[0, :-1] for window in windows]).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, 1, keepdims=True)


@pytest.mark.parametrize("window, small_steps", [(None, False), (2, False), (100, True)])
def test_perplexity_and_divergence(device, tmp_path, spell, capsys, monkeypatch, window, small_steps):
    folder = save_granite(tmp_path / "model", num_experts_per_tok=EXPERTS)  # so rounding cannot change the choice
    if small_steps:
        monkeypatch.setattr("paddle_moe_ops.model.perplexity.TOKENS_A_PASS", 300)
        monkeypatch.setattr("paddle_moe_ops.model.perplexity._LOGITS_AT_ONCE", 2**14)
        monkeypatch.setattr("paddle_moe_ops.model.layerwise._QUERIES_AT_ONCE", 32)
        monkeypatch.setattr("paddle_moe_ops.model.layerwise._TOKENS_AT_ONCE", 128)
    small, path, text = tmp_path / "small", tmp_path / "text.txt", TEXT[:9] if window == 2 else TEXT
    path.write_text(text)
    assert command("quantize", folder, small, "--format=wint4") == 0
    capsys.readouterr()
    options = ["--text", path, "--dtype=float32", "--reference", folder, *(["--window", window] if window else [])]
    assert command("perplexity", small, *options, "--json") == 0
    ids, step = spell(text), (window or CONTEXT) - 1
    windows = [[START, *ids[first : first + step]] for first in range(0, len(ids), step)]
    ours, theirs = log_probabilities(small, windows), log_probabilities(folder, windows)
    expected = {
        "tokens": len(ids),
        "perplexity": np.exp(-ours[range(len(ids)), ids].mean()),
        "reference_perplexity": np.exp(-theirs[range(len(ids)), ids].mean()),
        "kl_divergence": (np.exp(theirs) * (theirs - ours)).sum(1).mean(),
        "top1_agreement": (ours.argmax(1) == theirs.argmax(1)).mean(),
        "window": step + 1,
    }
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("saved", [TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode()], ids=["bom", "crlf"])
def test_a_text_from_windows_scores_the_same(folder, tmp_path, capsys, saved):
    outputs = []
    for data in (TEXT.encode(), saved):
        (tmp_path / "text.txt").write_bytes(data)
        assert command("perplexity", folder, "--text", tmp_path / "text.txt") == 0
        outputs.append(capsys.readouterr().out)
    assert re.fullmatch(rf"tokens +{len(TEXT.encode())}\nperplexity +\d+\.\d\d\d\n", outputs[0])
    assert outputs[1] == outputs[0]


def test_logits_that_overflow_are_one_line(tmp_path, capsys):
    tensors = checkpoints.load(folder := save_granite(tmp_path / "model"))
    tensors["lm_head.weight"][:] = 3e38
    checkpoints.safetensors.save_file(tensors, folder / "model.safetensors")
    (text := tmp_path / "text.txt").write_text(TEXT)
    assert "the logits hold NaN or infinity" in checkpoints.failure(capsys, "perplexity", folder, "--text", text)
