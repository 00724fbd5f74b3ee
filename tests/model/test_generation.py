import json

import numpy as np
import paddle
import pytest

import paddle_moe_ops as pmo
from paddle_moe_ops.model.sampling import Sampler
from tests.model.small_models import CONTEXT, random_ids, random_tensors, save

PROMPT = [3, 1, 4]


def test_a_long_prompt_is_read_in_pieces_to_the_same_effect(tmp_path, family):
    model, prompt = pmo.load(save(tmp_path, family)), random_ids(260)
    new = model.generate(prompt, 4).numpy()
    np.testing.assert_array_equal(new, model([[*prompt, *new]]).numpy()[0, 259:-1].argmax(-1))


def test_streaming_yields_the_same_tokens_and_leaves_gradients_on(model):
    stream = model.stream(PROMPT, 6, temperature=2, seed=1)
    first = next(stream)
    assert type(first) is int
    assert paddle.is_grad_enabled()
    assert [first, *stream] == model.generate([PROMPT], 6, temperature=2, seed=1).tolist()[0]


def test_the_seed_decides_the_draws(model):
    draws = [tuple(model.generate(PROMPT, 12, temperature=2, seed=seed).tolist()) for seed in (0, 0, 1, None, None)]
    assert draws[0] == draws[1]
    assert len(set(draws)) == 4


def test_each_row_ends_at_an_end_token(model):
    prompts, options = random_ids(2, 4), {"temperature": 3, "seed": 2}
    first, second = model.generate(prompts, 8, **options).tolist()
    model.end_tokens = first[1], second[4]
    assert not set(model.end_tokens) & {first[0], *second[:4]}
    assert model.generate(prompts, 8, **options).tolist() == [first[:1] + [first[1]] * 4, second[:5]]


def test_end_tokens_come_from_both_configs(tmp_path):
    save(tmp_path, eos_token_id=2)
    assert pmo.load(tmp_path).end_tokens == (2,)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 5]}))
    assert pmo.load(tmp_path).end_tokens == (7, 5, 2)


def test_no_tokens_and_a_full_context(model):
    assert model.generate([PROMPT], 0).shape == [1, 0]
    assert model.generate(random_ids(CONTEXT - 2), 2).shape == [2]


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [(1, 1, [2, 5, 3]), (0.5, 1, [4, 25, 9]), (1, 0.7, [0, 5, 3]), (1, 1e-9, [0, 1, 0]), (1e-30, 1, [0, 1, 0])],
)
def test_draws_follow_the_distribution(temperature, top_p, weights):
    tokens = Sampler(temperature, top_p, 0).draw(np.log(np.tile(np.float32([2, 5, 3]), (2000, 1))))
    shares = np.bincount(tokens, minlength=3) / len(tokens)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), rtol=0.15)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens is -1"),
        ({"max_new_tokens": CONTEXT}, ValueError, "only 397 more fit in the model's context of 400"),
        ({"temperature": -1}, ValueError, "temperature is -1"),
        ({"temperature": float("nan")}, ValueError, "temperature is nan"),
        ({"top_p": 0}, ValueError, "top_p is 0"),
        ({"top_p": 1.5}, ValueError, "top_p is 1.5"),
        ({"seed": 0.5}, TypeError, "seed is 0.5"),
    ],
)
def test_bad_options_are_refused_before_the_first_token(model, options, error, message):
    with pytest.raises(error, match=message):
        model.stream(PROMPT, **{"max_new_tokens": 1} | options)


def test_damaged_weights_give_an_error_and_no_text(tmp_path):
    tensors = random_tensors()
    tensors["model.layers.1.self_attn.o_proj.weight"][0, 0] = np.nan
    with pytest.raises(FloatingPointError, match="the logits hold NaN"):
        pmo.load(save(tmp_path, tensors=tensors)).generate(PROMPT, 1)
