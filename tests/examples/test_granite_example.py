"""examples/granite on the real model, which the first run downloads (2.7 GB)."""

import json

import numpy as np
import paddle
import pytest

from tests.support import checkpoints
from tests.support.tensors import relative_error

pytest.importorskip("tokenizers")
from examples.granite import tasks
from examples.granite.model import Granite

pytestmark = pytest.mark.slow

PROMPTS = ("The capital of France is", "def fibonacci(n):\n", "Es war einmal ein kleines Dorf, in dem")
TOKENS = 32


@pytest.fixture(scope="module")
def folder():
    return tasks.find_folder(tasks.MODEL)


@pytest.fixture(scope="module")
def expected(folder, tmp_path_factory):
    output = checkpoints.run_transformers(tmp_path_factory.mktemp("granite"), "greedy", folder, TOKENS, *PROMPTS)
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def model(folder, expected):
    """After transformers has finished, since each needs 5 GB."""
    paddle.set_device("cpu")
    return Granite(folder, "float32")


@pytest.mark.parametrize("number", range(len(PROMPTS)))
def test_greedy_text_equals_that_of_transformers(folder, model, expected, number):
    tokenizer = tasks.load_tokenizer(folder)
    ids = list(tasks.generate(model, tokenizer.encode(PROMPTS[number]).ids, TOKENS))
    assert ids == expected["ids"][number]
    assert tokenizer.decode(ids, skip_special_tokens=False) == expected["texts"][number]


def test_perplexity_equals_that_of_transformers(model, expected):
    assert tasks.perplexity(model, expected["ids"][:1]) == pytest.approx(expected["perplexity"], rel=1e-4)


def test_calibration_states_are_the_blocks_inputs(model, expected):
    states = tasks.collect_states(model, [expected["ids"][0], [5, 6]])
    assert {name: array.shape for name, array in states.items()} == {f"layers.{n}": (34, 1024) for n in range(24)}
    assert relative_error(states["layers.12"][TOKENS - 1], np.array(expected["last_input_of_block_12"])) < 1e-3
