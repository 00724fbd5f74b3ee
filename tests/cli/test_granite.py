"""The commands on a real model, which the first run downloads (2.7 GB)."""

import json

import pytest

from tests.support import checkpoints

pytest.importorskip("tokenizers")
pytestmark = pytest.mark.slow

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = ("The capital of France is", "Es war einmal ein kleines Dorf, in dem")
TOKENS = 16
OPTIONS = ("--dtype=float32", "--device=cpu")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    output = checkpoints.run_transformers(tmp_path_factory.mktemp("granite"), "greedy", MODEL, TOKENS, *PROMPTS)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("number", range(len(PROMPTS)))
def test_greedy_text_equals_that_of_transformers(expected, capsys, number):
    assert checkpoints.command("generate", MODEL, PROMPTS[number], "--max-tokens", TOKENS, *OPTIONS) == 0
    assert capsys.readouterr().out == expected["texts"][number] + "\n"


def test_perplexity_equals_that_of_transformers(expected, tmp_path, capsys):
    (path := tmp_path / "text.txt").write_text(expected["texts"][-1])
    assert checkpoints.command("perplexity", MODEL, "--text", path, "--json", *OPTIONS) == 0
    assert json.loads(capsys.readouterr().out)["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-4)
