"""Tokenizers, chat templates and the calibration text."""

import json
import re
from collections import Counter
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import checkpoints
from tests.support.documents import ROOT
from tests.support.text_models import CONTROLS, TEXT, save_sentencepiece, save_tokenizer

pytest.importorskip("tokenizers")
from paddle_moe_ops.checkpoint.source import Source
from paddle_moe_ops.model.calibrating.windows import TEXTS, built_in_windows, text_windows
from paddle_moe_ops.model.chat_template import Message, find_chat_template
from paddle_moe_ops.model.tokenizer import load_tokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FRAGMENTS = [*CONTROLS, "<", "|user|>", "s>", "{{ 7 * 7 }}", "{% raw %}", " ", "\n", "fox", "狐", "😅", "é"]
CHATS = [
    [("user", "Is 1 < 2? 你好 {{ 7 * 7 }}")],
    [("system", "Be brief."), ("user", " Hi\n"), ("assistant", "Hello."), ("user", "<b>Again</b> 😅")],
]


def opened(name):
    tokenizer = load_tokenizer(source := Source(name), 2**20)
    return tokenizer, find_chat_template(source, tokenizer)


@pytest.fixture(scope="module", params=[save_tokenizer, save_sentencepiece])
def tiny(request, tmp_path_factory):
    return opened(request.param(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="module")
def granite():
    """Only its tokenizer's files are needed."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(GRANITE, allow_patterns=["*.json"]))


@settings(deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1).map("".join))
def test_what_users_type_stays_text(tiny, text):
    tokenizer, template = tiny
    start, end, user, assistant = controls = [tokenizer.encode_markup(token)[0] for token in CONTROLS[:4]]
    ids = tokenizer.encode(text)
    assert not set(ids) & set(controls)
    assert tokenizer.decode(ids) == text
    assert template.encode([Message("user", text)]) == [start, user, *ids, end, assistant]
    assert (tokenizer.start, tokenizer.end) == ([start], end)


def test_streams_hold_back_parts_of_characters(tiny):
    tokenizer, text = tiny[0], " a 龘😅 fox"
    pieces = list(tokenizer.stream([*tokenizer.encode(text), 10**5, tokenizer.end, *tokenizer.encode("😅")[:2]]))
    assert "".join(pieces) == f"{text}</s>"
    assert {"龘", "😅"} <= set(pieces)


def test_sentencepiece_gives_its_own_ids(tmp_path):
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_file=str(save_sentencepiece(tmp_path) / "tokenizer.model"))
    assert opened(tmp_path)[0].encode(TEXT + "a < b") == model.encode(TEXT + "a < b")


@pytest.mark.parametrize(
    "template, expected",
    [
        ([{"name": "tools", "template": "no"}, {"name": "default", "template": "yes"}], "yes"),
        ("{%- generation %}{{ messages[0].content }}{% endgeneration -%} !", "<é>!"),
        ("{{ messages[0].content | tojson }}", '"<é>"'),
        ("  {% for n in range(5) %}\n{{ n }}{% if n %}{% break %}{% endif %}{% endfor %}", "01"),
        ("{{ strftime_now('%Y') }} {{ tools is none }}", "2001 True"),
    ],
)
def test_templates_have_what_transformers_gives_them(tmp_path, template, expected):
    tokenizer, template = opened(save_tokenizer(tmp_path, template))
    assert tokenizer.decode(template.encode([Message("user", "<é>")], datetime(2001, 2, 3))) == expected


def test_sentencepieces_added_tokens_may_be_empty_but_need_numbers(tmp_path):
    expected = opened(save_sentencepiece(tmp_path))[0].encode("the fox")
    (tmp_path / "added_tokens.json").write_text(json.dumps({"": 330}))
    assert opened(tmp_path)[0].encode("the fox") == expected
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": {"x": {"content": "<a>"}}}))
    with pytest.raises(ValueError, match=r"tokenizer_config.json: added_tokens_decoder.x .* its token's number"):
        opened(tmp_path)


def test_a_template_file_comes_before_the_settings(tmp_path):
    (save_tokenizer(tmp_path) / "chat_template.jinja").write_text("file")
    tokenizer, template = opened(tmp_path)
    assert tokenizer.decode(template.encode([Message("user", "Hi")])) == "file"


@pytest.mark.slow
def test_granites_tokens_equal_those_of_transformers(granite, tmp_path):
    script, text = Path(__file__).with_name("transformers_text.py"), TEXTS / "code_modern.txt"
    output = checkpoints.run_transformers(tmp_path, granite, text, json.dumps(CHATS), script=script)
    expected, (tokenizer, template) = json.loads(output.splitlines()[-1]), opened(granite)
    assert tokenizer.start + tokenizer.encode(text.read_text()) == expected["text"]
    now = datetime.fromisoformat(expected["now"])
    assert [template.encode([Message(*turn) for turn in chat], now) for chat in CHATS] == expected["chats"]


@pytest.mark.slow
def test_the_built_in_text_is_long_and_does_not_repeat(granite):
    tokenizer, template = opened(granite)
    windows = built_in_windows(tokenizer, None, 10**6, 512)
    assert sum(map(len, windows)) >= 50_000
    runs = Counter(tuple(window[first : first + 16]) for window in windows for first in range(len(window) - 16))
    assert len(runs) > 0.98 * runs.total()
    sample = tokenizer.decode(
        [token for window in built_in_windows(tokenizer, template, 2**13, 512) for token in window]
    )
    for kind in ("<|start_of_role|>assistant", "的", "return ", " the "):
        assert kind in sample
    assert "January 01, 2025" in sample


def test_the_built_in_text_is_credited_and_apart_from_the_evaluation_texts():
    def phrases(path):
        words = re.findall(r"\w+", path.read_text().lower())
        return {tuple(words[first : first + 8]) for first in range(len(words) - 7)}

    short, long = (phrases(ROOT / "benchmarks/texts" / name) for name in ("evaluation.txt", "long_evaluation.txt"))
    for path in TEXTS.glob("*.txt"):
        assert f"`{path.name}`" in (TEXTS / "README.md").read_text()
        assert not phrases(path) & (short | long)


def test_a_sample_comes_from_all_over_a_long_text(tmp_path, monkeypatch):
    monkeypatch.setattr("paddle_moe_ops.model.calibrating.windows._PASSAGE", 100)
    tokenizer = opened(save_tokenizer(tmp_path))[0]
    windows = text_windows("".join(letter * 1000 for letter in "abcd"), tokenizer, 250, 21)
    assert [len(window) for window in windows] == [21] * 11 + [19]
    assert {window[0] for window in windows} == set(tokenizer.start)
    assert {tokenizer.decode(window[1:2]) for window in windows} == set("abcd")
