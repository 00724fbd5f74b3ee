"""Whole models that transformers wrote, against its logits and gradients."""

from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.model.architectures import ARCHITECTURES
from tests.model.cases import CASES
from tests.support import checkpoints
from tests.support.tensors import relative_error

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("transformers_models.py")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    checkpoints.run_transformers(root, "tiny", root, script=SCRIPT)
    return root


def assert_close(tensor, expected):
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=0, atol=1e-4)


def test_every_family_is_covered():
    assert set(ARCHITECTURES) <= set(CASES)


@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients_match(device, saved, case):
    model, expected = pmo.load(saved / case), np.load(saved / case / "expected.npz")
    logits = model(expected["ids"])
    assert_close(logits, expected["logits"])
    logits.square().mean().backward()
    assert relative_error(model.layers[0].attention_norm.weight.grad.numpy(), expected["gradient"]) < 1e-4
    assert all(parameter.grad is not None for parameter in model.parameters() if not parameter.stop_gradient)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_with_the_cache(device, saved, case):
    model, expected = pmo.load(saved / case), np.load(saved / case / "expected.npz")
    cache, ends = model.new_cache(), [1, 2, 12, *range(13, 36), 70, 71, 75]
    for first, end in zip([0, *ends], ends, strict=False):
        assert_close(model(expected["ids"][:, first:end], cache), expected["logits"][:, first:end])


def test_granite_itself(tmp_path):
    """The first run downloads it (2.7 GB)."""
    checkpoints.run_transformers(tmp_path, "published", GRANITE, "expected.npz", script=SCRIPT)
    model, expected = pmo.load(GRANITE, dtype="float32"), np.load(tmp_path / "expected.npz")
    cache, (prompt, new) = model.new_cache(), np.split(expected["ids"], [expected["prompt"].shape[1]], axis=1)
    assert_close(model(expected["ids"]), expected["logits"])
    assert_close(paddle.concat([model(ids, cache) for ids in (prompt, new[:, :1], new[:, 1:])], 1), expected["logits"])
    np.testing.assert_array_equal(model.generate(prompt, new.shape[1]).numpy(), new)
